"""Generates a video with diffusers from a Wan text-to-video checkpoint that was trained for VSA.

    python examples/wan_vsa.py CHECKPOINT "A raccoon in a field of sunflowers" --output raccoon.mp4

It needs diffusers, transformers, accelerate and ftfy, and for an .mp4 imageio and imageio-ffmpeg. It has been run on a
tiny random pipeline only, never on a trained checkpoint: see docs/diffusers.md.
"""

import argparse
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_gif, export_to_video
from huggingface_hub import snapshot_download

from tileway.integrations.diffusers import enable_vsa


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Generate a video from a Wan checkpoint that was trained for VSA.")
    parser.add_argument("checkpoint", help="a pipeline's folder, or its name on the Hugging Face Hub")
    parser.add_argument("prompt")
    parser.add_argument("--output", default="video.mp4", help="an .mp4 or a .gif")
    parser.add_argument("--sparsity", type=float, default=0.8, help="the one that the checkpoint was trained at")
    parser.add_argument("--size", type=int, nargs=3, default=(81, 480, 832), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--guidance", type=float, default=5.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    folder = Path(args.checkpoint if Path(args.checkpoint).is_dir() else snapshot_download(args.checkpoint))
    vae = AutoencoderKLWan.from_pretrained(folder / "vae", torch_dtype=torch.float32)
    pipe = WanPipeline.from_pretrained(folder, vae=vae, torch_dtype=torch.bfloat16)
    for name in ("transformer", "transformer_2"):  # Wan 2.2's larger models have two.
        if (transformer := getattr(pipe, name)) is not None:
            enable_vsa(transformer, sparsity=args.sparsity, gates=folder / name)
    if torch.cuda.is_available():
        pipe.enable_model_cpu_offload()

    frames, height, width = args.size
    video = pipe(
        args.prompt,
        num_frames=frames,
        height=height,
        width=width,
        num_inference_steps=args.steps,
        guidance_scale=args.guidance,
        generator=torch.Generator().manual_seed(args.seed),
        output_type="pil",
    ).frames[0]
    export = export_to_gif if args.output.endswith(".gif") else export_to_video
    print("wrote", export(video, args.output, fps=16))


if __name__ == "__main__":
    main()
