"""The rules that judge the released surface allow additions and reject every other change."""

import pytest
import typer

from released.compatibility import command_breaks, commands, json_breaks, json_keys, name_breaks, schema_breaks

SCHEMA = "tileway::f(Tensor q, Tensor(a!) out, SymInt k, float scale=1.) -> Tensor"
ROWS = [{"op": "vsa", "ms": None, "refused": {"cubin": ["why"]}}, {"op": "vsa", "ms": 1, "stages": [{"op": "a"}]}]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)"),
        ("(a, *, b=1, c=2)", "(a, d=0, *, c=2, b=1)"),
        ("(a, *, b)", "(a=0, b=1)"),
        ("(a, /)", "(b)"),
        ("(a, *args, **kwargs)", "(a, *rest, b=1, **options)"),
        ("= 4", "= 4"),
    ],
)
def test_a_name_may_take_more_calls(old, new):
    assert not list(name_breaks(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(a)", None),
        ("(a)", "= 4"),
        ("= 4", "= 5"),
        ("(a)", "(b)"),
        ("(a)", "(a, /)"),
        ("(a)", "(*, a)"),
        ("(a)", "(a, b)"),
        ("(a)", "(a, *, b)"),
        ("(a, b)", "(b, a)"),
        ("(a, b=1)", "(a)"),
        ("(a, b=1)", "(a, b)"),
        ("(a, b=1)", "(a, b=2)"),
        ("(a, b=1)", "(a, c=1, b=1)"),
        ("(a, *, b=1)", "(a, *, c=1)"),
        ("(a, *args)", "(a, b=1, *args)"),
        ("(a, *args)", "(a)"),
        ("(a, **kwargs)", "(a)"),
        ("(a, /, **kwargs)", "(a, **kwargs)"),
    ],
)
def test_a_name_may_not_refuse_a_call_or_change_its_meaning(old, new):
    assert list(name_breaks(old, new))


@pytest.mark.parametrize("added", ["", ", Tensor? bias=None", ", *, bool exact=False"])
def test_a_schema_may_gain_trailing_defaults(added):
    assert not list(schema_breaks(SCHEMA, SCHEMA.replace(") ->", f"{added}) ->")))


@pytest.mark.parametrize(
    ("part", "replacement"),
    [
        ("Tensor q", "Tensor query"),
        ("Tensor q", "Tensor? q"),
        ("Tensor q", "Tensor(b!) q"),
        ("Tensor(a!)", "Tensor"),
        ("SymInt k", "int k"),
        ("SymInt k", "*, SymInt k"),
        ("SymInt k", "SymInt k, bool exact=False"),
        (", float scale=1.", ""),
        ("scale=1.", "scale=2."),
        ("scale=1.", "scale=1., *, bool exact"),
        ("-> Tensor", "-> (Tensor, Tensor)"),
    ],
)
def test_a_schema_may_not_change_otherwise(part, replacement):
    assert list(schema_breaks(SCHEMA, SCHEMA.replace(part, replacement)))


def test_an_operator_or_a_command_may_not_go():
    assert list(schema_breaks(SCHEMA, None))
    assert list(command_breaks({}, None))


def usage(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return commands(typer.main.get_command(app))["tileway"]


def test_a_command_may_gain_only_what_is_optional():
    def released(op: str, seq: int = 1, json: bool = False): ...
    def extended(name: str, seq: int = 1, json: bool = False, jobs: int = 1): ...
    def renamed(op: str, tokens: int = 1, json: bool = False): ...
    def other_default(op: str, seq: int = 2, json: bool = False): ...
    def demanding(op: str, route: str, seq: int = 1, json: bool = False): ...

    assert not list(command_breaks(usage(released), usage(extended)))
    for changed in (renamed, other_default, demanding):
        assert list(command_breaks(usage(released), usage(changed))), changed.__name__
    flag, valued = ({"--json": {"takes": takes, "default": False}} for takes in ("nothing", "a value"))
    assert list(command_breaks(flag, valued))


def test_json_may_gain_keys():
    rows = [row | {"new": 1, "refused": {"triton": ["why"]}} for row in ROWS]
    assert not list(json_breaks(json_keys(ROWS), json_keys(rows)))


@pytest.mark.parametrize("change", [{"stages": [{"name": "a"}]}, {"stages": []}, {"ms": "1"}, {"ms": None}])
def test_json_may_not_lose_a_key_or_change_its_type(change):
    assert list(json_breaks(json_keys(ROWS), json_keys([row | change for row in ROWS])))
