import hashlib
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tileway.runtime import manifest
from tileway.runtime.manifest import CubinError

IMAGE = b"\x7fELF"
CUBINS = [
    {"name": "toy", "arch": arch, "file": f"toy.{arch}.cubin", "sha256": hashlib.sha256(IMAGE).hexdigest()}
    for arch in ("sm80", "sm90a", "sm100", "sm120")
]
GOOD = {"version": 1, "cuda": "12.9", "cubins": CUBINS, "kernels": {"toy": ["toy_bf16", "toy_fp16"]}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "DIRECTORY", tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(GOOD))
    return tmp_path


@pytest.mark.parametrize(
    ("capabilities", "arch"),
    [
        ([(8, 0), (8, 6), (8, 9)], "sm80"),
        ([(9, 0)], "sm90a"),
        ([(10, 0), (10, 3)], "sm100"),
        ([(12, 0), (12, 1)], "sm120"),
    ],
)
def test_which_cubin_serves_which_chip(capabilities, arch):
    assert {manifest.find("toy", capability).arch for capability in capabilities} == {arch}


@pytest.mark.parametrize("capability", [(8, 7), (10, 1), (11, 0)])
def test_tegra_gets_no_cubin_of_its_desktop_relatives(capability):
    assert manifest.find("toy", capability) is None


def test_other_chips_and_names_have_none():
    assert [manifest.find("toy", capability) for capability in [(7, 5), (9, 1), (12, 9), (13, 0)]] == [None] * 4
    assert manifest.find("other", (9, 0)) is None


def test_the_kernels_of_a_cubin_are_listed():
    assert manifest.kernels("toy") == ("toy_bf16", "toy_fp16")


@pytest.mark.parametrize("kernels", [None, {}, *({"toy": names} for names in ([], "toy", [1], ["a\0"], ["\ud800"]))])
def test_a_wrong_list_of_kernels_is_named(folder, kernels):
    (folder / "manifest.json").write_text(json.dumps(GOOD | {"kernels": kernels}))
    with pytest.raises(CubinError, match=r"manifest\.json is damaged.*Reinstall"):
        manifest.kernels("toy")


def test_a_cubin_is_checked_whenever_it_is_read():
    entry = manifest.entries()[0]
    with pytest.raises(CubinError, match=r"toy\.sm80\.cubin is missing.*Reinstall"):
        entry.read()
    entry.path.write_bytes(IMAGE)
    assert entry.read() == IMAGE
    entry.path.write_bytes(IMAGE.lower())
    with pytest.raises(CubinError, match=r"toy\.sm80\.cubin is damaged.*Reinstall"):
        entry.read()


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"cuda": "new"},
        {"cuda": 13},
        {"cubins": [{}]},
        *({"cubins": [{**CUBINS[0], field: value}]} for field in CUBINS[0] for value in (None, "", "a\0", "\ud800")),
        {"cubins": [{**CUBINS[0], "arch": "hopper"}]},
        {"cubins": [{**CUBINS[0], "file": "../toy.sm80.cubin"}]},
    ],
)
def test_a_manifest_with_wrong_fields_is_named(folder, change):
    (folder / "manifest.json").write_text(json.dumps(GOOD | change))
    with pytest.raises(CubinError, match=r"manifest\.json.*Reinstall"):
        manifest.entries()


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b"null", b"\xff\xff\xff", pytest.param(b"[" * 10**5, id="deep")])
def test_a_file_that_is_no_manifest_is_named(folder, data):
    (folder / "manifest.json").write_bytes(data)
    with pytest.raises(CubinError, match=r"manifest\.json is damaged"):
        manifest.entries()


def test_no_damage_gives_another_error_or_other_bytes(folder):
    for cubin in CUBINS:
        (folder / cubin["file"]).write_bytes(IMAGE)
    data = json.dumps(GOOD).encode()

    @settings(max_examples=200, derandomize=True, database=None, deadline=None)
    @given(st.integers(0, len(data)), st.integers(0, 8), st.binary(max_size=3) | st.just(b"\\u0000"))
    def check(start, lost, added):
        (folder / "manifest.json").write_bytes(data[:start] + added + data[start + lost :])
        with suppress(CubinError):
            assert all(entry.read() == IMAGE for entry in manifest.entries())

    check()


def test_every_driver_from_cuda_12_on_is_accepted():
    for supported in [(12, 0), (12, 8), (13, 0), (14, 1)]:
        manifest.check_driver(supported)
    with pytest.raises(CubinError, match=r"supports CUDA 11\.8.*525 or newer"):
        manifest.check_driver((11, 8))
    with pytest.raises(CubinError, match=r"no NVIDIA driver.*525 or newer"):
        manifest.check_driver(None)
