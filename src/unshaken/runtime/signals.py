"""Defer Ctrl-C and SIGTERM until the current work can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from unshaken.errors import Interrupted


@dataclass
class Pending:
    """This holds the number of a deferred signal, or 0 if none has arrived."""

    signal: int = 0

    def note(self, number: int, _: object) -> None:
        if number == self.signal == signal.SIGINT:  # a second Ctrl-C means now
            raise KeyboardInterrupt
        self.signal = number


@contextmanager
def deferring_signals(wanted: bool) -> Iterator[Pending]:
    pending = Pending()
    with _handling(pending.note) if wanted else nullcontext():
        yield pending


def stopping_at_signals() -> AbstractContextManager[None]:
    """Raise `Interrupted` at once on a signal. This suits work that has nothing to save."""

    def stop(number: int, _: object) -> None:
        raise Interrupted("Stopped.", number)

    return _handling(stop)


@contextmanager
def _handling(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install the handler, except for signals that the caller ignores or handles already."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, theirs in before.items():
            signal.signal(number, theirs)
