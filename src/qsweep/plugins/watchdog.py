"""Saying which piece a process is waiting for, if one call of it takes very long."""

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
PERIOD = 30.0  # seconds between two looks


def _plugin_call(thread: int) -> tuple[FrameType, int] | None:
    """The outermost call in a file that defines pieces, with the line that it has reached."""
    files = {plugin.file for plugin in list(PLUGINS.values())}
    stack = traceback.walk_stack(sys._current_frames()[thread])
    calls = [(frame, line) for frame, line in stack if frame.f_code.co_filename in files]
    return calls[-1] if calls else None


def _watch(thread: int, ended: threading.Event) -> None:
    last, looks = None, 0
    while not ended.wait(PERIOD):
        frame, line = _plugin_call(thread) or (None, 0)
        last, looks = frame, looks + 1 if frame is last else 0
        if frame is not None and looks.bit_count() == 1:  # after 1, 2, 4, … periods
            code, seconds = frame.f_code, looks * PERIOD
            log.warning(
                f"{WAITING}your {code.co_qualname} has not returned for {seconds:,.0f} s, and is "
                f"at {code.co_filename}, line {line}"
            )


@contextlib.contextmanager
def naming_slow_calls() -> Iterator[None]:
    """Meanwhile, log a notice now and then for as long as this thread stays in one piece's call."""
    ended = threading.Event()
    threading.Thread(target=_watch, args=[threading.get_ident(), ended], daemon=True).start()
    try:
        yield
    finally:
        ended.set()
