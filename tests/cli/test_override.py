import pytest

from tileway.routing import config


def test_set_list_and_unset(cli):
    assert cli("override", "list", "--json").json == {}
    assert cli("override", "set", "VSA", " Reference", "--json").json == {"vsa": "reference"}
    assert config.path().read_text().startswith("version = 1\n")
    assert "reference" in cli("override", "list").out
    (row,) = cli("routes", "vsa", "--arch", "sm90", "--json").json
    assert (row["route"], row["source"]) == ("reference", str(config.path()))
    assert cli("override", "unset", "vsa", "--json").json == {}
    assert cli("override", "unset", "vsa").code == 0


def test_auto_removes_an_override(cli):
    cli("override", "set", "vsa", "triton")
    assert cli("override", "set", "vsa", "auto", "--json").json == {}


def test_a_misspelt_entry_can_be_removed(cli, routes_file):
    routes_file.write_text('[routes]\nvas = "triton"\n')
    assert cli("routes").code == 1
    assert cli("override", "unset", "vas").code == 0
    assert cli("routes").code == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor(cli, routes_file, encoding):
    routes_file.write_bytes('# mine\r\nversion = 1\r\n[routes]\r\nvsa = "triton"\r\n'.encode(encoding))
    assert cli("override", "set", "topk_mask", "cubin", "--json").json == {"vsa": "triton", "topk_mask": "cubin"}
    assert routes_file.read_bytes().startswith(b"# mine\r\n")


@pytest.mark.parametrize("content", [b"[routes", b"version = 2", b'vsa = "triton"', b"\xff\x80\x81"])
@pytest.mark.parametrize("line", ["override set vsa triton", "override unset vsa", "override list", "routes"])
def test_a_damaged_file_is_named_and_kept(cli, routes_file, content, line):
    routes_file.write_bytes(content)
    done = cli(*line.split())
    assert (done.code, done.out) == (1, "")
    assert str(routes_file) in done.err
    assert routes_file.read_bytes() == content
