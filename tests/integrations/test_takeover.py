"""What the hosts share: the settings, which calls tileway takes, and the report."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention

import tileway
from tileway.integrations.takeover import Call, Report, Settings, Tally, attend, obstacle

BATCH, TOKENS, HEADS = 2, 200, 4
KEYS = torch.arange(TOKENS) < torch.tensor([[150], [190]])


def call(**changes):
    return Call(*torch.randn(3, BATCH, TOKENS, HEADS, 8, generator=torch.Generator().manual_seed(0)))._replace(
        **changes
    )


def sdpa(each):
    q, k, v = (x.transpose(1, 2) for x in each[:3])
    return scaled_dot_product_attention(q, k, v, each.mask, scale=each.scale, enable_gqa=True).transpose(1, 2)


@pytest.mark.parametrize(
    ("name", "values", "error"),
    [
        ("precision", ["fp8", None], ValueError),
        ("sparsity", [-0.1, 1, float("nan")], ValueError),
        ("sparsity", ["0.8", True], TypeError),
        ("dense_until", [-0.1, 10], ValueError),
        ("dense_layers", [0, "01", b"0", [0.0], [True], None], TypeError),
        ("min_tokens", [-1], ValueError),
        ("min_tokens", [1.5], TypeError),
        ("measure", [1], TypeError),
    ],
)
def test_a_bad_setting_is_named(name, values, error):
    for value in values:
        with pytest.raises(error, match=name):
            Settings(**{name: value})


def test_the_sparsity_of_a_step_and_a_block():
    settings = Settings(sparsity=0.8, dense_layers=iter([0, -1]))
    assert [settings.sparsity_at(None, block, 3) for block in (0, 1, 2, None)] == [0, 0.8, 0, 0.8]
    assert [settings.sparsity_at(step / 15, 1, 3) for step in range(5)] == [0, 0, 0, 0.8, 0.8]
    settings.validate_layers(1)
    with pytest.raises(ValueError, match="has 3 blocks"):
        Settings(dense_layers=[-4]).validate_layers(3)


@pytest.mark.parametrize(
    "changes",
    [
        {"scale": 0.1},
        {"mask": KEYS[:1]},
        {"mask": KEYS[:, None, None]},
        {"mask": KEYS[:, None, None].expand(BATCH, HEADS, TOKENS, TOKENS)},
        {"k": torch.randn(BATCH, TOKENS, 2, 8), "v": torch.randn(BATCH, TOKENS, 2, 8)},
        {"k": torch.randn(BATCH, 4096, HEADS, 8), "v": torch.randn(BATCH, 4096, HEADS, 8)},
    ],
)
def test_a_call_that_is_taken_gives_what_sdpa_gives(changes):
    each = call(**changes)
    assert obstacle(each, TOKENS) is None
    torch.testing.assert_close(attend(each, Settings(), Tally(), 0.0), sdpa(each))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mask": KEYS[:, None, None].float()}, "a float mask"),
        ({"mask": torch.ones(TOKENS, TOKENS, dtype=torch.bool)}, "a mask for each query or head"),
        ({"mask": KEYS[:, None, :, None]}, "a mask for each query or head"),
        ({"mask": KEYS.repeat(2, 1)[:, None]}, "a mask for each query or head"),
        ({"dropout": 0.1}, "dropout"),
        ({"is_causal": True}, "a causal mask"),
        ({"v": call().v.requires_grad_()}, "gradients"),
        ({"v": call().v.double()}, "q, k and v differ in dtype"),
        ({"v": call().v[..., :4]}, "q, k and v differ in batch, heads or head size"),
        ({"q": call().q[:, :, :3]}, "q, k and v differ in batch, heads or head size"),
        ({"k": call().k[:, :77], "v": call().v[:, :77]}, "cross-attention"),
        (dict.fromkeys("qkv", call().q[:, :63]), "fewer tokens than min_tokens"),
        (dict.fromkeys("qkv", call().q.to("meta")), "no route takes torch.float32 on meta"),
    ],
)
def test_a_call_that_is_left_has_its_reason(changes, reason):
    assert obstacle(call(**changes), 64) == reason


@pytest.mark.parametrize(
    ("dtype", "dim", "is_taken"),
    [(torch.bfloat16, 128, True), (torch.float16, 72, True), (torch.float32, 64, False), (torch.bfloat16, 256, False)],
)
def test_a_gpu_gives_tileway_only_what_a_fast_route_takes(dtype, dim, is_taken):
    with FakeTensorMode():
        x = torch.empty(1, 8, 1, dim, dtype=dtype, device="cuda")
        reason = obstacle(Call(x, x, x), 0)
    assert reason == (None if is_taken else f"no fast route takes {dtype} with head size {dim}")


def test_the_measured_error_is_close_to_that_of_all_rows():
    each, tally = call(mask=KEYS[:, None, None]), Tally()
    for _ in range(2):
        out = attend(each, Settings(measure=True), tally, 0.7, suffix=20)
    assert torch.equal(out, tileway.attention(*each[:3], key_mask=KEYS, sparsity=0.7, suffix=20))
    exact, row = sdpa(each), tally.row("layer")
    heads = [(out - exact)[:, :, head].norm() / exact[:, :, head].norm() for head in range(HEADS)]
    assert row["error"] == pytest.approx(float((out - exact).norm() / exact.norm()), rel=0.1)
    assert row["worst_head"] == pytest.approx(float(max(heads)), rel=0.1)


def test_a_call_that_is_all_text_has_no_sparsity():
    tally = Tally()
    torch.testing.assert_close(attend(call(), Settings(), tally, 0.7, 150, 150), sdpa(call()))
    assert (tally.taken, tally.sparse) == (1, 0)


def test_only_the_first_run_without_a_call_on_tileway_warns():
    report = Report()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        report.warn_if_unused("node")
        report.tally("a").take(is_sparse=False)
        for _ in range(3):
            report.tally("a").leave("dropout")
            report.warn_if_unused("node")
    assert [str(each.message) for each in said] == [
        "node: no attention call of this run reached tileway. They stayed with the host for: dropout (1)"
    ]
