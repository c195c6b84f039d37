"""Progress of long operations: a bar on a terminal, and periodic log lines without one."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm.auto import tqdm

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 30.0
# Operations that finish within this time display no bar.
BAR_DELAY_S = 1.0


@dataclass(eq=False)
class Progress:
    """The state of one operation under `report_progress`."""

    description: str
    total: float | None
    unit: str
    bar: tqdm
    start_time_s: float
    completed: float = 0

    def advance(self, amount: float = 1) -> None:
        """Add `amount` to the completed work, which never exceeds `total`."""
        self.completed += amount
        if self.total is not None:
            self.completed = min(self.completed, self.total)
        self.bar.update(round(self.completed) - self.bar.n)

    def restart(self, total: float, completed: float) -> None:
        """Set `total` and `completed`, for an operation that resumes or whose size is known only after its start."""
        self.total = self.bar.total = total
        self.completed = self.bar.n = self.bar.initial = self.bar.last_print_n = completed

    def format_status(self) -> str:
        elapsed_text = f"{time.monotonic() - self.start_time_s:.0f} s elapsed"
        if self.total is None and not self.completed:
            return f"{self.description}: {elapsed_text}"
        total_suffix = "" if self.total is None else f"/{self.total:,.0f}"
        return f"{self.description}: {self.completed:,.0f}{total_suffix} {self.unit}, {elapsed_text}"


_active_operations: list[Progress] = []


@contextmanager
def report_progress(
    description: str, total: float | None = None, unit: str = "items", show_bar: bool = True
) -> Iterator[Progress]:
    """Report an operation of `total` units, or only its elapsed time if `advance` is never called.

    Without a terminal, a thread logs the innermost active operation every LOG_INTERVAL_S. It does not depend on calls
    to `advance`, because one unit of work can take minutes.
    """
    is_terminal = sys.stderr.isatty()
    bar = tqdm(
        desc=description,
        total=None if total is None else round(total),
        unit=f" {unit}",
        disable=not (show_bar and is_terminal),
        leave=False,
        delay=BAR_DELAY_S,
        # Nested bars use the same line, because an outer operation that never advances displays nothing.
        position=0,
    )
    progress = Progress(description, total, unit, bar, time.monotonic())
    stop_event = threading.Event()
    if not is_terminal and not _active_operations:
        threading.Thread(target=_log_until_stopped, args=(stop_event,), daemon=True).start()
    _active_operations.append(progress)
    try:
        yield progress
    finally:
        stop_event.set()
        _active_operations.remove(progress)
        bar.close()


def track_progress[Item](
    items: Iterable[Item], description: str, total: float | None = None, unit: str = "items"
) -> Iterator[Item]:
    """Yield `items` under `report_progress`. `total` defaults to their length."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with report_progress(description, total, unit) as progress:
        for item in items:
            yield item
            progress.advance()


def _log_until_stopped(stop_event: threading.Event) -> None:
    while not stop_event.wait(LOG_INTERVAL_S):
        # The slice is atomic, so it is safe while another thread removes the last operation.
        if innermost_operations := _active_operations[-1:]:
            log.info("%s", innermost_operations[0].format_status())
