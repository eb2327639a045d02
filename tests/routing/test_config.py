import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tileway.routing import RouteError, config, register

CLEAN = '# mine\nversion = 1\n\n[routes]\npool = "triton"  # until the driver is updated\n'


@pytest.fixture
def file():
    config.path().parent.mkdir()
    return config.path()


def test_the_default_path_is_under_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert config.path() == tmp_path / ".config/tileway/routes.toml"


def test_set_and_unset():
    assert (config.read(), config.unset_route("pool")) == ({}, False)
    assert not config.path().parent.exists()
    config.set_route(" Pool", "TRITON ")
    assert config.path().read_text() == 'version = 1\n\n[routes]\npool = "triton"\n'
    assert list(config.path().parent.iterdir()) == [config.path()]
    config.set_route("pool", "auto")
    assert config.read() == {}


@pytest.mark.parametrize(("op", "route"), [("pol", "triton"), ("pool", "tritn")])
def test_an_unknown_name_is_not_saved(op, route):
    with pytest.raises(RouteError, match="unknown"):
        config.set_route(op, route)
    assert not config.path().exists()


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.upper().encode(),
        CLEAN.strip().encode(),
        b'[routes]\npool = " Triton "\ninner = "auto"\n',
        b'routes.pool = "triton"\n',
        b'version = 1\nroutes = {pool = "triton"}\n',
    ],
)
def test_other_spellings_read_and_edit_like_a_clean_file(file, data):
    file.write_bytes(data)
    assert config.read() == {"pool": "triton"}
    config.set_route("pool", "cubin")
    config.set_route("attend", "triton")
    assert config.read() == {"pool": "cubin", "attend": "triton"}
    assert config.unset_route("pool")
    assert config.read() == {"attend": "triton"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_edit_keeps_comments_line_ends_mode_and_symlink(file, tmp_path, newline):
    target = tmp_path / "dotfile"
    target.write_text(CLEAN, newline=newline)
    target.chmod(0o640)
    file.symlink_to(target)
    config.set_route("pool", "cubin")
    assert target.read_bytes().decode() == CLEAN.replace("triton", "cubin").replace("\n", newline)
    assert file.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"[routes\n", "line 1"),
        (b"# caf\xe9\nversion = 1", "UTF-8"),
        (b"\0" * 64, "damaged"),
        (b"version = 2\nroutes = []", "version 2"),
        (b"version = true", "expected the number 1"),
        (b'routes = "triton"', "must be a table"),
        (b"[routes]\npool = 1", "in quotes"),
        (b'[routes]\npool = "triton"\nPOOL = "cubin"', "twice"),
        (b'[routes]\npool = "triton"\npool = "cubin"', "pool"),
        (b'version = 1\npool = "triton"', "must be in the"),
        (b'[route]\npool = "triton"', "must be in the"),
        (b'[tileway.routes]\npool = "triton"', "must be in the"),
        (b'[[overrides]]\npool = "triton"', "must be in the"),
        (b'route = "triton"', "route is not read"),
        (b"[routes]\npool = triton", "in 'pool = triton'.*operation = \"route\""),
        pytest.param(b"x = " + b"[" * 5000, "damaged", id="deep"),
        pytest.param(b"[routes]\npool = 0x" + b"f" * 5000, "damaged", id="digits"),
    ],
)
def test_a_damaged_file_is_named_and_never_overwritten(file, run, data, problem):
    file.write_bytes(data)
    for action in (config.read, run, lambda: config.set_route("pool", "cubin"), lambda: config.unset_route("pool")):
        with pytest.raises(RouteError, match=f"{re.escape(str(file))}.*{problem}"):
            action()
    assert file.read_bytes() == data


def test_a_path_that_is_in_the_way_is_named(file):
    file.mkdir()
    with pytest.raises(RouteError, match=r"routes\.toml cannot be read"):
        config.read()
    file.rmdir()
    file.parent.rmdir()
    file.parent.touch()
    with pytest.raises(RouteError, match=r"routes\.toml cannot be written"):
        config.set_route("pool", "cubin")


def test_a_misspelt_operation_is_an_error_until_it_is_unset(file, run):
    file.write_text(CLEAN.replace("pool", "pol"))
    with pytest.raises(RouteError, match=r"routes\.toml: unknown operation 'pol'"):
        run()
    config.unset_route("pol")
    assert run().source == "default"


def test_a_change_between_calls_is_honoured(file, run):
    for route in ("triton", "cubin ") * 10:
        file.write_text(CLEAN.replace("triton", route))
        assert run("pool").route == route.strip()
    file.unlink()
    assert run("pool").source == "default"


def test_a_change_to_an_old_file_is_honoured(file, run, monkeypatch):
    monkeypatch.setattr(config, "_SETTLE_NS", 0)
    for route in ("triton", "reference"):
        file.write_text(CLEAN.replace("triton", route))
        assert run("pool").route == route


def test_writers_at_once_lose_nothing(toys):
    names = [register(replace(toys.pool, name=f"op{index}")).name for index in range(16)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: config.set_route(name, "triton"), names))
    assert config.read() == dict.fromkeys(names, "triton")
