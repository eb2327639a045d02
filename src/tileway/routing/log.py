"""`TILEWAY_LOG`: a line on stderr for each distinct decision."""

from __future__ import annotations

import logging
import sys

from tileway.routing.decision import Decision
from tileway.runtime.locks import Lock

_logged: set[str] = set()
_lock = Lock()


def once(decision: Decision) -> None:
    """Logs the operation, route, chip and source of a decision and of its stages, unless they have been logged."""
    line = str(decision).partition("\n")[0]
    with _lock:
        if line not in _logged:
            _logged.add(line)
            _emit(line)
    for stage in decision.stages:
        once(stage)


def forget() -> None:
    _logged.clear()


def _emit(line: str) -> None:
    logger = logging.getLogger("tileway")
    if logger.getEffectiveLevel() > logging.INFO:
        logger.setLevel(logging.INFO)
    # The program may set up its logging at any time. So our handler stays for one line, if no other would print it.
    theirs = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
    ours = logging.StreamHandler(sys.stderr)
    ours.setFormatter(logging.Formatter("%(name)s: %(message)s"))
    if not any(getattr(each, "stream", None) is sys.stderr and each.level <= logging.INFO for each in theirs):
        logger.addHandler(ours)
    try:
        logger.info(line)
    finally:
        logger.removeHandler(ours)
