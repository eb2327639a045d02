"""`tileway tune` on a made-up Hopper that takes CPU tensors."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

import tileway
from support import mishaps
from support.fake_driver import fake_gpu
from support.tuning import MODEL, benchmark
from tileway.measure import tune
from tileway.measure.families.vsa import benchmarks, shapes
from tileway.measure.families.vsa.cases import CASES
from tileway.routing import devices, tuned
from tileway.runtime import driver, manifest

pytest.importorskip("triton")

REAL_CUBINS, REAL_VERSION = manifest.DIRECTORY, driver.cuda_version
SLOW, FAST = 0.05, 0.001


@pytest.fixture
def gpu(cubins, monkeypatch):
    monkeypatch.setattr(manifest, "DIRECTORY", REAL_CUBINS)
    monkeypatch.setattr(driver, "cuda_version", REAL_VERSION)
    monkeypatch.setattr(devices, "model_of", lambda _: MODEL)
    monkeypatch.setattr(devices, "visible_gpus", lambda: [devices.Gpu(0, MODEL, devices.parse_arch("90"), 80 << 30)])
    monkeypatch.setattr(tune, "BUDGET_SECONDS", 0)
    with fake_gpu():
        yield


@pytest.fixture
def here(gpu, monkeypatch):
    """Runs the jobs in this process, which has the made-up GPU."""
    monkeypatch.setattr(tune, "run_isolated", lambda work, jobs, _: ((job, work(job)) for job in jobs))


def decision():
    return tileway.explain(tileway.block_mean, torch.empty(1, 64, 1, 64, dtype=torch.bfloat16))


def outcome(done):
    return [(row["route"], row["ms"] is not None, row["chosen"]) for row in done.json]


@pytest.mark.parametrize("options", [(), ("--reset",), ("vsa", "--json")])
def test_without_a_gpu_it_says_so(cli, options):
    done = cli("tune", *options)
    assert (done.code, done.out, tuned.path().parent.exists()) == (1, "", False)
    assert "no GPU" in done.err


@pytest.mark.slow
def test_the_fastest_route_is_stored_shown_and_reset(cli, gpu, with_cases):
    with_cases(tuning=lambda _: [benchmark("block_mean", {"cubin": SLOW, "triton": FAST}, in_a_child=True)])
    done = cli("tune", "block_mean", "--json")
    assert (done.code, outcome(done)) == (0, [("triton", True, True), ("cubin", True, False)])
    assert [list(row) for row in done.json] == [["op", "route", "ms", "chosen"]] * 2
    assert "[4/4" in done.err
    assert (decision().route, decision().source) == ("triton", str(tuned.path()))
    assert cli("routes", "block_mean", "--json").json[0]["route"] == "triton"
    entry = {"gpu": MODEL, "version": tileway.__version__, "op": "block_mean", "order": ["triton", "cubin"]}
    assert cli("info", "--json").json["tuned"] == [{**entry, "in_use": True}]
    assert "triton, cubin" in cli("info").out

    assert cli("tune", "vsa", "--reset").code == 0
    assert decision().route == "triton"
    assert cli("tune", "--reset", "--json").json == []
    assert (decision().route, decision().source) == ("cubin", "default")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
def test_a_real_benchmark_puts_a_wrong_route_last(cli, here, monkeypatch):
    """The fake driver runs no kernel, so the cubin's result is wrong, and that of Triton's interpreter is right."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(benchmarks, "typical_shape", lambda _: replace(shapes.TINY, dtype=torch.float16))
    done = cli("tune", "block_mean")
    assert (done.code, decision().route) == (1, "triton")
    assert "cubin failed on block_mean: wrong result" in done.err
    assert all(text in done.out for text in ("forward+backward, ms", "chosen", "FAILED"))


def test_stages_keep_their_routes_and_an_override_is_pointed_out(cli, here, monkeypatch):
    toy = benchmark("vsa", defaultdict(lambda: SLOW, triton=FAST))
    monkeypatch.setitem(CASES, "vsa", replace(CASES["vsa"], tuning=lambda _: [toy]))
    monkeypatch.setenv("TILEWAY_ROUTE_VSA", "cubin")
    done = cli("tune", "vsa", "--json")
    assert (done.code, outcome(done)[0]) == (0, ("triton", True, True))
    assert "TILEWAY_ROUTE_VSA forces cubin" in done.err
    assert list(tuned.read().orders(MODEL)) == ["vsa"]


def test_a_shape_that_does_not_fit_gives_way_to_a_smaller_one(cli, here, with_cases):
    large = benchmark("block_mean", {"cubin": FAST, "triton": mishaps.out_of_memory}, "large")
    with_cases(tuning=lambda _: [large])
    done = cli("tune", "block_mean", "--json")
    assert (done.code, done.json, tuned.path().exists()) == (1, [], False)
    assert "large does not fit" in done.err
    with_cases(tuning=lambda _: [large, benchmark("block_mean", {"cubin": SLOW, "triton": FAST}, "narrow")])
    done = cli("tune", "block_mean")
    assert (done.code, decision().route) == (0, "triton")
    assert "block_mean, narrow" in done.out


def test_a_damaged_file_is_kept_and_a_newer_one_stops_it_before_the_timing(cli, here, with_cases, routes_file):
    with_cases(tuning=lambda _: [benchmark("block_mean", {"cubin": FAST, "triton": SLOW})])
    tuned.path().write_text("version = 2")
    done = cli("tune", "block_mean")
    assert (done.code, done.err.count("\n"), tuned.path().read_text()) == (1, 1, "version = 2")
    tuned.path().write_text("[gpus")
    assert "tuned.toml is damaged" in cli("info", "--json").json["problems"][-1]
    done = cli("tune", "block_mean")
    assert (done.code, routes_file.with_name("tuned.toml.damaged").read_text()) == (0, "[gpus")
    assert "tuned.toml.damaged" in done.err
    assert tuned.read().orders(MODEL) == {"block_mean": ("cubin", "triton")}
