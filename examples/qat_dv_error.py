"""Prints how far each `dv` mode of `qat_attention` is from the gradient with unrounded weights, by key length."""

import torch

import tileway
from tileway.measure.accuracy import relative_error
from tileway.measure.site import default_device, device_name

QUERIES, DIM = 1024, 128
KEYS = (128, 512, 1024, 2048, 4096, 8192, 16_384, 31_200)
MODES = ("row_max", "normalized")


def row(keys: int, device: torch.device) -> list[str]:
    q, d_out, k, v = (torch.randn(1, n, 1, DIM).to(device, torch.bfloat16) for n in (QUERIES, QUERIES, keys, keys))
    rounded_q, rounded_k = (tileway.nvfp4_fake_quantize(x)[0, :, 0].double() for x in (q, k))
    truth = (rounded_q @ rounded_k.T * DIM**-0.5).softmax(-1).T @ d_out[0, :, 0].double()
    cells = [f"{keys:,}"]
    for mode in MODES:
        (dv,) = torch.autograd.grad(tileway.qat_attention(q, k, v.requires_grad_(), dv=mode), v, d_out)
        cells += [f"{relative_error(dv[0, :, 0], truth):.1%}", f"{(~dv.any(-1)).double().mean():.2%}"]
    return cells


def main() -> None:
    torch.manual_seed(0)
    device = default_device()
    print(f"{QUERIES} queries of head size {DIM}, bf16, on {device_name(device)}\n")
    heading = ["keys", *(f"`{mode}`: {what}" for mode in MODES for what in ("error", "zero rows"))]
    for cells in (heading, ["---:"] * len(heading), *(row(keys, device) for keys in KEYS)):
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
