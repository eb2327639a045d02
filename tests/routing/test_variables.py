import pytest

from tileway.routing import Operation, register, variables


@pytest.mark.parametrize(
    ("values", "expected"), [(["1", "true", " ON ", "Yes"], True), (["0", "False", "off", "no", ""], False)]
)
def test_spellings_of_a_switch(monkeypatch, values, expected):
    for value in values:
        monkeypatch.setenv("TILEWAY_CHECK", value)
        assert variables.check() is expected


def test_only_listed_variables_can_be_read():
    with pytest.raises(KeyError, match="TILEWAY_UNLISTED"):
        variables.switch("TILEWAY_UNLISTED")


def test_a_switch_that_a_route_reads_is_honoured_between_calls(toys, run, monkeypatch):
    monkeypatch.setitem(variables.VARIABLES, "TILEWAY_FAST", "a toy")
    fast = toys.route("fast", lambda call: [] if variables.switch("TILEWAY_FAST", default=True) else ["switched off"])
    register(Operation("switched", (fast, toys.route("steady")), toys.pool.describe, "toys"))
    assert run("switched").route == "fast"
    monkeypatch.setenv("TILEWAY_FAST", "off")
    assert run("switched").route == "steady"


def test_the_docs_show_the_table(pytestconfig):
    page = pytestconfig.rootpath / "docs/routes.md"
    for name, meaning in variables.VARIABLES.items():
        assert f"| `{name}` | {meaning} |" in page.read_text()
