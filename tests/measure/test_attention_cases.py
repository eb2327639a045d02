"""What `bench` holds `attention` and the 8-bit forwards to, and the peers of other packages."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from support.benchmarks import on_an_h100
from tileway.measure.cases import Mode
from tileway.measure.families.attention import oracle, peers
from tileway.measure.rows import Entry, Measurement, rows_of

MEMORY = "peak memory over the output, at most"


def outcomes(op, shape, values, route, mode):
    """`{what: (bar, goal, measured)}` if our 8 bits take 1 ms, our full precision 2 ms, and every peer 3 ms."""
    (benchmark,) = (each for each in on_an_h100(op) if (each.shape, each.values) == (shape, values))
    entries = [Entry(op, benchmark, each, who) for each in benchmark.modes for who in (route, *benchmark.peers)]
    times = {entry.key: (1 if entry.mode is Mode.INT8 else 2) if entry.route else 3 for entry in entries}
    measured = {key: Measurement(ok=True, ms=ms, peak_per_output=2) for key, ms in times.items()}
    (row,) = (each for each in rows_of(entries, measured, "gpu") if each.route and each.mode == mode.value)
    pairs = zip(row.targets[::2], row.targets[1::2], strict=True)
    return {bar.of: (bar.target, goal.target, pytest.approx(bar.measured)) for bar, goal in pairs}


@pytest.mark.parametrize("shape", ["Wan 1.3B", "Wan 14B"])
def test_dense_attention_is_held_against_cudnn(shape):
    full, int8 = (outcomes("attention", shape, "independent", "cubin", mode) for mode in (Mode.FORWARD, Mode.INT8))
    assert full == {"speed over SDPA cuDNN": (1.08, 1.2, 1.5)}
    assert int8 == {"speed over SDPA cuDNN": (1.42, 1.7, 3), MEMORY: (2.6, 1.6, 2)}


@pytest.mark.parametrize(("shape", "bar", "goal"), [("Wan 1.3B", 1.35, 1.6), ("Wan 14B", 1.62, 1.94)])
def test_block_sparse_8_bits_are_held_against_cudnns_kernel(shape, bar, goal):
    found = outcomes("block_sparse_attention", shape, "independent", "cubin", Mode.INT8)
    assert found == {"speed over cuDNN block-sparse": (bar, goal, 3), MEMORY: (2.6, 1.6, 2)}


@pytest.mark.parametrize("shape", ["Wan 1.3B", "Wan 14B"])
def test_vsa_in_8_bits_is_held_against_our_full_precision(shape):
    found = outcomes("vsa", shape, "even", "cubin", Mode.INT8)
    assert found == {"speed over its own forward": (1.2, 1.45, 2), MEMORY: (2.6, 1.6, 2)}


@pytest.mark.parametrize(("shape", "density"), [("Wan 1.3B", 125 / 624), ("Wan 14B", 144 / 1440)])
def test_the_portable_8_bits_are_held_against_flash_attentions_rate(shape, density):
    found = outcomes("block_sparse_attention", shape, "independent", "cubin_portable", Mode.INT8)
    assert found == {"TFLOP/s over SDPA FlashAttention": (1.15, 1.4, 3 * density), MEMORY: (2.6, 1.6, 2)}


def test_the_8_bit_peers_take_the_heads_first_and_return_our_layout(monkeypatch):
    def sageattn(q, k, v, tensor_layout):
        assert tensor_layout == "HND"
        return scaled_dot_product_attention(q, k, v)

    kitchen = SimpleNamespace(int8_attention=scaled_dot_product_attention, int8_attention_is_available=lambda: True)
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    inputs = {name: torch.randn(1, 9, 2, 8) for name in "qkv"}
    rivals = [peer for peer in on_an_h100("attention")[0].peers if peer.is_8_bit]
    assert [(peer.name, peer.why_absent()) for peer in rivals] == [("SageAttention", ""), ("comfy-kitchen", "")]
    for peer in rivals:
        torch.testing.assert_close(peer.call(**peer.arrange(**inputs)), oracle.attention(**inputs))


def test_flash_attention_4_takes_our_layout(monkeypatch):
    cute = SimpleNamespace(flash_attn_func=lambda q, k, v: (oracle.attention(q, k, v), None))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", cute)
    (peer,) = (each for each in on_an_h100("attention")[0].peers if each.name == "FlashAttention-4")
    inputs = {name: torch.randn(1, 9, 2, 8) for name in "qkv"}
    assert peer.why_absent() == ""
    torch.testing.assert_close(peer.call(**peer.arrange(**inputs)), oracle.attention(**inputs))


@pytest.mark.parametrize(
    ("op", "shape", "values", "what", "expected"),
    [
        ("block_sparse_attention", "Wan 1.3B", "independent", "speed over cuDNN block-sparse", (1.08, 1.25, 1.5)),
        ("block_sparse_attention", "Wan 14B", "independent", "speed over cuDNN block-sparse", (1.2, 1.41, 1.5)),
        ("vsa", "Wan 14B", "even", "speed over the faster of FastVideo CUDA and FastVideo Triton", (2.4, 2.8, 1.5)),
    ],
)
def test_the_16_bit_forward_is_held_against_the_strongest_peer(op, shape, values, what, expected):
    assert outcomes(op, shape, values, "cubin", Mode.FORWARD) == {what: expected}


def test_a_peer_that_cannot_run_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention", None)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", SimpleNamespace(int8_attention_is_available=lambda: False))
    assert "sageattention cannot be used" in peers.SAGE_ATTENTION.why_absent()
    assert "does not load" in peers.COMFY_KITCHEN.why_absent()
