"""Runs jobs in child processes, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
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

    @classmethod
    def of(cls, error: Exception) -> Failure:
        """The exception's type and text."""
        return cls(f"{type(error).__name__}: {error}".strip())


def run_isolated(
    work: Callable[[Job], Result], lanes: Iterable[Sequence[Job]], timeout: float
) -> Iterator[tuple[Job, Result | Failure]]:
    """Yield each job with `work(job)` as it finishes, allowing it `timeout` seconds. All of these must pickle.

    Lanes run side by side. Starting a process is slow, so a lane's jobs share one until a job fails: the rest then
    get a fresh one, because a CUDA error poisons its process for good.
    """
    children = [_Child(work, jobs, timeout) for jobs in lanes if jobs]
    try:
        while children:
            first = min(children, key=lambda child: child.deadline)
            ready = wait([child.pipe for child in children], max(first.deadline - time.monotonic(), 0))
            child = next((child for child in children if child.pipe in ready), first)
            job, result = child.receive() if ready else child.give_up()
            if isinstance(result, Failure) or not child.jobs:
                child.stop()
                children.remove(child)
                if child.jobs:
                    children.append(_Child(work, child.jobs, timeout))
            yield job, result
    finally:
        for child in children:
            child.stop()


class _Child(Generic[Job, Result]):
    def __init__(self, work: Callable[[Job], Result], jobs: Sequence[Job], timeout: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self.jobs = deque(jobs)
        self.timeout = timeout
        self.pipe, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=_serve, args=(work, jobs, sender), daemon=True)
        self.process.start()
        sender.close()
        self.deadline = time.monotonic() + timeout

    def receive(self) -> tuple[Job, Result | Failure]:
        self.deadline = time.monotonic() + self.timeout
        job = self.jobs.popleft()
        try:
            return job, self.pipe.recv()
        except EOFError:
            self.process.join(self.timeout)
            code = self.process.exitcode or 0
            cause = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            return job, Failure(f"crashed ({cause})")

    def give_up(self) -> tuple[Job, Failure]:
        return self.jobs.popleft(), Failure(f"no result within {self.timeout:g} s")

    def stop(self) -> None:
        if not self.jobs:
            self.process.join(_EXIT_SECONDS)
        self.process.kill()
        self.process.join(_EXIT_SECONDS)
        self.pipe.close()


def _serve(work: Callable[[Job], Result], jobs: Sequence[Job], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent stops us.
    os.dup2(2, 1)  # The parent's stdout may be carrying JSON.
    try:
        for job in jobs:
            pipe.send(work(job))
    except Exception as error:  # noqa: BLE001 (reporting it is this function's job)
        pipe.send(Failure.of(error))
