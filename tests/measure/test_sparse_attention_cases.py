"""What `bench` holds sparse `attention` to, how it judges a route's blocks, and how it reads a user's file."""

import math
import pickle
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tileway
from support.benchmarks import on_an_h100
from tileway.measure.bench import Stopwatch
from tileway.measure.cases import Benchmark, InputsError, Mode, Peer
from tileway.measure.families.attention import captured, oracle, peers, sparse
from tileway.measure.rows import Entry

CPU, GPU = torch.device("cpu"), torch.device("cuda")
SPEED, MEMORY = (peers.SOL_ATTN,), ()


def noise(queries=300, keys=300, heads=2, kv_heads=2, batch=1):
    torch.manual_seed(0)
    k, v = torch.randn(2, batch, keys, kv_heads, 16).unbind()
    return {"q": torch.randn(batch, queries, heads, 16), "k": k.clone(), "v": v.clone()}


def measured(workload, contender="reference", mode=Mode.FORWARD):
    return Stopwatch(0)(Entry("attention", Benchmark("small", "sparse", lambda _: workload, []), mode, contender))


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("shape", "speeds"),
    [
        ("Wan 1.3B", {"cubin forward": [1.0, 1.25], "cubin int8": [1.3, 1.7], "cubin_portable int8": [0.82, 1.1]}),
        ("Wan 14B", {"cubin forward": [1.0, 1.25], "cubin int8": [1.3, 1.7]}),
        ("756000 tokens", {}),
    ],
)
def test_it_is_held_against_sol_attn_and_to_its_memory(shape, speeds):
    (benchmark,) = (each for each in on_an_h100("attention") if (each.shape, each.values) == (shape, "sparse"))
    found = {SPEED: {}, MEMORY: {}}
    for target in benchmark.targets:
        found[target.peers].setdefault(f"{target.route} {target.mode.value}", []).append(target.value)
    rows = [f"{route} {mode}" for route in ("cubin", "cubin_portable") for mode in ("forward", "int8")]
    assert found == {SPEED: speeds, MEMORY: {row: [3.6, 2.0] for row in rows}}
    assert peers.SOL_ATTN in [peer.name for peer in benchmark.peers if not peer.is_8_bit]


def test_each_length_of_the_sweep_times_dense_attention_anew():
    points = [each for each in on_an_h100("attention") if "sparsity 0.8" in each.values]
    assert [each.shape for each in points] == [f"{2**power} tokens" for power in range(11, 18)]
    assert len({Entry("attention", each, Mode.FORWARD, each.peers[0]).key for each in points}) == len(points)


def test_sol_attn_gets_our_layout_and_our_share_of_blocks(monkeypatch):
    kitchen = SimpleNamespace(
        sol_attn=lambda q, k, v, **options: (q.shape, options), sol_attn_is_available=lambda _, dim: dim == 16
    )
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    rivals = peers.sol_attn_peers(0.75, 16)
    assert [(peer.why_absent(), *peer.call(**peer.arrange(**noise()))) for peer in rivals] == [
        ("", (1, 300, 2, 16), {"topk_ratio": 0.25}),
        ("", (1, 300, 2, 16), {"topk_ratio": 0.25, "key_order_from": 0}),
    ]
    assert "head size 64" in peers.sol_attn_peers(0.75, 64)[0].why_absent()
    assert "one shape" in peers.sol_attn_peers(0.75, 16, is_self_attention=False)[0].why_absent()


@pytest.mark.parametrize(("shape", "share"), [("Wan 1.3B", 0.2), ("Wan 14B", 0.1), ("756000 tokens", 0.05)])
def test_sparge_attn_takes_the_heads_first_and_our_share_of_blocks(monkeypatch, shape, share):
    def attend(q, k, v, topk):
        assert topk == pytest.approx(share)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    monkeypatch.setitem(sys.modules, "spas_sage_attn", SimpleNamespace(spas_sage2_attn_meansim_topk_cuda=attend))
    (benchmark,) = (each for each in on_an_h100("attention") if (each.shape, each.values) == (shape, "sparse"))
    (peer,) = (each for each in benchmark.peers if each.name == "SpargeAttn")
    assert peer.why_absent() == ""
    torch.testing.assert_close(peer.call(**peer.arrange(**noise())), oracle.attention(**noise()))


def test_a_route_is_judged_by_its_own_blocks(monkeypatch):
    inputs = noise(keys=500, heads=4, batch=2)
    _, (query, key, mask) = tileway.attention(**inputs, sparsity=0.5, return_blocks=True)
    rows = mask.take_along_dim(query.long()[..., None], dim=2)
    pairs = rows.take_along_dim(key.long().repeat_interleave(2, dim=1)[:, :, None], dim=3)
    result = measured(sparse.workload(inputs, 0.5, 1e-5))
    assert (result.ok, result.exact_share) == (True, pytest.approx(pairs.double().mean().item()))
    assert result.tflops * result.ms == pytest.approx(4 * 16 * pairs.sum().item() / 1e9)

    def with_other_blocks(attention, *, return_blocks=False, **arguments):
        out, blocks = attention(**arguments, return_blocks=True)
        return (out, blocks._replace(mask=blocks.mask.roll(1, dims=3))) if return_blocks else out

    monkeypatch.setattr(tileway, "attention", partial(with_other_blocks, tileway.attention))
    assert "wrong result" in measured(sparse.workload(inputs, 0.5, 0.02)).message


def test_a_peer_that_approximates_only_has_to_be_finite():
    workload = sparse.workload(noise(), 0.5, 1e-5)
    result = measured(workload, Peer("peer", lambda q, k, v: v, approximates=True))
    assert (result.ok, result.error, result.exact_share, result.tflops) == (True, None, None, None)
    assert "not finite" in measured(workload, Peer("peer", lambda q, k, v: v * math.nan, approximates=True)).message


