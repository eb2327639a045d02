"""Runs jobs in child processes, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_EXIT_SECONDS = 5  # A child that is done may leave in peace, so that a sanitizer or a profiler can write its report.


@dataclass(frozen=True)
class Failure:
    """Stands for the result of a job that raised, crashed or hung."""

    message: str


def run_isolated(
    work: Callable[[Job], Result], jobs: Iterable[Job], timeout: float, workers: int = 1
) -> Iterator[tuple[Job, Result | Failure]]:
    """Yield each job with `work(job)` as it finishes, allowing it `timeout` seconds. All of these must pickle.

    Jobs start in order, `workers` at a time. Starting a process is slow, so each takes job after job until one fails.
    It is then replaced, because a CUDA error poisons its process for good.
    """
    waiting = deque(jobs)
    busy: list[_Child[Job, Result]] = []
    retired = []
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Child(work, waiting.popleft(), timeout))
            first = min(busy, key=lambda child: child.deadline)
            ready = wait([child.pipe for child in busy], max(first.deadline - time.monotonic(), 0))
            child = next((child for child in busy if child.pipe in ready), first)
            job, result = child.job, child.receive() if ready else Failure(f"no result within {timeout:g} s")
            if isinstance(result, Failure):
                busy.remove(child)
                child.stop()
            elif waiting:
                child.assign(waiting.popleft())
            else:
                busy.remove(child)
                child.pipe.close()
                retired.append(child)
            yield job, result
    finally:
        for child in busy:
            child.stop()
        for child in retired:
            child.process.join(_EXIT_SECONDS)
            child.stop()


class _Child(Generic[Job, Result]):
    def __init__(self, work: Callable[[Job], Result], job: Job, timeout: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.timeout = timeout
        self.pipe, other_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(other_end,), daemon=True)
        self.process.start()
        other_end.close()
        self.pipe.send(work)
        self.assign(job)

    def assign(self, job: Job) -> None:
        self.job, self.deadline = job, time.monotonic() + self.timeout
        with suppress(ConnectionError):  # `receive` reports a child that has died.
            self.pipe.send(job)

    def receive(self) -> Result | Failure:
        try:
            result: Result | Failure = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join(_EXIT_SECONDS)
            code = self.process.exitcode or 0
            cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            return Failure(f"crashed ({cause})")
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.join(_EXIT_SECONDS)
        self.pipe.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent stops us.
    os.dup2(2, 1)  # The parent's stdout may be carrying JSON.
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    try:
        work = pipe.recv()  # Not an argument: unpickling it imports torch, which must come after the lines above.
        for job in _received(pipe):
            pipe.send(work(job))
    except Exception as error:  # noqa: BLE001 (reporting it is this function's job)
        with suppress(ConnectionError):
            pipe.send(Failure(f"{type(error).__name__}: {error}".strip()))


def _received(pipe: Connection) -> Iterator[object]:
    with suppress(EOFError):
        while True:
            yield pipe.recv()


def _leave_with_parent() -> None:
    """A parent that is killed cannot stop its children, and one that hangs would hold the GPU for good."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
