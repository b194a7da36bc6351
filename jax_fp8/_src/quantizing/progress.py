"""A line on stderr for work that may take minutes."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BETWEEN_LINES = 2.0


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that adds to the work done. Work that ends quickly prints nothing."""
    done, start = 0, time.monotonic()
    shown = start

    def show(end: str) -> None:
        seconds = time.monotonic() - start
        print(
            f"\r{label}: {done} of {total}, {seconds:.0f} s", end=end, file=sys.stderr, flush=True
        )

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            show("")

    try:
        yield advance
    finally:
        if shown != start:
            show("\n")
