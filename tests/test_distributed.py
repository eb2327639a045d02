"""`ulysses` on gloo. Four processes start once; the groups of two and three are not the world, nor at its start."""

import math
import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from itertools import accumulate
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import tileway
from tileway.distributed import head_range, ulysses

WORLD = 4
GRID = (5, 3, 5)
TOKENS = math.prod(GRID)
EVEN_ISH = {2: [37, 38], 3: [26, 24, 25], 4: [19, 19, 19, 18]}
RAGGED = {2: [TOKENS, 0], 3: [1, 0, 74], 4: [0, 40, 2, 33]}


def draw(heads, *rest, dtype=torch.float64):
    return torch.randn(2, TOKENS, heads, *rest).to(dtype).requires_grad_(dtype.is_floating_point)


def my_run(group, lengths):
    return slice(*[0, *accumulate(lengths)][dist.get_rank(group) :][:2])


def my_leaves(tensors, run):
    return [x.detach()[:, run].requires_grad_(x.requires_grad) for x in tensors]


def compare(group, lengths, fn, tensors, *, weights=(), tell=True):
    """`fn(heads, *tensors)` shared out, against one process. Gradients of `weights` are summed over the ranks."""
    heads, run = tensors[0].shape[2], my_run(group, lengths)
    mine, shared = my_leaves(tensors, run), partial(fn, head_range(heads, group))
    with patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as collective:
        got = ulysses(shared, *mine, group=group, seq_lens=lengths if tell else None)
        assert collective.call_count == 2
        expected = fn(range(heads), *tensors)
        assert type(got) is type(expected)
        got, expected = (x if isinstance(x, tuple) else (x,) for x in (got, expected))
        torch.testing.assert_close(got, tuple(x[:, run] for x in expected))
        assert all(x.is_contiguous() for x in got)

        upstream = torch.randn_like(expected[0])
        gradients = torch.autograd.grad(got[0], [*(x for x in mine if x.requires_grad), *weights], upstream[:, run])
        assert collective.call_count == 4
    truths = torch.autograd.grad(expected[0], [*(x for x in tensors if x.requires_grad), *weights], upstream)
    count = len(truths) - len(weights)
    torch.testing.assert_close(gradients[:count], tuple(x[:, run] for x in truths[:count]))
    for gradient, truth in zip(gradients[count:], truths[count:], strict=True):
        dist.all_reduce(total := gradient.contiguous(), group=group)
        torch.testing.assert_close(total, truth)


def vsa(group, heads, lengths):
    def fn(_, q, k, v, gate):
        return tileway.vsa(q, k, v, gate=gate, grid=GRID, sparsity=0.5)

    compare(group, lengths, fn, [draw(heads, 16) for _ in range(4)])


def qat_attention(group, heads, lengths):
    def fn(_, q, k, v):
        return tileway.qat_attention(q, k, v, causal=True, return_lse=True)

    compare(group, lengths, fn, [draw(heads, 16) for _ in range(3)], tell=False)


def linear_branch(group, heads, lengths):
    dim, leaf = 16, lambda *shape: torch.rand(shape, dtype=torch.float64, requires_grad=True)
    weights = leaf(2, GRID[0], heads, dim), leaf(dim), leaf(heads * dim, 5, 5), leaf(heads * dim, 5)
    alpha, norm_weight, spatial, temporal = weights

    def fn(mine, q, k, v, gate, beta):
        channels = slice(mine.start * dim, mine.stop * dim)
        return tileway.vdn.linear_branch(
            q,
            k,
            v,
            gate=gate,
            beta=beta.sigmoid(),
            alpha=alpha[:, :, mine.start : mine.stop],
            norm_weight=norm_weight,
            k_conv=(spatial[channels], temporal[channels]),
            grid=GRID,
            chunk=2,
            radius=0,
        )

    compare(group, lengths, fn, [*(draw(heads, dim) for _ in range(4)), draw(heads)], weights=weights)


