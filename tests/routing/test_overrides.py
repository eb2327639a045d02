from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tileway.routing import RouteError, active_overrides, config, forced, select, use_route


def test_each_level_beats_those_below_it(run, monkeypatch):
    def chosen():
        return run("pool").route, run("pool").source

    assert chosen() == ("cubin", "default")
    config.set_route("pool", "triton")
    assert chosen() == ("triton", str(config.path()))
    monkeypatch.setenv("TILEWAY_ROUTE", " Reference ")
    assert chosen() == ("reference", "TILEWAY_ROUTE")
    monkeypatch.setenv("TILEWAY_ROUTE_ATTEND", "cubin")
    assert chosen() == ("cubin", "TILEWAY_ROUTE_ATTEND")
    monkeypatch.setenv("TILEWAY_ROUTE_POOL", "triton")
    assert chosen() == ("triton", "TILEWAY_ROUTE_POOL")
    with use_route(pool="reference"):
        assert chosen() == ("reference", "use_route")
        with use_route("CUBIN"):
            assert chosen() == ("cubin", "use_route")
            assert active_overrides() == [
                (None, "cubin", "use_route"),
                ("pool", "reference", "use_route"),
                ("attend", "cubin", "TILEWAY_ROUTE_ATTEND"),
                ("pool", "triton", "TILEWAY_ROUTE_POOL"),
                (None, "reference", "TILEWAY_ROUTE"),
                ("pool", "triton", str(config.path())),
            ]
    assert chosen() == ("triton", "TILEWAY_ROUTE_POOL")


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ({"attend": "triton", "pool": "cubin"}, "cubin"),
        ({"attend": "triton"}, "triton"),
        ({"attend": "triton_long"}, "reference"),
        ({}, "reference"),
    ],
)
def test_within_a_level_own_name_beats_parent_beats_blanket(run, routes, expected):
    with use_route("reference", **routes):
        assert run("pool").route == run().route_of("pool") == expected


@pytest.mark.parametrize("value", ["", " ", "auto", " AUTO ", "triton_long"])
def test_values_that_pass_on(run, monkeypatch, value):
    config.set_route("pool", "triton")
    monkeypatch.setenv("TILEWAY_ROUTE", value)
    with use_route(value):
        assert run("pool").source == str(config.path())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("TILEWAY_ROUTE", "tritn", "unknown route 'tritn'. The routes are cubin, triton, reference, triton_long"),
        ("TILEWAY_ROUTE_POOL", "triton_long", "for pool. The routes are cubin, triton, reference, auto"),
        ("TILEWAY_ROUTE_POL", "triton", "unknown operation 'pol'. The operations are attend, inner, pool"),
        ("TILEWAY_STRICT", "maybe", "expected 1/0"),
    ],
)
def test_a_bad_variable_is_named(run, monkeypatch, name, value, message):
    run()
    monkeypatch.setenv(name, value)
    with pytest.raises(RouteError, match=f"{name}.*{message}"):
        run()


@pytest.mark.parametrize(
    ("route", "routes", "error"),
    [
        ("tritn", {}, RouteError),
        (None, {"pol": "auto"}, RouteError),
        ("triton", {"inner": "cubin"}, RouteError),
        (1, {}, TypeError),
    ],
)
def test_use_route_validates_on_entry(route, routes, error):
    with pytest.raises(error, match="use_route"), use_route(route, **routes):
        pytest.fail("the block must not run")
    assert forced() == ""


def test_use_route_ends_with_an_exception():
    with pytest.raises(KeyError), use_route("triton"):
        raise KeyError
    assert forced() == ""


def test_blocks_are_process_wide_and_may_end_out_of_order(run):
    first, second = use_route("triton"), use_route("reference")
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(first.__enter__).result()
        assert run().route == "triton"
        with second:
            other_thread.submit(first.__exit__, None, None, None).result()
            assert run().route == "reference"
    assert forced() == ""


def test_many_threads_leave_nothing_behind():
    def visit(route):
        with use_route(route):
            return route in forced()

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(visit, ["triton", "reference"] * 200))
    assert forced() == ""


def test_a_compiled_function_follows_use_route_and_the_environment(toys, monkeypatch):
    seen = []

    @torch.library.custom_op("tileway_test::routed", mutates_args=())
    def routed(x: torch.Tensor, frames: str) -> torch.Tensor:
        seen.append(select(toys.attend, toys.Facts(), torch.device("cuda:0"), frames).route)
        return x.clone()

    routed.register_fake(lambda x, frames: torch.empty_like(x))
    compiled = torch.compile(lambda x: routed(x, forced()), fullgraph=True, backend="eager")
    for route in ("auto", "triton", "reference", "auto"):
        with use_route(route):
            compiled(torch.ones(1))
    monkeypatch.setenv("TILEWAY_ROUTE", "triton")
    compiled(torch.ones(1))
    assert seen == ["cubin", "triton", "reference", "cubin", "triton"]
