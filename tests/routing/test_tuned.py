"""tuned.toml: what its order does to a decision, and how the file is read and edited."""

import re
import warnings

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tileway
from tileway.routing import RouteError, RouteWarning, config, devices, hosts, plan, selector, tuned, use_route

pytestmark = pytest.mark.filterwarnings("error::tileway.routing.RouteWarning")

GPU, VERSION = "NVIDIA H100", tileway.__version__
HEADER = f'["{GPU}, tileway {VERSION}"]'
CLEAN = f'# mine\nversion = 1\n\n{HEADER}\npool = ["triton", "cubin"]  # measured\n'


@pytest.fixture
def file():
    tuned.path().parent.mkdir()
    return tuned.path()


def test_the_order_is_followed_and_named(run):
    tuned.save(GPU, {"pool": ["triton", "cubin"]})
    assert tuned.path().read_text() == f'version = 1\n\n{HEADER}\npool = ["triton", "cubin"]\n'
    assert (run("pool").route, run("pool").source, run("pool").refused) == ("triton", str(tuned.path()), {})
    assert (run().route, run().source, run().route_of("pool")) == ("cubin", "default", "triton")


def test_an_order_reaches_fused_stages_and_no_others(run):
    tuned.save(GPU, {"attend": ["triton"]})
    assert [each.route for each in (run(), *run().stages)] == ["triton", "cubin", "triton"]
    assert run("inner").source == "default"


def test_every_override_wins(run, monkeypatch):
    tuned.save(GPU, {"pool": ["triton"]})
    with use_route(attend="reference"):
        assert run().route_of("pool") == "reference"
    config.set_route("attend", "cubin")
    assert (run("pool").route, run("pool").source) == ("cubin", str(config.path()))
    monkeypatch.setenv("TILEWAY_ROUTE", "reference")
    assert run("pool").source == "TILEWAY_ROUTE"


def test_a_call_that_is_refused_or_declined_goes_on_quietly(run, box, monkeypatch):
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    tuned.save(GPU, {"attend": ["triton_long", "triton"], "pool": ["triton"]})
    assert [run(length=length).route for length in (1024, 128)] == ["triton_long", "triton"]
    monkeypatch.setenv("CC", "/nonexistent")
    assert (run().route, run().source) == ("cubin", "default")


def test_a_route_that_the_caller_avoids_runs_only_when_forced(toys):
    def route():
        forced = hosts.avoiding(tileway.routing.forced(), "triton_long")
        return selector.select(toys.attend, toys.Facts(length=1024), torch.device("cuda", 0), forced).route

    tuned.save(GPU, {"attend": ["triton_long", "cubin", "triton"]})
    assert route() == "cubin"
    with use_route("triton_long"):
        assert route() == "triton_long"


def test_other_models_and_versions_are_ignored_and_kept(run, toys, file, box):
    older = f'["{GPU}, tileway 0.0.1"]\npool = ["triton"]\ngone = ["cuda"]\n'
    file.write_text(older)
    tuned.save("NVIDIA A100", {"pool": ["triton"]})
    assert run("pool").source == "default"
    tuned.save(GPU, {"pool": ["triton"], "attend": ["triton"]})
    assert plan(toys.pool, toys.Facts(), devices.parse_arch("sm90")).source == "default"
    assert run("pool", "cpu").source == "default"
    assert tuned.remove(GPU, ["pool", "inner"]) == ["pool"]
    assert {(entry.gpu, entry.version, entry.op) for entry in tuned.read().entries} == {
        (GPU, "0.0.1", "pool"),
        (GPU, "0.0.1", "gone"),
        (GPU, VERSION, "attend"),
        ("NVIDIA A100", VERSION, "pool"),
    }


def test_a_warm_call_does_not_look_at_the_file_but_follows_a_call_that_does(run, monkeypatch):
    run()
    before = selector.conditions()
    tuned.save(GPU, {"pool": ["triton"]})
    with monkeypatch.context() as patch:
        patch.delattr(tuned, "path")
        assert selector.conditions() == before
    run()
    assert selector.conditions() != before


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(text.encode() for text in (CLEAN.replace("\n", "\r\n"), CLEAN.upper(), CLEAN.lower(), CLEAN.strip())),
        f'{HEADER[1:-1]}.pool = [" Triton", "cubin"]'.encode(),
        f'{HEADER[1:-1]} = {{pool = ["triton", "cubin"]}}'.encode(),
    ],
)
def test_other_spellings_read_and_edit_like_a_clean_file(file, data):
    file.write_bytes(data)
    assert tuned.read().orders(GPU) == {"pool": ("triton", "cubin")}
    tuned.save(GPU, {"pool": ["cubin"], "attend": ["triton"]})
    assert tuned.read().orders(GPU) == {"pool": ("cubin",), "attend": ("triton",)}
    tuned.remove(GPU, ["pool"])
    assert tuned.read().orders(GPU) == {"attend": ("triton",)}


