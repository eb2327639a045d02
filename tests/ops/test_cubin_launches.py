"""The `cubin` route's host code, on a fake driver: which kernels a call launches, how, and at what cost in Python."""

import gc
import struct
import sys
import weakref

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu
from support.operations import with_cubins
from tileway.ops import plans, validate
from tileway.runtime import manifest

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


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def small_vsa(x):
    return tileway.vsa(x, x, x, grid=(8, 8, 8), sparsity=0.5, gate=x)


def fields_of(launch, cubin):
    fields = manifest.parameters(cubin).fields
    return {name: struct.unpack_from(code, launch.params, offset)[0] for name, (offset, code) in fields.items()}


def python_calls(call):
    """The files of tileway's functions that `call()` enters, one for each entry."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_filename))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [file for file in entered if file.startswith(tileway.__path__[0])]


@with_cubins
def test_a_warm_call_repeats_its_launches_and_checks_nothing(sample):
    sample = sample.moved("cpu")
    with fake_gpu() as driver, tileway.use_route("cubin"):
        sample.results()
        cold = [launch[:-1] for launch in driver.launches]
        entered = python_calls(sample.results)
    assert cold
    assert [launch[:-1] for launch in driver.launches] == 2 * cold
    assert entered.count(validate.__file__) <= 1  # That one looks for autocast.
    assert not [file for file in entered if file.endswith(("arguments.py", "routes.py", "resolver.py"))]


@with_cubins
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


def test_a_warm_vsa_makes_few_python_calls():
    x = empty(1, 512, 2, 128)
    with fake_gpu():
        small_vsa(x)
        small_vsa(x)
        assert len(python_calls(lambda: small_vsa(x))) <= 50


CACHES = {
    "sliced": lambda n: {"k": empty(1, 4096, 2, 64)[:, :n], "v": empty(1, 4096, 2, 64)[:, :n]},
    "concatenated": lambda n: {name: empty(1, 2, n, 64).transpose(1, 2) for name in "kv"},
    "transposed": lambda n: {"k": empty(1, n, 2, 64), "v": empty(1, 2, 64, 4096).permute(0, 3, 1, 2)[:, :n]},
    "paged": lambda n: {"k": empty(9, 1, 2, 64), "v": empty(9, 1, 2, 64), "page_table": torch.zeros(1, n).int()},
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
        moving = dict.fromkeys(("k", "v", "pages", "partials"))
        return launch[:-1], fields_of(launch, "portable/decode/attention") | moving

    assert list(map(without_addresses, grown)) == list(map(without_addresses, driver.launches))
    assert [fields_of(launch, "portable/decode/attention")["capacity"] for launch in grown] == list(lengths)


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
