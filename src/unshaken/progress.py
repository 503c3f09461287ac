"""Progress bars and messages, which all go to stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LOG_LINES = 10

Tick = Callable[[float], None]
"""A function that is told which share of some work is done."""


class Display:
    """A bar on a terminal, plain lines in a log, or nothing."""

    def __init__(self, shown: bool = True) -> None:
        self.shown = shown
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    @contextmanager
    def task(self, title: str, done: float = 0.0) -> Iterator[Tick]:
        start = last_shown = time.monotonic()
        live = self._console.is_terminal and not self._console.quiet
        bar = Progress(
            *(TextColumn(title), BarColumn(), TaskProgressColumn()),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not live,
        )
        task = bar.add_task("", total=1)

        def advance(share: float) -> None:
            nonlocal last_shown
            now = time.monotonic()
            if (
                now - last_shown < (0.25 if live else SECONDS_BETWEEN_LOG_LINES)
                or not done < share < 1
            ):
                return
            last_shown = now
            left = f"{duration((now - start) * (1 - share) / (share - done))} left"
            if live:
                bar.update(task, completed=share, description=left, refresh=True)
            else:
                self.say(f"{title}: {share:.0%}, {left}")

        with bar:
            yield advance


def portion(tick: Tick, done: int, parts: int) -> Tick:
    """Reports on one of several equal parts, after `done` others."""
    return lambda share: tick((done + share) / parts)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    if seconds > 100 * 3600:
        return f"{seconds / 86400:,.0f} days"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
