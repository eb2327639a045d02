from importlib.util import find_spec

import pytest

from tileway.routing import operations

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def test_every_operation_has_a_row(cli):
    rows = cli("routes", "--json").json
    assert [row["op"] for row in rows] == list(operations())
    for row in rows:
        assert (row["route"], row["arch"], row["source"]) == ("reference", "cpu", "default")
        assert "needs a CUDA GPU" in row["refused"]["triton"][0]


@pytest.mark.parametrize(
    ("options", "route", "arch", "reason"),
    [
        ("--arch 9.0 --seq 1", "cubin", "sm90", ""),
        ("--arch sm_90 --dtype FP16 --head-dim 64 --seq 1561", "cubin", "sm90", ""),
        ("--arch sm100", "cubin", "sm100", ""),
        ("--arch 90 --dtype fp32", "reference", "sm90", "dtype is float32"),
        ("--arch sm90 --head-dim 96", "cubin", "sm90", ""),
        ("--arch sm90 --head-dim 36", "reference", "sm90", "head size is 36"),
        pytest.param("--arch sm120", "triton", "sm120", "built for sm120", marks=needs_triton),
        pytest.param("--arch 13.0", "triton", "sm130", "built for sm130", marks=needs_triton),
    ],
)
def test_planning_for_another_chip(cli, options, route, arch, reason):
    (row,) = cli("routes", "VSA", "--json", *options.split()).json
    assert (row["route"], row["arch"]) == (route, arch)
    assert reason in "".join(row["refused"].get("cubin", []))


def test_commas_name_several_operations(cli):
    assert [row["op"] for row in cli("routes", "markov_logits, VSA", "--json").json] == ["markov_logits", "vsa"]
    assert cli("routes", "vsa,markov").code == 2


def test_the_table_names_a_stage_on_another_route(cli, monkeypatch):
    monkeypatch.setenv("TILEWAY_ROUTE_VSA", "cubin_portable")  # Its stages have no such route, and keep their own.
    assert "its stage block_mean runs on cubin" in cli("routes", "vsa", "--arch", "sm100").out


def test_a_forced_route_that_cannot_run_fails_its_row_alone(cli, monkeypatch):
    monkeypatch.setenv("TILEWAY_ROUTE_TOPK_MASK", "cubin")
    done = cli("routes", "--json")
    rows = {row["op"]: row for row in done.json}
    assert (done.code, rows["topk_mask"]["route"], rows["block_mean"]["route"]) == (1, None, "reference")
    assert "TILEWAY_ROUTE_TOPK_MASK forces cubin" in rows["topk_mask"]["error"]
    assert "forces cubin" in cli("routes").out
