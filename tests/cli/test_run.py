import signal
import subprocess
import sys

import pytest

RUN = [sys.executable, "-m", "tileway", "run"]


def run(*args, **options):
    return subprocess.run([*RUN, *args], capture_output=True, text=True, check=False, **options)


def test_the_program_sees_the_overrides():
    script = 'echo "$TILEWAY_ROUTE_VSA $TILEWAY_ROUTE_TOPK_MASK"'
    done = run("--route", "VSA=Triton", "--route", "topk_mask=reference", "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (0, "triton reference\n")


@pytest.mark.parametrize("separator", [["--"], []])
def test_arguments_input_and_exit_code_pass_through(separator):
    done = run(*separator, "sh", "-c", 'cat; printf "<%s>" "$@"; exit 42', "sh", "--help", "a b", "--", input="in")
    assert (done.returncode, done.stdout) == (42, "in<--help><a b><-->")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_death_by_a_signal_passes_through(number):
    assert run("--", "sh", "-c", f"kill -{number.value} $$").returncode == -number


def test_a_signal_reaches_the_program():
    command = [*RUN, "--", "sh", "-c", "trap 'exit 5' TERM; echo ready; while :; do sleep 0.05; done"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.terminate()
        assert process.wait(60) == 5


def test_a_missing_program_is_bad_usage():
    done = run("--", "no-such-program")
    assert (done.returncode, done.stderr) == (2, "error: cannot run 'no-such-program': No such file or directory\n")
