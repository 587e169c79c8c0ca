"""A background thread that logs which plugin is running when one call of it takes very long."""

import contextlib
import logging
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from qsweep.plugins.plugin_registry import PLUGINS

log = logging.getLogger("qsweep")

WAITING = "Waiting: "  # begins each notice
PERIOD = 30.0  # seconds between two inspections of the watched thread's stack


def _plugin_call(thread: int) -> tuple[FrameType, int] | None:
    """Return the frame and current line of a thread's outermost call in a plugin file, or None."""
    files = {plugin.file for plugin in list(PLUGINS.values())}
    stack = traceback.walk_stack(sys._current_frames()[thread])
    calls = [(frame, line) for frame, line in stack if frame.f_code.co_filename in files]
    return calls[-1] if calls else None


def _watch(thread: int, ended: threading.Event) -> None:
    """Inspect a thread every PERIOD until `ended` is set, and warn while it stays in one call.

    Only calls in plugin files count. The warning is repeated each time that the wait has doubled.
    """
    last_frame, periods = None, 0
    while not ended.wait(PERIOD):
        frame, line = _plugin_call(thread) or (None, 0)
        last_frame, periods = frame, periods + 1 if frame is last_frame else 0
        if frame is not None and periods.bit_count() == 1:  # after 1, 2, 4, … periods
            code, seconds = frame.f_code, periods * PERIOD
            log.warning(
                f"{WAITING}your {code.co_qualname} has not returned for {seconds:,.0f} s, and is "
                f"at {code.co_filename}, line {line}"
            )


@contextlib.contextmanager
def naming_slow_calls() -> Iterator[None]:
    """Within this context, log warnings while the current thread is stuck in one plugin call."""
    ended = threading.Event()
    threading.Thread(target=_watch, args=[threading.get_ident(), ended], daemon=True).start()
    try:
        yield
    finally:
        ended.set()
