"""A lock that survives a fork."""

from __future__ import annotations

import os
import threading


class Lock:
    """A reentrant lock for a module's globals. A forked child gets a new one, since the holder's thread is gone."""

    def __init__(self) -> None:
        self._renew()
        os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