def mixed_dtypes_and_strides(group, heads, lengths):
    def fn(_, x, flags, y, counts, unused):
        return (x.sum(3) * flags * y + counts).cumsum(1), flags.flip(1), counts.cumsum(1), y.detach()

    tensors = [draw(heads, 6)[..., ::2].detach().requires_grad_(), draw(heads).detach() > 0]
    tensors += [draw(heads, dtype=dtype) for dtype in (torch.bfloat16, torch.int64)]
    compare(group, lengths, fn, [*tensors, draw(heads, dtype=torch.float16).detach()], tell=False)


def a_rank_without_heads_may_skip_the_work(group):
    def fn(mine, x):
        return x.cumsum(1) if mine else torch.empty(x.shape, dtype=x.dtype)

    compare(group, EVEN_ISH[group.size()], fn, [draw(1, 3)])


def only_the_weights_of_fn_require_grad(group):
    """A later layer's weight lets a rank finish a backward pass that has skipped the exchange."""
    x, run = draw(1, 3).detach(), my_run(group, EVEN_ISH[group.size()])
    weight, later = (torch.rand(3, dtype=x.dtype, requires_grad=True) for _ in range(2))

    def fn(y):
        return (y.cumsum(1) * weight, y.flip(1)) if y.numel() else (y, y)

    out, constant = ulysses(fn, x[:, run], group=group)
    (out * later).sum().backward()
    dist.all_reduce(total := torch.zeros_like(weight) if weight.grad is None else weight.grad, group=group)
    torch.testing.assert_close(total, *torch.autograd.grad((fn(x)[0] * later).sum(), weight))
    assert (out.requires_grad, constant.requires_grad) == (True, False)


def no_rank_runs_the_backward_of_a_constant(group):
    (x,) = my_leaves([draw(1, 3)], my_run(group, EVEN_ISH[group.size()]))
    assert not ulysses(torch.neg, x.detach(), group=group).requires_grad
    (ulysses(torch.Tensor.detach, x, group=group) * x).sum().backward()
    assert torch.equal(x.grad, x)


def grouped_heads_that_divide(group):
    def fn(_, q, k):
        return (q * k.repeat_interleave(2, dim=2)).cumsum(1), k.flip(1)

    compare(group, EVEN_ISH[group.size()], fn, [draw(2 * group.size(), 3), draw(group.size(), 3)])


def modes(group):
    x, run = draw(5, 3, dtype=torch.float16), my_run(group, EVEN_ISH[group.size()])
    flip = partial(ulysses, lambda y: y.flip(1), group=group)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert torch.equal(flip(x[:, run]), x.flip(1)[:, run])
    assert not flip(x[:, run].detach()).requires_grad
    (mine,) = my_leaves([x], run)
    checkpoint(lambda y: flip(y).square(), mine, use_reentrant=False).sum().backward()
    assert torch.equal(mine.grad, 2 * mine)


def the_first_ranks_take_the_spare_heads(group):
    starts = {2: [0, 4, 7], 3: [0, 3, 5, 7], 4: [0, 2, 4, 6, 7]}[group.size()]
    assert head_range(7, group) == range(*starts[dist.get_rank(group) :][:2])


def ranks_that_disagree_all_raise(group):
    x, is_odd_one = torch.zeros(1, 2, 4, 3), dist.get_rank(group) == 1
    for other in (x[:, :, :3], x.int(), x.clone().requires_grad_()):
        with pytest.raises(ValueError, match=r"must differ between ranks in their tokens alone"):
            ulysses(torch.neg, other if is_odd_one else x, group=group)
    with pytest.raises(ValueError, match=r"same number of heads, or multiples of the \d ranks, got \[4, 1\]"):
        ulysses(torch.add, x, x[:, :, :1], group=group)
    assert torch.equal(ulysses(torch.exp, x, group=group), x + 1)


def shaped(case, heads, lengths):
    return lambda group: case(group, heads, lengths[group.size()])


