from types import SimpleNamespace

import pytest
import torch

from tileway.routing import RouteError
from tileway.routing.devices import Chip, Gpu, parse_arch, visible_gpus


@pytest.mark.parametrize(
    ("spellings", "arch", "capability"),
    [
        (["sm90", "sm_90", "90", "9.0", " SM90 ", "sm_90a", 90], "sm90", (9, 0)),
        (["sm100", "100", "10.0", "sm100f"], "sm100", (10, 0)),
        (["cpu", "CPU"], "cpu", None),
    ],
)
def test_spellings_of_an_arch(spellings, arch, capability):
    assert set(map(parse_arch, spellings)) == {Chip(arch, capability, planned=True)}


@pytest.mark.parametrize("text", ["", "hopper", "sm", "9", "10", "sm9000", "9.0.0", "-90"])
def test_an_unknown_arch_lists_the_known_ones(text):
    with pytest.raises(RouteError, match="sm80, sm90, sm100, sm120"):
        parse_arch(text)


def test_visible_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="H100", total_memory=80))
    assert visible_gpus() == [Gpu(0, "H100", Chip("sm90", (9, 0)), 80)]
