"""The `cubin` route's host code, on a fake driver: which kernels a call launches, how, and at what cost in Python."""

import ctypes
import functools
import gc
import re
import sys
import weakref

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu, fields_of
from support.memory import peak_bytes
from support.operations import WITH_PRECISION, in_every_form_of_cubins
from support.routes import HAS_GPU
from tileway.ops import plans, validate
from tileway.routing import devices, operations
from tileway.runtime import manifest, torch_compat

FORWARD = ["tile_mean", "tile_scores", "topk_bits", "sparse_forward", "sparse_select", "sparse_forward"]
BACKWARD = [
    "gate_backward",
    "sparse_dq",
    "sparse_dkdv",
    "sparse_select",
    "sparse_dq",
    "mask_transpose",
    "group_order",
    "sparse_select",
    "sparse_dkdv",
]
PACK = "portable/block_sparse/int8_pack"  # Hopper's has the same parameters.

on_both_kinds_of_chip = pytest.mark.parametrize("capability", [(9, 0), (8, 0)], ids=["hopper", "portable"])


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def small_vsa(x):
    return tileway.vsa(x, x, x, grid=(8, 8, 8), sparsity=0.5, gate=x)


def forward_cubin(capability, precision):
    folder = "sm90" if capability == (9, 0) else "portable"
    return f"{folder}/block_sparse/{'int8_forward' if precision == 'int8' else 'forward'}"


def kernels_of(launches):
    return [re.sub(r"_(bf16|fp32).*", "", launch.kernel) for launch in launches]


def assert_holds(fields, prefix="", /, **expected):
    assert {name: fields[prefix + name] for name in expected} == expected


