import json
import re
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from support import mishaps
from tileway.cli.bench_report import print_rows
from tileway.cli.bench_subjects import chosen
from tileway.measure import suites
from tileway.measure.cases import Benchmark, Mode, Peer, Target
from tileway.measure.families.attention.peers import peers
from tileway.measure.families.vsa import shapes
from tileway.measure.rows import Row
from tileway.routing import operations

pytestmark = pytest.mark.slow
IN_BF16 = ("decode_attention", "merge_attention", "draft_attention", "window_attention")


@pytest.fixture(autouse=True)
def _tiny_shape(monkeypatch):
    tiny = replace(shapes.SMALL, grid=(5, 6, 9), heads=1)
    monkeypatch.setattr(shapes, "SMALL", tiny)
    monkeypatch.setattr("tileway.measure.families.vsa.benchmarks.SMALL", tiny)
    monkeypatch.setattr("tileway.measure.families.attention.benchmarks.SMALL", tiny)


def toy(call, *peers, modes=(Mode.FORWARD,), targets=()):
    return lambda device: [Benchmark("toy", "ones", partial(mishaps.workload, call), peers, modes, targets)]


def test_one_run_gives_the_tables_and_the_json(cli, tmp_path):
    done = cli("bench", "--budget", 0, "--save", tmp_path / "rows.json")
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert done.code == 0
    assert {row["op"] for row in rows} == set(operations())
    assert {row["mode"] for row in rows} == {mode.value for mode in Mode if mode is not Mode.GRAPH}
    for row in rows:
        assert (row["ok"], row["device"], row["peak_bytes"]) == (True, "cpu", None)
        assert any(f"{row['ms'] * factor:.3f}" in done.out for factor in (1, 1e3))
        assert not row["route"] or (row["error"] < (1e-2 if row["op"] in IN_BF16 else 1e-5) and row["speedup"])
        assert not row["route"] or row["mode"] != "forward" or row["tflops"] or row["gbps"]
    assert "\ndense SDPA attends to every key, and quantises nothing.\n" in done.out
    assert "\n[1/" in done.err


def test_filters_narrow_the_rows_and_the_sweep(cli, tmp_path):
    pytest.importorskip("matplotlib")
    filters = "--shape", "SMALL", "--values", "smooth", "--mode", "forward", "--contender", "reference"
    rows = cli("bench", "vsa", "--budget", 0, "--json", "--plot", tmp_path / "times.svg", *filters).json
    assert {(row["mode"], row["contender"]) for row in rows} == {("forward", "tileway reference")}
    assert [row["values"] for row in rows[:3]] == ["smooth", "sparsity 0", "sparsity 0.5"]
    assert "tileway reference" in (tmp_path / "times.svg").read_text()


def test_the_host_times_can_be_run_alone(cli):
    rows = cli("bench", "vsa,decode_attention", "--shape", "512,growing", "--budget", 0, "--json").json
    assert all(row["ok"] for row in rows)
    assert [(row["shape"], row["mode"], list(row["speedup"])) for row in rows if row["route"]] == [
        ("512 tokens", "host", ["SDPA"]),
        ("512 tokens", "host+backward", ["SDPA"]),
        ("growing slice", "host", ["SDPA"]),
        ("growing DynamicCache", "host", ["SDPA"]),
    ]


def test_no_peer_costs_another_its_row(cli, with_cases):
    peers = [
        Peer("absent", mishaps.crash, why_absent=partial(str, "not installed")),
        Peer("wrong", mishaps.triple),
        Peer("greedy", mishaps.out_of_memory),
        Peer("nan", mishaps.double_with_a_nan_gradient),
        Peer("crash", mishaps.crash),
        Peer("yardstick", mishaps.triple, yardstick=True),
    ]
    with_cases(benchmarks=toy(mishaps.double, *peers, modes=[Mode.TRAINING]))
    done = cli("bench", "block_mean", "--budget", 0, "--json")
    ours, wrong, greedy, nan, crash, yardstick = done.json
    assert done.code == 0
    assert ours["speedup"] == {"yardstick": yardstick["ms"] / ours["ms"]}
    assert (wrong["ms"], wrong["message"]) == (None, "wrong result: out errs by 5.00e-01 (limit 0.00e+00)")
    assert (greedy["message"], nan["message"]) == ("out of memory", "wrong result: a gradient is not finite")
    assert crash["message"].startswith("crashed (signal 9")
    assert "skipped absent: not installed" in done.err


