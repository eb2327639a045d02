"""A small model learns the same way on every route."""

import pytest
import torch
from torch import nn

import tileway
from support.routes import DEVICE
from support.tensors import noise
from tileway.measure.families.vsa import oracle

GRID, PREFIX, TOPK, WIDTH = (3, 6, 7), 5, 2, 32
TILES = oracle.tile_of_token(GRID, prefix=PREFIX)


def ours(q, k, v, gate):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return tileway.vsa(q, k, v, gate=gate, grid=GRID, prefix=PREFIX, topk=TOPK).float()


def in_plain_fp32(q, k, v, gate):
    q_mean, k_mean = (oracle.tile_means(x, TILES.to(DEVICE)).transpose(1, 2)[:, :, 1:] for x in (q, k))
    mask = nn.functional.pad(oracle.topk_mask(q_mean @ k_mean.mT, TOPK), (1, 0, 1, 0), value=True)
    return oracle.vsa(q, k, v, gate=gate, grid=GRID, prefix=PREFIX, mask=mask)


def losses(attend):
    """The model must recover each tile's signal from its noisy tokens, and has no way around its attention."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(WIDTH, 4 * 2 * 64), nn.Linear(2 * 64, WIDTH)]).to(DEVICE)
    with torch.no_grad():  # keys start as the queries, so a tile takes itself and a flipped near-tie weighs little
        model[0].weight[128:256] = model[0].weight[:128]
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.5), []
    signal = noise(2, 5, WIDTH, dtype=torch.float32)[:, TILES]
    for _ in range(50):
        projected = model[0](signal + noise(*signal.shape, dtype=torch.float32))
        out = attend(*projected.unflatten(-1, (4, 2, 64)).unbind(2))
        loss = nn.functional.mse_loss(model[1](out.flatten(2)), signal)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
def test_fifty_steps_follow_the_loss_curve_of_plain_pytorch():
    curve, expected = losses(ours), losses(in_plain_fp32)
    assert curve[-5:].mean() < curve[0] / 3
    # Over seven seeds, flipped near-ties moved the curve by up to 1.5%. Dropping dq or dk moves it by 3.8%.
    torch.testing.assert_close(curve, expected, rtol=0.02, atol=0)
