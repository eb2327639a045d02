"""Generates a video with diffusers from a Wan text-to-video checkpoint, whether or not it was trained for VSA.

    python examples/wan_vsa.py FastVideo/FastWan2.1-T2V-1.3B-Diffusers "A raccoon among sunflowers"
    python examples/wan_vsa.py Wan-AI/Wan2.1-T2V-1.3B-Diffusers "A raccoon" --precision int8 --sparsity 0.8 --measure

It needs diffusers, transformers, accelerate and ftfy, and for an .mp4 imageio and imageio-ffmpeg. It has been run on
tiny random pipelines only, never on a trained checkpoint: see docs/diffusers.md.
"""

import argparse

import torch
from diffusers import AutoencoderKLWan, WanPipeline
from diffusers.utils import export_to_gif, export_to_video

from tileway.integrations.diffusers import FastWanScheduler, enable_attention, enable_vsa, trained_for_vsa


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Generate a video from a Wan checkpoint, with tileway's attention.")
    parser.add_argument("checkpoint", help="a pipeline's folder, or its name on the Hugging Face Hub")
    parser.add_argument("prompt")
    parser.add_argument("--output", default="video.mp4", help="an .mp4 or a .gif")
    parser.add_argument("--precision", choices=("full", "int8"), default="full")
    parser.add_argument("--sparsity", type=float, help="by default the saved one or 0.8 for a VSA checkpoint, else 0")
    parser.add_argument("--size", type=int, nargs=3, default=(81, 480, 832), metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument(
        "--fastwan",
        action=argparse.BooleanOptionalAction,
        help="sample with FastWan's steps; the default if the checkpoint names FastVideo's pipeline for them, "
        "unless --steps asks for another number",
    )
    parser.add_argument("--steps", type=int, help="by default 3 with FastWan's steps, else 50")
    parser.add_argument("--guidance", type=float, help="by default 1, which is none, with FastWan's steps, else 5")
    parser.add_argument("--seed", type=int, default=0)
    ordinary = parser.add_argument_group("for a checkpoint that was not trained for VSA")
    ordinary.add_argument("--measure", action="store_true", help="report each layer's error against exact attention")
    ordinary.add_argument("--min-tokens", type=int, default=4096, help="shorter calls stay with diffusers")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    vae = AutoencoderKLWan.from_pretrained(args.checkpoint, subfolder="vae", torch_dtype=torch.float32)
    pipe = WanPipeline.from_pretrained(args.checkpoint, vae=vae, torch_dtype=torch.bfloat16)

    options = {"precision": args.precision} | ({} if args.sparsity is None else {"sparsity": args.sparsity})
    if trained_for_vsa(pipe):
        handle = enable_vsa(pipe, gates="auto", **options)
    else:
        handle = enable_attention(pipe, measure=args.measure, min_tokens=args.min_tokens, **options)
    if torch.cuda.is_available():
        pipe.enable_model_cpu_offload()

    if args.fastwan is None:
        is_distilled = WanPipeline.load_config(args.checkpoint)["_class_name"] == "WanDMDPipeline"
        args.fastwan = is_distilled and args.steps in (None, 3)
    if args.fastwan:
        pipe.scheduler = FastWanScheduler()
    steps, guidance = (3, 1.0) if args.fastwan else (50, 5.0)

    frames, height, width = args.size
    video = pipe(
        args.prompt,
        num_frames=frames,
        height=height,
        width=width,
        num_inference_steps=steps if args.steps is None else args.steps,
        guidance_scale=guidance if args.guidance is None else args.guidance,
        generator=torch.Generator().manual_seed(args.seed),
        output_type="pil",
    ).frames[0]
    print(f"{pipe.num_timesteps} steps of {type(pipe.scheduler).__name__} at guidance {pipe.guidance_scale}")
    print(handle)
    export = export_to_gif if args.output.endswith(".gif") else export_to_video
    print("wrote", export(video, args.output, fps=16))


if __name__ == "__main__":
    main()
