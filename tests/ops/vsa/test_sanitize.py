"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support import int8
from support.routes import IS_HOPPER, on, only
from support.sanitizer import judged_on_cpu
from support.tensors import LAYOUTS, assert_same, coins, indices
from support.vsa import attention, layer, mean, rows_holding, topk
from tileway.ops import plans
from tileway.ops.block_sparse.portable import schedule as portable_schedule
from tileway.ops.block_sparse.sm90 import schedule

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route")]

HALF = torch.float16
CALLS = {
    "whole_tiles": lambda: layer((4, 8, 12), batch=1, dim=128, topk=3),
    "ragged": lambda: layer((5, 7, 9), prefix=(70, 3), topk=5),
    "ragged_fp16_128": lambda: layer((5, 7, 9), batch=1, dtype=HALF, dim=128, prefix=17, gate=0.5),
    "no_gate_fp16": lambda: layer((1, 9, 13), batch=1, dtype=HALF, gate=0),
    "dense": lambda: layer((5, 7, 9), batch=1, heads=1, sparsity=0, scale=-0.1),
    "volume_128": lambda: layer((5, 9, 11), batch=1, heads=1, tile=(2, 8, 8), prefix=130),
    "volume_256": lambda: layer((5, 9, 11), batch=1, heads=1, dim=128, tile=(4, 8, 8)),
    "many_tiles": lambda: layer((1, 2, 280), batch=1, heads=1, prefix=3, topk=40),
    "given_mask": lambda: layer((5, 7, 9), batch=1, mask=rows_holding([1, 7, 0, 12] * 3, 12)),
    "cropped": lambda: layer(prefix=5).mapped(LAYOUTS["cropped"]),
    "heads_first": lambda: layer(dim=128).mapped(LAYOUTS["heads_first"]),
    "blocks": lambda: attention(rows_holding([1, 7, 0, 9], 9), batch=1, dim=128),
    "blocks_with_sizes": lambda: attention(coins(2, 1, 3, 5), sizes=[64, 0, 1, 63, 17]),
    "two_windows": lambda: attention(rows_holding([9, 40], 3400), sizes=[64, 20] * 1700, batch=1, heads=1),
    "blocks_of_256": lambda: attention(sizes=[256, 65, 0], block=256, batch=1, heads=1, dtype=HALF, dim=128),
    "long_row": lambda: attention(rows_holding([260, 3], 260), sizes=[64] * 259 + [20], batch=1, heads=1),
    "long_column": lambda: attention(rows_holding([260, 3], 260).mT, batch=1, heads=1),
}
IN_INT8 = [
    *("ragged", "ragged_fp16_128", "dense", "volume_128", "volume_256", "given_mask", "cropped"),
    *("blocks", "blocks_with_sizes", "blocks_of_256", "two_windows", "long_row"),
]
MEANS = {
    "mean": lambda: mean([64, 0, 1, 63], dim=128),
    "mean_of_odd_blocks": lambda: mean(block=100, dtype=HALF, dim=264),
}


@only("cubin")
@pytest.mark.parametrize(
    "name", [*CALLS, *(pytest.param(name, marks=pytest.mark.operation("block_mean")) for name in MEANS)]
)
def test_forward_and_backward(name):
    judged_on_cpu((CALLS | MEANS)[name]()).assert_accurate()


@only("cubin")
@pytest.mark.parametrize("name", IN_INT8)
def test_the_forward_in_int8(name):
    int8.assert_within(judged_on_cpu(int8.quantized(CALLS[name]())))


@pytest.mark.parametrize("route", [on("cubin_portable" if IS_HOPPER else "cubin")], indirect=True)
@pytest.mark.parametrize("name", ["whole_tiles", "ragged_fp16_128", "heads_first", "blocks", "blocks_of_256"])
def test_the_forward_of_chips_with_little_shared_memory(name, monkeypatch):
    monkeypatch.setattr(portable_schedule, "SMALL_CHIPS", {torch.cuda.get_device_capability()})
    test_forward_and_backward(name)
    test_the_forward_in_int8(name)


@pytest.mark.skipif(not IS_HOPPER, reason="only Hopper's kernels have scratch memory to take turns in")
@pytest.mark.parametrize("route", [on("cubin")], indirect=True)
@pytest.mark.parametrize("share", [1e-9, 1e-3], ids=["a_pair_each", "uneven"])
@pytest.mark.parametrize("name", ["ragged", "volume_256", "blocks_with_sizes"])
def test_launches_that_take_turns_give_the_bits_of_one(name, share, monkeypatch):
    sample = CALLS[name]()
    whole = sample.results()
    monkeypatch.setattr(schedule, "SELECTED_BYTES", 0)
    monkeypatch.setattr(schedule, "SELECTED_SHARE", share)
    plans.forget()
    assert_same(sample.results(), whole)


@only("cubin")
@pytest.mark.operation("topk_mask")
@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(37, torch.bfloat16), (700, torch.float32), (1440, HALF), (9001, torch.float32), (40_001, HALF)],
    ids=str,
)
def test_topk(columns, dtype):
    sample = topk(columns, columns // 3, batch=1, dtype=dtype)
    assert_same(sample().cpu(), sample.plain(sample.inputs["scores"].cpu(), columns // 3))


@only("cubin")
def test_sizes_out_of_range_touch_no_foreign_memory():
    sizes = indices([-(2**31), 65, 2**31 - 1])
    sample = attention(rows_holding([3, 1], 3)).given(kv_sizes=sizes)
    assert sample.results()["out"].isnan().all()
    assert sample(precision="int8")[0].isnan().all()
    assert mean().given(sizes=sizes).results()["out"].isnan().all()
