"""`bench --inputs` and `bench --sweep`, and the pictures that their JSON gives."""

import json

import pytest
import torch

import tileway
from tileway.cli import bench_plot


@pytest.fixture
def heads(tmp_path):
    torch.manual_seed(0)
    k, v = torch.randn(2, 1, 700, 1, 16)
    torch.save({"q": torch.randn(1, 300, 2, 16), "k": k, "v": v}, tmp_path / "heads.pt")
    return tmp_path / "heads.pt"


@pytest.mark.slow
def test_a_file_gives_errors_and_times_as_a_table_json_and_a_plot(cli, heads, tmp_path):
    pytest.importorskip("matplotlib")
    outputs = "--save", tmp_path / "rows.json", "--plot", tmp_path / "plot.svg"
    done = cli("bench", "attention", "--inputs", heads, "--budget", 0, *outputs)
    rows = json.loads((tmp_path / "rows.json").read_text())
    ours = {(row["x"], row["mode"]): row for row in rows if row["route"]}
    assert done.code == 0
    assert list(ours) == [(x, mode) for x in (0, 0.5, 0.7, 0.8, 0.9, 0.95) for mode in ("forward", "int8")]
    assert all(row["worst_error"] < 1e-5 for row in rows if not (row["route"] and row["x"]))

    inputs, row = torch.load(heads), ours[0.8, "forward"]
    exact, sparse = (tileway.attention(**inputs, sparsity=x) for x in (0, 0.8))
    errors = (sparse - exact)[0].norm(dim=(0, 2)) / exact[0].norm(dim=(0, 2))
    expected = [errors.mean().item(), errors.max().item()]
    assert [row["mean_error"], row["worst_error"]] == pytest.approx(expected, rel=1e-4)
    assert 0.2 <= row["exact_share"] < ours[0.5, "forward"]["exact_share"] < ours[0, "forward"]["exact_share"] == 1

    cells = f"{row['exact_share']:.1%} {row['mean_error']:.2%} {row['worst_error']:.2%} {row['ms']:.3f}"
    assert f"0.8 tileway reference forward {cells} {row['speedup']['dense SDPA']:.2f}x" in " ".join(done.out.split())
    assert done.out.count("dense SDPA") == 2  # a column and one row
    for label in ("tileway reference, int8", "dense SDPA", "mean of the heads"):
        assert label in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_sweep_runs_alone_and_is_drawn_later(cli, tmp_path):
    pytest.importorskip("matplotlib")
    rows = cli("bench", "attention", "--sweep", "--mode", "int8", "--budget", 0, "--json").json
    peers = ["dense SDPA", "dense tileway", "dense tileway int8"]
    found = [(row["axis"], row["x"], list(row["speedup"])) for row in rows if row["route"]]
    assert found == [("tokens", x, peers) for x in (256, 512, 1024)]
    bench_plot.draw(rows, tmp_path / "plot.svg")
    assert "attention, 2 heads at sparsity 0.8, int8" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("attention --inputs missing.pt", "missing.pt cannot be read (No such file or directory). Expected"),
        ("attention --inputs .", "cannot be read (Is a directory)"),
        ("--inputs notes.txt", "notes.txt is neither a safetensors file nor a torch file. Expected"),
        ("attention,vsa --inputs heads.pt", "--inputs is for attention alone"),
        ("attention --inputs heads.pt --save heads.pt", "would overwrite"),
        ("attention --inputs heads.pt --values 0.85", "one of: sparsity 0, sparsity 0.5"),
        ("block_mean --sweep", "block_mean has no sweep"),
    ],
)
def test_a_wrong_command_says_what_was_expected(cli, heads, monkeypatch, line, message):
    monkeypatch.chdir(heads.parent)
    heads.with_name("notes.txt").write_text("These are not tensors.")
    done = cli("bench", *line.split())
    assert (done.code, done.out) == (2, "")
    assert message in done.err
