"""Jobs here are Python expressions, and the work is `eval`: such children start without torch."""

import multiprocessing
import signal
import subprocess
import sys

from tileway.measure.isolation import Failure, run_isolated

PID = "__import__('os').getpid()"
HANG = "__import__('threading').Event().wait()"


def results(*jobs, timeout=60, workers=1):
    return [result for _, result in run_isolated(eval, jobs, timeout, workers)]


def test_a_child_serves_until_a_job_fails():
    first, second, failure, third = results(PID, PID, "1 / 0", PID)
    assert first == second != third
    assert failure == Failure("ZeroDivisionError: division by zero")


def test_a_crash_is_a_result():
    killed, exited, after = results("__import__('signal').raise_signal(9)", "__import__('os')._exit(7)", "2 + 2")
    assert killed == Failure(f"crashed (signal 9, {signal.strsignal(9)})")
    assert exited == Failure("crashed (exit code 7)")
    assert after == 4


def test_a_hang_is_a_result_and_leaves_no_process():
    before = multiprocessing.active_children()
    assert results(HANG, timeout=0.2) == [Failure("no result within 0.2 s")]
    assert multiprocessing.active_children() == before


def test_workers_share_the_jobs():
    pids = results(*[PID] * 7, workers=3)
    assert (len(pids), len(set(pids))) == (7, 3)


def test_a_hang_holds_up_no_other_worker():
    before = multiprocessing.active_children()
    finished = run_isolated(eval, [HANG, "1", "2"], timeout=600, workers=2)
    assert [next(finished), next(finished)] == [("1", 1), ("2", 2)]
    finished.close()
    assert multiprocessing.active_children() == before


def test_what_a_job_prints_stays_off_stdout(capfd):
    assert results("print('noise', flush=True)") == [None]
    captured = capfd.readouterr()
    assert (captured.out, captured.err) == ("", "noise\n")


def test_a_busy_child_leaves_when_its_parent_is_killed():
    job = f"print('busy', flush=True) or {HANG}"
    program = f"from tileway.measure.isolation import run_isolated; list(run_isolated(eval, [{job!r}], 600))"
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as parent:
        assert parent.stderr.readline() == "busy\n"
        parent.kill()
        parent.communicate(timeout=60)  # The pipe ends only when the child has gone too.
