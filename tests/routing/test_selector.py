import dataclasses
import os
import subprocess
import sys

import pytest
import torch

from tileway.routing import (
    Implementation,
    Operation,
    Route,
    RouteError,
    RouteWarning,
    explain,
    register,
    selector,
    use_route,
)

pytestmark = pytest.mark.filterwarnings("error::tileway.routing.RouteWarning")

META = torch.empty(128, 64, device="meta")


def test_the_first_route_with_no_reason_runs(run):
    assert str(run()).splitlines()[:3] == [
        "attend: cubin on sm90 (default)",
        "  triton_long refuses: pays off from 1024 tokens, got 128",
        "  note: x is copied",
    ]


@pytest.mark.parametrize(
    ("arch", "route", "pool"),
    [
        ("sm90", "cubin", "cubin"),
        ("sm86", "triton", "cubin"),
        ("sm103", "triton", "cubin"),
        ("sm120", "triton", "cubin"),
        ("13.0", "triton", "triton"),
        ("sm75", "reference", "reference"),
        ("cpu", "reference", "reference"),
    ],
)
def test_a_plan_needs_no_driver(toys, box, arch, route, pool):
    box.cuda, was_initialized = None, torch.cuda.is_initialized()
    decision = explain(toys.attend_function, META, arch=arch)
    assert [decision.route, *(stage.route for stage in decision.stages)] == [route, pool, route]
    assert not box.loaded
    assert torch.cuda.is_initialized() == was_initialized


def test_a_route_gives_all_its_reasons(toys):
    decision = explain(toys.attend_function, META[:, :48], arch="sm100")
    assert decision.refused["cubin"] == ["no cubin of attend is built for sm100", "needs head size 64, got 48"]
    assert list(decision.refused) == ["cubin", "triton_long", "triton"]


def test_a_skipped_stage_is_left_out(run):
    decision = run(pooled=False)
    assert [stage.op for stage in decision.stages] == ["inner"]
    with pytest.raises(KeyError, match="no stage 'pool'"):
        decision.route_of("pool")


def test_a_fused_stage_has_its_parents_route_and_source(run):
    with use_route(attend="triton_long", inner="reference"):
        inner = run().stages[1]
    assert (inner.op, inner.route, inner.source) == ("inner", "triton_long", "use_route")


def test_a_route_may_accept_more_when_forced(run, box):
    box.capability = (10, 0)
    assert (run().route, run(length=1024).route) == ("triton", "triton_long")
    with use_route("triton_long"):
        assert (run().route, run().refused.get("triton_long")) == ("triton_long", None)


def test_a_forced_route_that_cannot_run_raises(run, toys):
    with use_route("cubin"):
        with pytest.raises(RouteError, match=r"use_route forces cubin.*head size 64, got 48"):
            run(dim=48)
        with pytest.raises(RouteError, match="sm100"):
            explain(toys.attend_function, META, arch="sm100")


def test_landing_on_reference_warns_once_and_the_stages_follow(run):
    with pytest.warns(RouteWarning, match="head size 64, got 48") as caught:
        decisions = [run(dim=48, length=length) for length in (128, 128, 129)]
    assert len(caught) == 1
    assert "pool" not in str(caught[0].message)
    assert {decision.route_of("pool") for decision in decisions} == {"reference"}
    with use_route(pool="cubin"):
        assert run(dim=48).route_of("pool") == "cubin"


def test_strict_raises_every_time_but_not_for_what_was_asked(run, toys, monkeypatch):
    with pytest.warns(RouteWarning):
        run(dim=48)
    monkeypatch.setenv("TILEWAY_STRICT", " Yes")
    for _ in range(2):
        with pytest.raises(RouteError, match=r"(?s)TILEWAY_STRICT.*got 48"):
            run(dim=48)
    assert run(device="cpu").route == "reference"
    assert explain(toys.attend_function, META[:, :48], arch="sm90").route == "reference"
    with use_route("reference"):
        assert run(dim=48).route == "reference"


def test_no_route_at_all_raises(run, toys):
    register(Operation("picky", (toys.route("reference", lambda call: ["never"]),), toys.attend.describe, "toys"))
    with pytest.raises(RouteError, match="reference refuses: never"):
        run("picky")


def test_changing_what_explain_returned_harms_nothing(run, toys):
    run(device="cpu")
    decision = explain(toys.attend_function, torch.empty(128, 64))
    decision.refused["cubin"].clear()
    assert run(device="cpu").refused["cubin"] == ["needs a CUDA GPU, got CPU tensors"]
    assert explain(toys.attend_function, torch.empty(128, 64)) == run(device="cpu")
    with pytest.raises(dataclasses.FrozenInstanceError):
        decision.route = "cubin"


def test_decisions_are_remembered_up_to_a_bound(run):
    assert run() is run()
    bound = selector._select.cache_info().maxsize
    for length in range(bound + 10):
        run("inner", length=length)
    assert selector._select.cache_info().currsize == bound


def test_explain_says_what_is_wrong_with_its_arguments(toys):
    def combine(): ...
    def attend(): ...

    combine.__module__, attend.__module__ = "tileway.ops", "another_library"
    with pytest.raises(RouteError, match=r"combine has no routes.*attend, inner, pool"):
        explain(combine)
    with pytest.raises(RouteError, match="attend is not a tileway operation"):
        explain(attend, META)
    with pytest.raises(TypeError, match="the function itself"):
        explain("attend", META)
    with pytest.raises(RouteError, match="arch="):
        explain(toys.attend_function, META)


def test_a_name_is_registered_once(toys):
    with pytest.raises(ValueError, match="already registered"):
        register(dataclasses.replace(toys.pool))


def test_importing_loads_no_torch_triton_or_operation():
    code = "import sys, tileway.routing; print(sorted({'torch', 'triton', 'tileway.ops'} & set(sys.modules)))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "[]\n"


def test_a_route_has_an_implementation_for_each_group_of_chips(toys, run, box):
    hopper = Implementation(
        "json", lambda call: ["too short"] * (call.length < 64), cubins=("attend",), chips=((9, 0),)
    )
    cubin = Route("cubin", hopper, Implementation("math", cubins=("pool",)))
    operation = register(Operation("twofold", (cubin, toys.route("triton", triton=True)), toys.pool.describe, "toys"))
    device = torch.device("cuda", 0)
    assert (run("twofold").route, operation.steps("cubin", device).__name__) == ("cubin", "json")
    assert run("twofold", length=1).refused["cubin"] == ["too short"]
    assert box.loaded == [("attend", (9, 0))]

    box.capability = (8, 6)
    selector.reset()
    assert (run("twofold", length=1).route, operation.steps("cubin", device).__name__) == ("cubin", "math")
