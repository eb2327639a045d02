"""Whatever the file and the variables hold, the answer is a decision or a `RouteError` that names them."""

import os
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tileway.routing import RouteError, config

CLEAN = b'# mine\nversion = 1\n\n[routes]\npool = "triton"  # for now\ninner = "reference"\n'
LINES = [
    "version = 1",
    "[routes]",
    '[ "Routes" ]  # a note',
    'pool = "triton"',
    "  INNER='reference'  # a note",
    'routes.pool = "triton"',
    'routes = {pool = "triton", inner = "reference"}',
    "# a note",
    "",
    "[mine]",
    "[[ours]]",
    "a.b = 1",
]
REARRANGED = st.lists(st.sampled_from(LINES), max_size=5, unique=True).map(lambda lines: "\n".join(lines).encode())
SPLICED = st.builds(
    lambda start, lost, added: CLEAN[:start] + added + CLEAN[start + lost :],
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.text("\"'[]{}=.,\\\n 1u", max_size=4).map(str.encode),
)
NAMES = ["TILEWAY_ROUTE", "TILEWAY_ROUTE_POOL", "TILEWAY_ROUTE_", "TILEWAY_ROUTE_\udcff", "TILEWAY_STRICT"]
VALUES = st.binary(max_size=8).map(lambda data: os.fsdecode(data.replace(b"\0", b""))) | st.just(" Triton\r")

# Each example sets all that it reads, so the examples can share a test's fixtures.
seeded = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def outcome(action):
    try:
        return action()
    except RouteError as error:
        return error


@seeded
@given(data=REARRANGED | SPLICED)
@example(data=b"a.b = 1")
def test_a_file_is_edited_without_loss_or_refused_untouched(data):
    file = config.path()
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(data)
    before = outcome(config.read)
    if isinstance(before, RouteError):
        assert str(file) in str(before)
        with pytest.raises(RouteError):
            config.set_route("attend", "cubin")
        assert file.read_bytes() == data
    else:
        config.set_route("attend", "cubin")
        assert config.read() == {**before, "attend": "cubin"}
        assert file.read_bytes().count(b"#") == data.count(b"#")
        assert config.unset_route("attend")
        assert config.read() == before


@seeded
@given(name=st.sampled_from(NAMES), value=VALUES)
def test_a_variable_is_obeyed_or_named(run, name, value):
    with patch.dict(os.environ, {name: value}):
        result = outcome(lambda: run("pool"))
    if isinstance(result, RouteError):
        assert name in str(result)
    else:
        assert result.route == ("triton" if value.strip().lower() == "triton" else "cubin")
