"""What `bench` holds `cubin_portable` to, and the peer that is our Triton route without wgmma."""

import pytest
import torch

from support.benchmarks import on_an_h100
from tileway.measure import site
from tileway.measure.cases import Mode
from tileway.measure.isolation import run_isolated
from tileway.measure.rows import Entry, Measurement, rows_of
from tileway.routing import devices, operations


def outcomes(op, mode, peer, speedup):
    """The portable route's speed targets at Wan 1.3B, when it is that much faster than the peer."""
    benchmark = next(each for each in on_an_h100(op) if each.values == "independent")
    assert (benchmark.shape, mode in benchmark.modes) == ("Wan 1.3B", True)
    (rival,) = (each for each in benchmark.peers if each.name == peer)
    ours, theirs = (Entry(op, benchmark, mode, each) for each in ("cubin_portable", rival))
    measured = {ours.key: Measurement(ok=True, ms=1.0), theirs.key: Measurement(ok=True, ms=speedup)}
    return [each for each in rows_of([ours, theirs], measured, "gpu")[0].targets if peer in each.of]


@pytest.mark.parametrize(("mode", "bar", "goal"), [(Mode.FORWARD, 0.8, 0.95), (Mode.BACKWARD, 0.62, 0.75)])
def test_the_sparse_kernels_are_held_to_a_share_of_flash_attentions_rate(mode, bar, goal):
    rate = (bar + goal) / 2
    found = outcomes("block_sparse_attention", mode, "SDPA FlashAttention", rate * 624 / 125)
    assert [(each.kind, each.target, each.met) for each in found] == [("bar", bar, True), ("goal", goal, False)]
    assert (found[0].of, found[0].measured) == ("TFLOP/s over SDPA FlashAttention", pytest.approx(rate))


@pytest.mark.parametrize(("mode", "bar", "goal"), [(Mode.FORWARD, 1.6, 2.0), (Mode.BACKWARD, 1.2, 1.5)])
def test_vsa_is_held_against_triton_without_wgmma(mode, bar, goal):
    found = outcomes("vsa", mode, "Triton without wgmma", bar)
    assert [(each.target, each.measured, each.met) for each in found] == [(bar, bar, True), (goal, bar, False)]


def test_the_memory_bars_are_those_of_cubin():
    def bars(route):
        own = [(each.shape, target) for each in benchmarks for target in each.targets if target.route == route]
        return [(shape, target.mode, target.value) for shape, target in own if not (target.peers or target.over)]

    benchmarks = on_an_h100("vsa")
    assert bars("cubin_portable") == bars("cubin") != []


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm90", "sm100", "sm120"])
def test_it_is_a_contender_only_where_it_differs_from_cubin(monkeypatch, arch):
    monkeypatch.setattr(devices, "chip_of", lambda _: devices.parse_arch(arch))
    usable = {name: site.sort_routes(each, torch.device("cuda"))[0] for name, each in operations().items()}
    listed = {name for name, routes in usable.items() if "cubin_portable" in [route.name for route in routes]}
    assert listed == ({"attention", "vsa", "block_sparse_attention", "window_attention"} if arch == "sm90" else set())
    assert usable["vsa"][0].name == "cubin"


def test_the_peer_and_the_ordinary_route_never_share_a_kernel(monkeypatch, tmp_path):
    """It compiles in a child process, because Triton cannot in one where its interpreter has run."""
    pytest.importorskip("triton")
    from support import hopper_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for name in ("TRITON_INTERPRET", "DISABLE_MMA_V3"):
        monkeypatch.delenv(name, raising=False)
    refusal = "under DISABLE_MMA_V3=1, Triton did not compile the products to mma.sync"
    expected = {
        ("peer", "ordinary", "peer"): [False, True, False],
        ("ordinary", "peer", "ordinary"): [True, False, True],
        ("peer whose variable is ignored", "ordinary"): [refusal, True],
        ("peer that launches nothing",): [refusal],
    }
    assert dict(run_isolated(hopper_triton.wgmma_in_turn, expected, timeout=120)) == expected