def test_an_8_bit_peer_competes_only_with_our_8_bits(cli, monkeypatch):
    (sdpa,) = peers(torch.device("cpu"))
    rivals = [sdpa, replace(sdpa, name="rival", is_8_bit=True)]
    monkeypatch.setattr("tileway.measure.families.attention.benchmarks.peers", lambda _: rivals)
    rows = cli("bench", "attention", "--values", "independent", "--budget", 0, "--json").json
    ours = [row for row in rows if row["route"]]
    assert [(row["mode"], list(row["speedup"])) for row in ours] == [("forward", ["SDPA"]), ("int8", ["SDPA", "rival"])]
    assert all(row["tflops"] * row["ms"] == pytest.approx(4 * 270**2 * 64 / 1e9) for row in ours)


def test_a_wrong_result_of_ours_fails_and_a_missed_target_shows(cli, with_cases):
    target = Target("bar", "reference", Mode.FORWARD, 1e9, ("peer",))
    (right,) = toy(mishaps.double, Peer("peer", mishaps.double), targets=[target])(None)
    (wrong,) = toy(mishaps.triple)(None)
    with_cases(benchmarks=lambda device: [replace(wrong, shape="other"), right])
    done = cli("bench", "block_mean", "--budget", 0)
    assert done.code == 1
    assert "tileway reference failed on block_mean, other, ones, forward: wrong result" in done.out
    assert "not met" in done.out


def test_a_difference_inside_the_noise_is_level(capsys):
    label = "op", "shape", "values", "forward", "tileway cubin", "cubin", "gpu"
    print_rows([Row(*label, ok=True, ms=1, speedup={"peer": ratio}) for ratio in (0.94, 0.96, 1.04, 1.06)])
    cells = re.findall(r"(?:level, )?\d\.\d\dx", capsys.readouterr().out)
    assert cells == ["0.94x", "level, 0.96x", "level, 1.04x", "1.06x"]


def test_plot_without_matplotlib_says_so_before_any_timing(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    done = cli("bench", "vsa", "--plot", tmp_path / "times.png")
    assert (done.code, done.out) == (2, "")
    assert "pip install matplotlib" in done.err


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (None, "ABC"),
        (["triton"], "BC"),
        (["TRITON fastvideo"], "C"),
        (["cubin, fastvideo"], "AC"),
        (["cubin"] * 2, "A"),
    ],
)
def test_a_filter_is_words(filters, expected):
    names = {"A": "tileway cubin", "B": "tileway triton", "C": "FastVideo Triton"}
    assert chosen("--contender", filters, names.values()) == {names[letter] for letter in expected}


@pytest.fixture
def offer(monkeypatch):
    def offer(**offered):
        monkeypatch.setattr(suites, "suite_names", lambda: list(offered))
        monkeypatch.setattr(suites, "suite_of", offered.get)

    return offer


def test_each_suite_forces_operations_that_exist():
    assert suites.suite_names() == ["diffusers", "fastvideo", "transformers"]
    assert {op for name in suites.suite_names() for op in suites.suite_of(name).ops} <= set(operations())


def test_an_integration_is_timed_under_its_own_name(cli, offer):
    offer(host=suites.Suite(("block_mean", "topk_mask"), toy(mishaps.double, Peer("peer", mishaps.double))))
    done = cli("bench", "Host", "--budget", 0, "--json")
    assert done.code == 0
    assert [(row["op"], row["route"], row["ok"]) for row in done.json] == [
        ("host", "reference", True),
        ("host", None, True),
    ]
    assert "The integrations are host" in cli("bench", "hots").err


def test_a_suite_forces_a_route_only_on_the_operations_that_have_it(cli, offer, monkeypatch):
    offer(host=suites.Suite(("block_sparse_attention", "topk_mask"), toy(mishaps.double)))
    portable = operations()["block_sparse_attention"].route("cubin_portable")
    monkeypatch.setattr("tileway.measure.site.sort_routes", lambda *_: ([portable], {}))
    rows = cli("bench", "host", "--budget", 0, "--json").json
    assert [(row["route"], row["ok"], row["message"]) for row in rows] == [("cubin_portable", True, "")]


def test_an_absent_host_is_a_row_that_says_so(cli, offer):
    offer(host=suites.Suite(("block_mean",), mishaps.crash, partial(str, "pip install host")))
    done = cli("bench", "host", "--json", "--shape", "large")
    assert (done.code, [(row["op"], row["message"]) for row in done.json]) == (1, [("host", "pip install host")])
    assert cli("bench", "host").out == "host was not timed: pip install host\n"
