from functools import partial

import pytest

from support import mishaps
from tileway.kernels_triton.common.launch import CompileError
from tileway.measure.accuracy import Deviation
from tileway.measure.cases import Check
from tileway.measure.isolation import Failure
from tileway.measure.smoke import Refusal, Trial, outcome_of, verdicts
from tileway.routing import RouteError, operations

pytestmark = pytest.mark.slow


def test_every_operation_passes_on_the_cpu(cli):
    done = cli("smoke", "--json")
    assert done.code == 0
    assert [(row["op"], row["route"], row["ok"]) for row in done.json] == [(o, "reference", True) for o in operations()]
    assert all(0 <= row["error"] < 1e-2 and "checks ran" in row["message"] for row in done.json)
    assert "skipped cubin" in done.err


def test_a_crash_and_a_wrong_result_are_both_reported(cli, with_cases):
    wrong, crash = Check("wrong", partial(mishaps.err_by, 0.5)), Check("crash", mishaps.crash)
    with_cases(smoke=[wrong, Check("refused", mishaps.refused), crash])
    done = cli("smoke", "block_mean", "--jobs", 2)
    assert done.code == 1
    for text in ("FAILED", "wrong: out errs by 5.00e-01", "crash: crashed (signal 9"):
        assert text in done.out
    assert "RouteError" not in done.out


@pytest.mark.parametrize(
    ("results", "ok", "error", "message"),
    [
        ([Refusal("no fp16"), [Deviation("out", 0.25, 1)]], True, 0.25, "1 of 2 checks ran\n0: no fp16"),
        ([[Deviation("out", 0.25, 1), Deviation("in int8", 0.5, 1, True)]], True, 0.25, "1 of 1 checks ran"),
        ([Refusal("damaged"), Refusal("damaged")], False, None, "no check ran\ndamaged"),
        ([[Deviation("dq", float("inf"), 1)]], False, None, "0: dq errs by inf (limit 1.00e+00)"),
    ],
)
def test_a_verdict_sums_up_its_checks(results, ok, error, message):
    by_trial = {Trial("op", "cubin", Check(str(index), print), False): result for index, result in enumerate(results)}
    (verdict,) = verdicts(list(by_trial), by_trial)
    assert (verdict.ok, verdict.error, verdict.message) == (ok, error, message)


def test_a_kernel_that_does_not_compile_is_a_failure_and_no_refusal():
    error = RouteError("use_route forces triton")
    assert outcome_of(error) == Refusal("use_route forces triton")
    error.__cause__ = CompileError("out of shared memory")
    assert outcome_of(error) == Failure("out of shared memory")
