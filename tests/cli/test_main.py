import subprocess
import sys

import pytest

import tileway
from tileway.cli import info

COMMANDS = ["info", "routes", "override", "run", "smoke", "bench", "tune", "comfyui"]
EVERY_HELP = f"""
import sys
from tileway.cli import main
for args in [["--version"], ["-h"], *([command, "--help"] for command in {COMMANDS})]:
    try:
        main(args)
    except SystemExit as stop:
        assert stop.code == 0, args
assert "torch" not in sys.modules
"""


def test_help_and_version_answer_without_torch():
    done = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"tileway {tileway.__version__}\n")
    assert done.stdout.count("Usage") == len(COMMANDS) + 1


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("frobnicate", "frobnicate"),
        ("routes vas", "block_mean, block_sparse_attention"),
        ("routes --arch hopper", "sm90"),
        ("routes --dtype fp8", "bf16"),
        ("routes --seq 0", "seq"),
        ("override set vsa cuda", "cubin, cubin_portable, triton, reference"),
        ("override set vas triton", "unknown operation"),
        ("override unset vas", "unknown operation"),
        ("run", "CMD"),
        ("run --route triton -- true", "OP=ROUTE"),
        ("run --route vsa=cuda -- true", "unknown route"),
        ("smoke vas", "unknown operation"),
        ("smoke --jobs 0", "jobs"),
        ("tune vas", "unknown operation"),
        ("bench vsa --shape huge", "small"),
        ("bench vsa --mode forward,sideways", "forward+backward"),
        ("bench vsa --contender cubin", "needs a CUDA GPU"),
        ("bench vsa --values ,", "smooth"),
        ("bench vsa --budget nan", "budget"),
        ("bench vsa --plot times.txt", ".png"),
        ("bench vsa --save no/such/folder.json", "does not exist"),
        ("bench topk_mask --plot times.png", "no sweep"),
    ],
)
def test_bad_usage_exits_with_2_and_a_hint(cli, line, hint):
    done = cli(*line.split())
    assert (done.code, done.out) == (2, "")
    assert hint in done.err


@pytest.mark.parametrize("command", ["routes", "smoke", "bench"])
def test_an_invalid_override_is_one_error(cli, monkeypatch, command):
    monkeypatch.setenv("TILEWAY_ROUTE_VAS", "triton")
    done = cli(command)
    assert (done.code, done.out, done.err.count("TILEWAY_ROUTE_VAS")) == (1, "", 1)


def test_an_unforeseen_error_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(info, "_report", lambda: 1 / 0)
    assert cli("info") == (1, "", "error: ZeroDivisionError: division by zero\n")