def test_several_dotted_keys_are_removed_at_once(file):
    kept = f'"A100, tileway {VERSION}".pool = ["triton"]  # mine\n'
    ops = ["attend", "inner", "pool"]
    file.write_text("".join(f'{HEADER[1:-1]}.{op} = ["triton"]\n' for op in ops) + kept)
    assert (tuned.remove(GPU, ops), file.read_text()) == (ops, kept)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("[gpus", "line 1"),
        ("# caf\xe9", "UTF-8"),
        (f"{HEADER[1:-1]} = 1", "is not read"),
        ('pool = ["triton"]', "pool is not read"),
        (f'["{GPU}"]\npool = ["triton"]', "H100 is not read"),
        (f'{HEADER}\npool = "triton"', "expected a list"),
        (f'{HEADER}\npol = ["triton"]', "'pol' is not an operation"),
        (f'{HEADER}\npool = ["reference"]', "its fast routes are cubin, triton"),
        (f"{HEADER}\npool = []\nPOOL = []", "twice"),
    ],
)
def test_a_damaged_file_warns_once_is_ignored_and_is_kept_aside(file, run, monkeypatch, text, problem):
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    data = text.encode("latin-1")
    file.write_bytes(data)
    with pytest.warns(RouteWarning, match=f"{re.escape(str(file))}.*{problem}") as caught:
        sources = {run("pool", length=length).source for length in (1, 2)}
    assert (sources, len(caught)) == ({"default"}, 1)
    first = tuned.make_writable()
    file.write_text("[")
    second = tuned.make_writable()
    assert (first.read_bytes(), second.read_text(), file.exists()) == (data, "[", False)


def test_a_newer_file_is_ignored_and_never_touched(file, run):
    file.write_text("version = 2\ngpus = []")
    with pytest.warns(RouteWarning, match="version 2"):
        assert run("pool").source == "default"
    for action in (tuned.make_writable, lambda: tuned.save(GPU, {}), lambda: tuned.remove(GPU, ["pool"])):
        with pytest.raises(RouteError, match="Upgrade tileway"):
            action()
    assert (list(file.parent.iterdir()), file.read_text()) == ([file], "version = 2\ngpus = []")


LINES = [
    "version = 1",
    HEADER,
    HEADER.upper(),
    f'["{GPU}, tileway 0.0.1"]',
    f'["A100, tileway {VERSION}"]',
    f'{HEADER[1:-1]}.inner = ["triton"]',
    f'{HEADER[1:-1]}.pool = ["triton"]',
    '"B200, tileway 0.0.1".pool = ["cuda"]',
    '"B200, tileway 0.0.1" = {pool = ["cuda"]}',
    'pool = ["triton"]  # a note',
    "ATTEND=['Cubin', 'triton',]",
    "# a note",
]
REARRANGED = st.lists(st.sampled_from(LINES), max_size=6, unique=True).map(lambda lines: "\n".join(lines).encode())
SPLICED = st.builds(
    lambda start, lost, added: CLEAN.encode()[:start] + added + CLEAN.encode()[start + lost :],
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text("\"'[]{}=.,\\\n 1u", max_size=4).map(str.encode),
)


@settings(max_examples=200, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=REARRANGED | SPLICED)
def test_any_file_lets_a_call_run_and_is_edited_without_loss_or_refused_untouched(file, run, data):
    file.write_bytes(data)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RouteWarning)
        assert run("pool").route in ("cubin", "triton")
    before = tuned.read()
    if before.problem:
        with pytest.raises(RouteError, match=re.escape(str(file))):
            tuned.save(GPU, {"attend": ["triton"]})
        assert file.read_bytes() == data
        return
    others = {entry for entry in before.entries if not (entry.is_for(GPU) and entry.op == "attend")}
    tuned.save(GPU, {"attend": ["triton"]})
    assert tuned.read().orders(GPU) == {**before.orders(GPU), "attend": ("triton",)}
    assert file.read_bytes().count(b"#") == data.count(b"#")
    assert tuned.remove(GPU, ["attend"]) == ["attend"]
    assert (set(tuned.read().entries), tuned.read().problem) == (others, "")