def python_calls(call):
    """The files of tileway's functions that `call()` enters, one for each entry."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [file for file in entered if file.startswith(tileway.__path__[0])]


def assert_a_warm_call_only_launches(call, capability=(9, 0)):
    with fake_gpu(capability) as driver, tileway.use_route("cubin"):
        call()
        cold = [launch[:-1] for launch in driver.launches]
        entered = python_calls(call)
    assert cold
    assert [launch[:-1] for launch in driver.launches] == 2 * cold
    assert entered.count(validate.__file__) <= 1  # That one looks for autocast.
    assert not [file for file in entered if file.endswith(("arguments.py", "routes.py", "resolver.py"))]


@in_every_form_of_cubins
@on_both_kinds_of_chip
def test_a_warm_call_repeats_its_launches_and_checks_nothing(sample, capability):
    is_on_hopper_alone = sample.function is tileway.qat_attention
    assert_a_warm_call_only_launches(sample.moved("cpu").results, (9, 0) if is_on_hopper_alone else capability)


@in_every_form_of_cubins
@pytest.mark.parametrize("forced", ["cubin", "cubin_portable"])
def test_a_call_launches_only_cubins_that_its_route_has_verified(sample, forced):
    """Otherwise a damaged one would be an error in the middle of a call, and no reason to take the next route."""
    sample, cubins = sample.moved("cpu"), set()
    with fake_gpu() as driver, tileway.use_route(forced):
        sample.results()
        decision = tileway.explain(sample.function, **sample.inputs, **sample.options)
    for each in (decision, *decision.stages):
        cubins.update(operations()[each.op].route(each.route).on(devices.parse_arch("sm90")).cubins)
    assert driver.launches
    assert {each.kernel for each in driver.launches} <= {name for cubin in cubins for name in manifest.kernels(cubin)}


@in_every_form_of_cubins
def test_a_plan_holds_no_tensor_of_a_call(sample):
    with fake_gpu():
        own = sample.given(**{name: x.to("cpu", copy=True) for name, x in sample.tensors.items()})
        own()
        watched = [weakref.ref(x.untyped_storage()) for x in (*own.tensors.values(), *own.results().values())]
        del own
        gc.collect()
        assert not any(each() is not None for each in watched)


def test_the_kernels_of_a_training_step():
    x = empty(1, 512, 2, 128).requires_grad_()
    with fake_gpu() as driver:
        small_vsa(x).backward(x.detach())
    assert ["_".join(launch.kernel.split("_")[:2]) for launch in driver.launches] == FORWARD + BACKWARD
    attention = driver.launches[len(FORWARD) - 1]
    assert attention[:-1] == ("sparse_forward_bf16_128", 8, 384, 227 * 1024, False)
    fields = fields_of(attention, "sm90/block_sparse/forward")
    assert fields["q.data"] == fields["gate.data"] == x.data_ptr()
    assert (fields["q.strides.token"], fields["schedule.groups"], fields["schedule.heads"]) == (256, 8, 2)


def test_a_warm_vsa_makes_few_python_calls(monkeypatch):
    # A new address needs new tensor maps. On a GPU, torch hands out the same memory again, and malloc may not.
    allocator, x = torch_compat.allocator, empty(1, 512, 2, 128)
    monkeypatch.setattr(torch_compat, "allocator", lambda *given: functools.cache(allocator(*given)))
    with fake_gpu():
        small_vsa(x)
        small_vsa(x)
        assert len(python_calls(lambda: small_vsa(x))) <= 50


@on_both_kinds_of_chip
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize(("queries", "keys", "kv_heads"), [(200, 200, 6), (70, 300, 2), (300, 1, 1)])
def test_attention_launches_for_the_heads_of_q_and_reads_those_of_k(capability, precision, queries, keys, kv_heads):
    q, kv = empty(2, 6, queries, 64).transpose(1, 2), empty(2, keys, kv_heads, 64)
    with fake_gpu(capability) as driver:
        out = tileway.attention(q, kv, kv, precision=precision)
    assert len(driver.launches) == (3 if precision == "int8" else 1)
    attend, groups, slots = driver.launches[-1], 2 * -(-queries // 128), keys + -keys % 128
    fields = fields_of(attend, forward_cubin(capability, precision))
    assert attend.blocks == fields["schedule.work_tiles"] == 2 * 6 * groups // (2 if capability == (9, 0) else 1)
    assert_holds(fields, "schedule.", heads=6, sharing_heads=6 // kv_heads, groups=groups, slots=slots, bits=0)
    assert_holds(fields, "q.strides.", batch=6 * queries * 64, token=64, head=queries * 64)
    assert (fields["q.data"], fields["out.data"]) == (q.data_ptr(), out.data_ptr())
    if precision == "int8":
        assert_holds(fields, "streams.packed.", heads=kv_heads, head_groups=slots // 64)
    elif capability == (9, 0):
        assert fields["schedule.streamed"] == 0  # A table would send the kernel down its slower path for key masks.


@on_both_kinds_of_chip
@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("rows", [1, 3])
def test_each_call_hides_the_keys_of_its_own_mask(capability, precision, rows):
    q, kv, seen = empty(3, 70, 4, 64), empty(3, 200, 2, 64), []
    cubin, table, stride = forward_cubin(capability, precision), "schedule.streamed", "schedule.streamed_batch"
    if precision == "int8":
        cubin, table, stride = PACK, "tokens", "tokens_batch"

    class Reader(list):
        """It reads the table of tokens at each launch, since the call frees it afterwards."""

        def append(self, launch):
            if precision == "full" or re.search("_(statistics|pack)_", launch.kernel):
                fields = fields_of(launch, cubin)
                assert fields[stride] == (256 if rows > 1 else 0)
                slots = (ctypes.c_int32 * 256 * rows).from_address(fields[table])
                seen.append([sorted(token for token in row if token != -1) for row in slots])

    with fake_gpu(capability) as driver:
        driver.launches = Reader()
        for period in (3, 5):
            key_mask = (torch.arange(200)[:, None] % period != torch.arange(rows)).T
            tileway.attention(q, kv, kv, key_mask=key_mask, precision=precision)
            visible = [row.nonzero().flatten().tolist() for row in key_mask]
            assert seen == [visible] * (2 if precision == "int8" else 1)
            seen.clear()


def sparse_int8(x, masks=(1, 1), **options):
    mask = torch.ones(*masks, 8, 8, dtype=torch.bool)
    return tileway.block_sparse_attention(x, x, x, mask, precision="int8", **options)


# Each call, and what it launches before the statistics. The coarse branch of `vsa` stays in 16 bits.
INT8_CALLS = {
    "attention": (lambda x: tileway.attention(x, x, x, precision="int8"), []),
    "vsa": (
        lambda x: tileway.vsa(x, x, x, grid=(8, 8, 8), sparsity=0.5, gate=x, precision="int8"),
        ["tile_mean", "tile_scores", "topk_bits", "{forward}", "mask_transpose"],
    ),
    "block_sparse_attention": (sparse_int8, ["mask_bits", "mask_transpose"]),
}


@on_both_kinds_of_chip
@pytest.mark.parametrize("name", WITH_PRECISION)
def test_the_kernels_of_an_8_bit_call(capability, name):
    (call, before), x = INT8_CALLS[name], empty(2, 512, 3, 128)
    with fake_gpu(capability) as driver:
        call(x)
    if capability == (9, 0):
        forward, int8, between = "sparse_forward", "int8_forward", ["sparse_select"] * bool(before)
    else:
        forward, int8, between = "portable_forward", "portable_int8_forward", []
    before = [each.format(forward=forward) for each in before]
    assert kernels_of(driver.launches) == [*before, f"{int8}_statistics", f"{int8}_pack", *between, int8]
    assert_a_warm_call_only_launches(lambda: call(x), capability)


@on_both_kinds_of_chip
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_key_mask_and_grouped_heads_keep_their_plan(capability, precision):
    q, kv, key_mask = empty(2, 70, 4, 64), empty(2, 200, 2, 64), torch.ones(2, 200, dtype=torch.bool)
    assert_a_warm_call_only_launches(
        lambda: tileway.attention(q, kv, kv, key_mask=key_mask, precision=precision), capability
    )


@on_both_kinds_of_chip
@pytest.mark.parametrize(("masks", "strides"), [((1, 1), (0, 0)), ((2, 1), (1, 0)), ((1, 3), (0, 1)), ((2, 3), (3, 1))])
@pytest.mark.parametrize("has_sizes", [False, True])
def test_the_pack_pass_learns_which_keys_no_query_sees(capability, masks, strides, has_sizes):
    sizes = torch.full((8,), 40, dtype=torch.int32) if has_sizes else None
    with fake_gpu(capability) as driver:
        sparse_int8(empty(2, 512, 3, 64), masks, kv_sizes=sizes)
    transpose = fields_of(driver.launches[1], "portable/block_sparse/mask_transpose")
    pack, attend = (
        fields_of(driver.launches[3], PACK),
        fields_of(driver.launches[-1], forward_cubin(capability, "int8")),
    )
    assert_holds(transpose, bits=attend["schedule.bits"], masks=masks[0] * masks[1], rows=8, columns=8)
    assert_holds(pack, choosers=transpose["counts"], tile_count=8)
    shared = {"mask_batch": strides[0], "mask_head": strides[1], "sizes": sizes.data_ptr() if has_sizes else 0}
    assert_holds(pack, volume=64, **shared)
    assert_holds(attend, "schedule.", volume=64, **shared)


@on_both_kinds_of_chip
@pytest.mark.parametrize(("dim", "keys", "parts"), [(64, 200, 1), (128, 2100, 3), (64, 70_000, 64)])
def test_the_pack_pass_has_room_for_its_structs(capability, dim, keys, parts, monkeypatch):
    made = {}

    def allocator(shape, dtype, device):
        def new():
            x = torch.empty(shape, dtype=dtype, device=device)
            return made.setdefault(x.data_ptr(), x)

        return new

    monkeypatch.setattr(torch_compat, "allocator", allocator)
    q, k, v = empty(2, 9, 6, dim), empty(2, keys, 3, dim), empty(2, 3, keys, dim).transpose(1, 2)
    with fake_gpu(capability) as driver:
        tileway.attention(q, k, v, precision="int8")
    statistics, pack, attend = driver.launches
    fields, groups = fields_of(pack, PACK), 2 * -(-keys // 128)
    assert statistics[1:] == pack[1:]
    assert pack.blocks == 2 * 3 * parts
    assert_holds(fields, heads=3, parts=parts, slots=64 * groups, sizes=0, choosers=0)
    for name, x in {"k": k, "v": v}.items():
        assert fields[f"{name}[0].data"] == x.data_ptr()
        assert_holds(fields, f"{name}[0].strides.", batch=x.stride(0), token=x.stride(1), head=x.stride(2))

    # These are the sizes of `Statistics` in int8_pack.cuh, and of `PackedGroup` and `PackedChannels` in int8.cuh.
    core_matrices = 4 * 2 * (dim // 16) + 4 * (dim // 8 + 1)
    of_a_head = {
        "partials": parts * 4 * (2 * dim + 1),
        "groups": groups * core_matrices * 128,
        "channels": 8 * dim + 16,
    }
    assert {name: made[fields[name]].nbytes / (2 * 3) for name in of_a_head} == of_a_head
    attend = fields_of(attend, forward_cubin(capability, "int8"))
    assert_holds(attend, "streams.packed.", groups=fields["groups"], channels=fields["channels"], head_groups=groups)


CACHES = {
    "sliced": lambda n: {"k": empty(1, 4096, 2, 64)[:, :n], "v": empty(1, 4096, 2, 64)[:, :n]},
    "concatenated": lambda n: {name: empty(1, 2, n, 64).transpose(1, 2) for name in "kv"},
    "transposed": lambda n: {"k": empty(1, n, 2, 64), "v": empty(1, 2, 64, 4096).permute(0, 3, 1, 2)[:, :n]},
    "paged": lambda n: {"k": empty(9, 1, 2, 64), "v": empty(9, 1, 2, 64), "page_table": torch.zeros(1, n).int()},
    "concatenated, as pages": lambda n: {
        **{name: empty(2, n, 1, 64).permute(1, 2, 0, 3) for name in "kv"},
        "page_table": torch.zeros(1, n).int(),
    },
}


@pytest.mark.parametrize("cache", CACHES.values(), ids=CACHES)
def test_a_cache_that_grows_keeps_its_plan_and_launches_as_a_new_plan_would(cache):
    q, out, lengths = empty(1, 1, 8, 64), empty(1, 1, 8, 64), range(250, 1100, 7)
    with fake_gpu() as driver:
        tileway.decode_attention(q, **cache(249), out=out)
        for tensors in map(cache, lengths):
            assert validate.__file__ not in python_calls(lambda: tileway.decode_attention(q, **tensors, out=out))[2:]  # noqa: B023
        grown, driver.launches = driver.launches[1:], []
        for tensors in map(cache, lengths):
            plans.forget()
            tileway.decode_attention(q, **tensors, out=out)

    def without_addresses(launch):
        moving = dict.fromkeys(("k", "v", "page_table", "partials"))
        return launch[:-1], fields_of(launch, "portable/decode/attention") | moving

    assert list(map(without_addresses, grown)) == list(map(without_addresses, driver.launches))
    assert [fields_of(launch, "portable/decode/attention")["capacity"] for launch in grown] == list(lengths)


def test_a_warm_call_that_writes_the_cache_is_one_launch_on_the_tensors_in_place():
    (q, k_new, v_new), (k, v) = empty(2, 17, 12, 96).split([8, 2, 2], 2), empty(2, 2, 40, 2, 96)
    named = {"q": q, "k": k, "v": v, "k_new": k_new, "v_new": v_new}
    with fake_gpu() as driver:
        tileway.decode_attention(**named)
        assert validate.__file__ not in python_calls(lambda: tileway.decode_attention(**named))[2:]
    _, warm = (fields_of(launch, "portable/decode/attention") for launch in driver.launches)
    assert {name: warm[name] for name in named} == {name: x.data_ptr() for name, x in named.items()}
    assert warm["k_new_strides.token"] == warm["v_new_strides.token"] == 12 * 96


def test_a_cache_that_changes_its_layout_gets_a_new_plan():
    q, aligned, odd = empty(1, 1, 8, 64), empty(1, 40, 2, 64), empty(1, 40, 2, 65)[..., :64]
    with fake_gpu() as driver:
        for k in (aligned, aligned[:, :30], odd[:, :1, :], odd[:, :30]):
            tileway.decode_attention(q, k, k)
        with pytest.raises(ValueError, match="v must have shape"):
            tileway.decode_attention(q, aligned[:, :30], aligned[:, :31])
    strides = [fields_of(launch, "portable/decode/attention")["k_strides.token"] for launch in driver.launches]
    assert strides == [128] * 4  # The odd ones were copied.


@pytest.mark.parametrize(("capability", "pdl"), [((8, 0), False), ((8, 9), False), ((9, 0), True), ((12, 0), True)])
def test_decode_overlaps_the_kernel_before_it_where_the_chip_can(capability, pdl):
    with fake_gpu(capability) as driver:
        tileway.decode_attention(empty(1, 1, 8, 64), empty(1, 9, 2, 64), empty(1, 9, 2, 64))
    assert [launch.pdl for launch in driver.launches] == [pdl]


def test_a_padded_head_ranks_its_blocks_by_its_real_size():
    q = empty(1, 200, 1, 16)
    with fake_gpu() as driver:
        tileway.attention(q, q, q, scale=-2.0, sparsity=0.5)
    scores = driver.launches[kernels_of(driver.launches).index("tile_scores")]
    assert fields_of(scores, "portable/tiles/scores")["reach"] == 3 * 2 / 16**0.5


@on_both_kinds_of_chip
@pytest.mark.parametrize(("keys", "levels"), [(64, 0), (65, 1), (4096, 6), (4097, 7)])
def test_sparsity_splits_once_for_each_halving_of_the_blocks(capability, keys, levels):
    q, k = empty(2, 9, 6, 64), empty(2, keys, 3, 64)
    with fake_gpu(capability) as driver:
        tileway.attention(q, k, k, sparsity=0.5)
    choice = ["regroup_basis", "regroup_project", *["regroup_split"] * levels, "regroup_summarize"]
    expected = [*choice, "tile_scores", "topk_bits"] if levels else choice[1:]
    forward = ["sparse_select", "sparse_forward"] if capability == (9, 0) else ["portable_forward_summarized"]
    assert kernels_of(driver.launches) == expected + forward
    splits = [launch.blocks for launch in driver.launches if launch.kernel == "regroup_split"]
    assert splits == [2 * (6 + 3) << level for level in range(levels)]
    fields = fields_of(driver.launches[-1], forward_cubin(capability, "full"))
    assert_holds(fields, "schedule.", summary_groups=-(-keys // 4096), tokens_head=128, sharing_heads=2)


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, tests/ops/attention measures the real thing")
@pytest.mark.parametrize(
    ("tokens", "heads", "precision", "most"),
    [(756_000, 1, "full", 3.6), (75_600, 40, "full", 2), (75_600, 40, "int8", 2)],
)
def test_the_memory_of_sparsity(tokens, heads, precision, most):
    """Block scores are freed before the output exists, and many heads run in parts."""
    x = empty(1, tokens, heads, 128)
    with fake_gpu():
        tileway.attention(x, x, x, sparsity=0.9, precision=precision)
        assert peak_bytes(lambda: tileway.attention(x, x, x, sparsity=0.9, precision=precision)) <= most * x.nbytes
