"""Record and replay training steps with CUDA graphs."""

import gc
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")

MEMORY_FRACTION = 0.4  # of the free memory, since recorded steps keep theirs apart from plain ones
STEPS_AHEAD = 2


class CudaGraphs:
    """This recorder captures all of its graphs on one stream and in one memory pool."""

    def __init__(self) -> None:
        # The graphs never run at once, and their outputs are read at once, so they share memory.
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # Destroying one would free cuBLAS's workspace under the others, so even rejects are kept.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._in_flight: deque[torch.cuda.Event] = deque()

    @contextmanager
    def trial_run(self) -> Iterator[None]:
        """Run a step on the capture stream, since libraries cannot set it up during a capture.

        A read from the device fails here, where that does no harm, and not during the recording.
        """
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        before, held = torch.cuda.get_sync_debug_mode(), torch.cuda.memory_reserved()
        try:
            with warnings.catch_warnings(action="ignore"):
                torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
            torch.cuda.synchronize()
        needed, (free, _) = torch.cuda.memory_reserved() - held, torch.cuda.mem_get_info()
        if not self._graphs and needed > MEMORY_FRACTION * (free + needed):
            raise RuntimeError("there is too little memory to spare")

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        try:
            return self._capture(work, self._pool)
        except Exception as error:
            with suppress(RuntimeError):  # in older releases, only this frees the generator again
                self._capture(lambda: torch.rand(1, device="cuda"), torch.cuda.graph_pool_handle())
            raise error.__context__ or error from None

    def _capture(self, work: Callable[[], T], pool: Any) -> tuple[T, Callable[[], None]]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        collecting = gc.isenabled()
        gc.collect()
        gc.disable()  # an earlier run's graph may not be destroyed during a recording
        try:
            # The outer block restores the stream even if ending a failed recording raises.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, pool, self._stream, "thread_local"),
            ):
                outputs = work()
        finally:
            if collecting:
                gc.enable()
        return outputs, partial(self._replay, graph)

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        """Limit the queued replays, or the host would run ahead of its deadline and schedules."""
        if len(self._in_flight) == STEPS_AHEAD:
            self._in_flight.popleft().synchronize()
        graph.replay()
        self._in_flight.append(torch.cuda.current_stream().record_event())