CASES = {
    f"{case.__name__}-{name}": shaped(case, heads, lengths)
    for case in (vsa, qat_attention, linear_branch, mixed_dtypes_and_strides)
    for name, heads, lengths in (("uneven", 5, EVEN_ISH), ("empty_runs_and_few_heads", 2, RAGGED))
} | {
    case.__name__: case
    for case in (
        a_rank_without_heads_may_skip_the_work,
        only_the_weights_of_fn_require_grad,
        no_rank_runs_the_backward_of_a_constant,
        grouped_heads_that_divide,
        modes,
        the_first_ranks_take_the_spare_heads,
        ranks_that_disagree_all_raise,
    )
}


def work(rank, folder):
    """Leaves a file for each case that it has passed. A failure ends the process, so that the others do not wait."""
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=WORLD, timeout=timedelta(seconds=120)
    )
    for size in (4, 3, 2):
        group = dist.group.WORLD if size == WORLD else dist.new_group(list(range(WORLD - size, WORLD)))
        if rank < WORLD - size:
            with pytest.raises(ValueError, match="group must include this process"):
                ulysses(torch.neg, torch.zeros(1, 1, 1), group=group)
            continue
        for name, case in CASES.items():
            torch.manual_seed(0)
            case(group)
            (folder / f"{name}-{size}-{rank}").touch()
    assert head_range(WORLD) == range(rank, rank + 1)
    assert ulysses(lambda x: x.flip(1), torch.full((1, 1, 1), rank)).item() == WORLD - 1 - rank
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TILEWAY_")}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "XDG_CONFIG_HOME": str(folder)}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, str(folder)]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(WORLD)]
    try:
        return folder, [each.wait(timeout=300) for each in ranks]
    finally:
        for each in ranks:
            each.kill()


@pytest.mark.slow
def test_two_three_and_four_ranks_agree_with_one_process(outcome):
    folder, statuses = outcome
    runs = [f"{name}-{size}-{rank}" for size in (4, 3, 2) for name in CASES for rank in range(WORLD - size, WORLD)]
    assert [run for run in runs if not (folder / run).exists()] == []
    assert statuses == [0] * WORLD


def test_without_a_process_group_fn_gets_the_tensors_themselves():
    x = draw(3, 2)
    assert tileway.distributed.head_range(3) == range(3)
    assert ulysses(lambda y: y, x) is x
    assert ulysses(lambda y: (y, y), x, seq_lens=[TOKENS])[1] is x


X = torch.zeros(1, 4, 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ulysses(X, X), TypeError, "fn must be callable, got Tensor"),
        (lambda: ulysses(torch.neg), ValueError, "at least one tensor"),
        (lambda: ulysses(torch.add, X, None), TypeError, r"tensors\[1\] must be a tensor, got NoneType"),
        (lambda: ulysses(torch.neg, X.to_sparse()), TypeError, r"tensors\[0\] must be a dense tensor"),
        (lambda: ulysses(torch.neg, X[0, 0]), ValueError, r"tensors\[0\] must be \[batch, seq, heads, ...\], got"),
        (lambda: ulysses(torch.add, X, X[:, :1]), ValueError, r"tensors\[1\] must have the first's 4 tokens"),
        (lambda: ulysses(torch.add, X, X.to("meta")), ValueError, r"be on cpu, got .* on meta"),
        (lambda: ulysses(torch.neg, X, seq_lens=[5]), ValueError, r"seq_lens\[0\] must be this rank's 4 tokens, got 5"),
        (lambda: ulysses(torch.neg, X, seq_lens=[4, 4]), ValueError, "seq_lens must hold 1 integers"),
        (lambda: ulysses(torch.neg, X, seq_lens=4), TypeError, "seq_lens must be a tuple or list"),
        (lambda: ulysses(torch.neg, X, group=[0]), TypeError, "group must be a ProcessGroup or None, got list"),
        (lambda: ulysses(lambda x: None, X), TypeError, "each result of fn must be a tensor, got NoneType"),
        (lambda: ulysses(lambda x: x.transpose(1, 2), X), ValueError, r"fn must be \[batch, 4, 2, ...\] on cpu"),
        (lambda: head_range(-1), ValueError, "heads must be at least 0"),
        (lambda: head_range(2.0), TypeError, "heads must be an integer"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


if __name__ == "__main__":
    work(int(sys.argv[2]), Path(sys.argv[1]))