@pytest.mark.parametrize("judged_pairs", [captured.JUDGED_PAIRS, 1])
def test_each_sample_and_head_has_its_error_on_all_queries_or_on_a_sample(monkeypatch, judged_pairs):
    monkeypatch.setattr(captured, "JUDGED_PAIRS", judged_pairs)
    monkeypatch.setattr(captured, "CHUNK_PAIRS", 7000)
    inputs = noise(keys=70, heads=4, batch=2)
    excess = torch.arange(8.0).view(2, 1, 4, 1) / 10
    errors = captured.against_exact(**inputs)(oracle.attention(**inputs) * (1 + excess))
    assert errors == pytest.approx(excess.flatten().tolist(), abs=1e-5)


def test_no_bound_fails_8_bits_on_a_users_inputs(monkeypatch, tmp_path):
    torch.save(noise(), tmp_path / "heads.pt")
    monkeypatch.setattr(tileway, "attention", lambda q, k, v, **_: 1.5 * oracle.attention(q, k, v))
    result = measured(captured.sweep(tmp_path / "heads.pt", CPU).points[0].prepare(CPU), mode=Mode.INT8)
    assert (result.mean_error, result.worst_error, result.exact_share) == pytest.approx((0.5, 0.5, 1))


def save(content, path):
    if path.suffix.lower() == ".safetensors":
        pytest.importorskip("safetensors.torch").save_file(content, path)
    else:
        torch.save(content, path)
    return path


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("heads.pt", dict),
        ("heads.PT", lambda inputs: {"step": 3} | {name.upper(): x for name, x in inputs.items()}),
        ("heads", lambda inputs: torch.stack([*inputs.values()])),
        ("heads.pth", lambda inputs: tuple(inputs.values())),
        ("heads.safetensors", dict),
        ("heads.SafeTensors", lambda inputs: {"qkv": torch.stack([*inputs.values()])}),
    ],
)
def test_every_form_of_file_is_read(tmp_path, name, form):
    path = save(form(noise()), tmp_path / name)
    torch.testing.assert_close(captured.read(path), noise(), rtol=0, atol=0)
    torch.testing.assert_close(captured.read(path.rename(tmp_path / "renamed.safetensors")), noise(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"query": torch.ones(1), 2: 3}, r"has the names \['query', '2'\]"),
        (torch.ones(1, 9, 2, 8), r"holds one tensor of shape \[1, 9, 2, 8\]"),
        (7, "holds a value of type int"),
        (torch.nn.Linear(1, 1), "something other than torch tensors"),
        (noise() | {"v": [1.0]}, "has a v that is not an ordinary tensor"),
        (noise() | {"q": torch.ones(300, 2, 16)}, r"has a q of shape \[300, 2, 16\]"),
        (noise(keys=0), r"has a k of shape \[1, 0, 2, 16\]"),
        (noise() | {"k": torch.ones(1, 300, 2, 16, dtype=torch.int8)}, "has a k of dtype torch.int8"),
        (noise() | {"k": torch.full((1, 300, 2, 16), math.inf)}, "a NaN or an infinity in k"),
        (noise() | {"v": torch.ones(1, 299, 2, 16)}, "k and v need one shape"),
        (noise(heads=3), "a divisor of its heads"),
        ({name: x.transpose(1, 2) for name, x in noise().items()}, r"save x.transpose\(1, 2\)"),
    ],
)
def test_wrong_contents_get_a_message(tmp_path, content, message):
    with pytest.raises(InputsError, match=rf"heads\.pt .*{message}.*Expected .*\[batch, tokens, heads, dim\]"):
        captured.read(save(content, tmp_path / "heads.pt"))


@pytest.mark.parametrize(
    ("name", "length", "message"),
    [
        ("heads.pt", 5000, "is cut short"),
        ("heads.safetensors", 5000, "is not a whole safetensors file"),
        ("heads.safetensors", 20, "is not a whole safetensors file"),
        ("heads.pt", 0, "is neither"),
    ],
)
def test_a_truncated_file_gets_a_message(tmp_path, name, length, message):
    path = save(noise(), tmp_path / name)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputsError, match=message):
        captured.read(path)


def test_a_missing_safetensors_package_is_named(monkeypatch, tmp_path):
    path = save(noise(), tmp_path / "heads.safetensors")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputsError, match="pip install safetensors"):
        captured.read(path)


@pytest.mark.parametrize(
    ("qk", "v", "on_cpu", "on_gpu"),
    [
        (torch.float16, torch.float16, "fp16", "fp16"),
        (torch.float32, torch.float32, "fp32", "bf16"),
        (torch.float32, torch.bfloat16, "fp32", "bf16"),
    ],
)
def test_a_capture_is_measured_in_one_dtype_that_the_device_takes(monkeypatch, tmp_path, qk, v, on_cpu, on_gpu):
    monkeypatch.setattr("tileway.measure.dense._cudnn_runs", lambda _: True)
    path = save({name: x.to(v if name == "v" else qk).requires_grad_() for name, x in noise().items()}, tmp_path / "x")
    here, there = (pickle.loads(pickle.dumps(captured.sweep(path, device).points[0.8])) for device in (CPU, GPU))
    assert (here.shape, there.shape) == (f"x {on_cpu} 1x300x2x16", f"x {on_gpu} 1x300x2x16")
    assert [peer.name for peer in there.peers] == ["dense cuDNN", peers.SOL_ATTN, peers.REGROUPED_SOL_ATTN]
    assert {(captured.DTYPES[x.dtype], x.requires_grad) for x in here.prepare(CPU).inputs.values()} == {(on_cpu, False)}
