"""Finds the files that hold a model's gates: in a folder, in the Hub's cache or on the Hub.

diffusers records the folder or name that a model came from, but not the subfolder, variant or revision. Where these
leave a choice, the model's own weights tell which checkpoint it was.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileway.integrations.diffusers.host import COMPONENTS
from tileway.integrations.gate_files import GATE_KEY, has_gates, read_gates

_STEM = "diffusion_pytorch_model"
_UNSHARDED = re.compile(rf"{_STEM}(\.[^.]+)?(?<!-of-\d{{5}})\.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.gguf)(?<!\.json)")
# Small tensors that differ between two checkpoints, and that quantisation and a fused LoRA leave alone.
_PROBE = re.compile(r"blocks\.\d+\.attn1\.(norm_q\.weight|to_v\.bias)|patch_embedding\.(weight|bias)")


class Checkpoint(NamedTuple):
    """One model's weights, in one variant."""

    path: Path  # what to pass as `gates` to get just this one
    places: Mapping[str, Path] | None  # each tensor's shard, if there is an index
    files: Sequence[Path]  # otherwise

    def files_with(self, keys: re.Pattern[str]) -> Sequence[Path]:
        if self.places is None:
            return self.files
        return sorted({file for key, file in self.places.items() if keys.search(key)})

    @property
    def gate_files(self) -> Sequence[Path]:
        return self.files_with(GATE_KEY)

    @property
    def config(self) -> dict[str, Any]:
        return _config(self.path.parent)


def loaded_from(model: Any) -> Checkpoint:
    """The checkpoint that diffusers loaded the model from. Nothing is downloaded."""
    origin = str(model.config.get("_name_or_path") or "")
    if not origin:
        raise FileNotFoundError(
            "the model does not record where it was loaded from, as it does after from_pretrained: "
            "pass its file or folder as gates"
        )
    roots = [Path(origin)] if Path(origin).is_dir() else _snapshots(origin)
    configs = [file for root in roots for depth in range(4) for file in root.glob("*/" * depth + "config.json")]
    folders = [file.parent for file in configs if "WanTransformer" in str(_config(file.parent).get("_class_name"))]
    found = [each for folder in sorted(folders) for each in _variants(folder)]
    if not found:
        raise FileNotFoundError(
            f"the model was loaded from {origin}, but no folder or entry of the Hub's cache of that name has its "
            "safetensors files: pass its file or folder as gates"
        )
    return _the_models(found, model)


def named(source: str | os.PathLike[str], model: nn.Module, component: str | None, *, is_alone: bool) -> Checkpoint:
    """The checkpoint at a path or a Hub name, for a model that is this `component` of a pipeline, or of none."""
    path = Path(source).expanduser()
    names = COMPONENTS if component is None else (component,)
    subfolders = [*([""] if is_alone else []), *names]
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.exists():
        cached = [each for root in _snapshots(source) for each in _in_first(root, subfolders)]
        if _matching(cached, model):
            return _the_models(cached, model)
        path = _download(source, subfolders)
    if not path.exists():
        raise FileNotFoundError(f"gates: {path} does not exist. Pass a file, a folder or a name on the Hub")
    if path.is_file():
        found = [_indexed(path) if path.suffix == ".json" else Checkpoint(path, None, [path])] if is_alone else []
    else:
        found = _in_first(path, subfolders)
    if not found and not is_alone:
        raise ValueError(
            f"gates: {path} has no folder {component}/ with .safetensors files, and the pipeline's two transformers "
            "have gates of their own: pass the pipeline's folder, or call enable_vsa on each transformer"
        )
    if not found:
        raise FileNotFoundError(f"gates: {path} has no .safetensors file, and no folder {names[0]}/ with one")
    return found[0] if len(found) == 1 else _the_models(found, model)


def _config(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / "config.json").read_text(encoding="utf-8")))
    return {}


def _indexed(index: Path) -> Checkpoint:
    try:
        places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
        return Checkpoint(index, {key: index.parent / file for key, file in places.items()}, ())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"gates: {index} is not JSON with a weight_map ({error})") from error


def _variants(folder: Path) -> list[Checkpoint]:
    """What from_pretrained can load from the folder. Like it, this prefers a variant's index to its single file."""
    indices = sorted(folder.glob("*.safetensors*.index*.json"))
    replaced = {re.sub(r"\.(safetensors|index|json)", "", index.name) for index in indices}
    files = [x for x in sorted(folder.glob("*.safetensors")) if _UNSHARDED.fullmatch(x.name) and x.stem not in replaced]
    return [*map(_indexed, indices), *(Checkpoint(file, None, [file]) for file in files)]


def _in_folder(folder: Path) -> list[Checkpoint]:
    """Without an index, files of other names count too: shards, an adapter, or gates that were saved apart."""
    variants = _variants(folder)
    others = [file for file in sorted(folder.glob("*.safetensors")) if not _UNSHARDED.fullmatch(file.name)]
    if any(each.places is not None for each in variants) or not others:
        return variants
    return [each._replace(files=[*each.files, *others]) for each in variants or [Checkpoint(others[0], None, ())]]


def _in_first(root: Path, subfolders: Sequence[str]) -> list[Checkpoint]:
    """The checkpoints of a pipeline's components, or else those of the folder itself, which is the subfolder ""."""
    inside = [each for name in subfolders if name for each in _in_folder(root / name)]
    if "" not in subfolders:
        return inside
    own = _in_folder(root)
    return own if not inside or any(has_gates(each.gate_files) for each in own) else inside


def _snapshots(name: str) -> list[Path]:
    from huggingface_hub import constants

    return sorted(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))


def _download(name: str, subfolders: Iterable[str]) -> Path:
    """The default variant of a repository's transformers, and none of its other components."""
    from huggingface_hub import snapshot_download

    files = "config.json", f"{_STEM}.safetensors", f"{_STEM}.safetensors.index.json", f"{_STEM}-*-of-?????.safetensors"
    patterns = [Path(folder, file).as_posix() for folder in subfolders for file in files]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"gates: {name} is no local path, and the Hub did not give it ({error})") from error


def _the_models(found: Sequence[Checkpoint], model: nn.Module) -> Checkpoint:
    matching = _matching(found, model)
    if matching and all(_have_same_gates(matching[0], other) for other in matching[1:]):
        return matching[0]
    problem = "several of these checkpoints, whose gates differ" if matching else "none of these checkpoints"
    listing = "".join(f"\n  {each.path}" for each in matching or found)
    raise ValueError(
        f"the model's weights are those of {problem}. Pass the file of the variant that you want as gates:{listing}"
    )


def _matching(found: Sequence[Checkpoint], model: nn.Module) -> list[Checkpoint]:
    """Those with the model's values: exactly, or failing that after a cast to 16 bits on the way."""
    parameters = {_unwrapped(name): x for name, x in model.named_parameters()}
    probes = {
        name: x.detach().cpu()
        for name, x in parameters.items()
        if _PROBE.fullmatch(name) and type(x) is nn.Parameter and x.is_floating_point() and not x.is_meta
    }
    if not probes:  # The weights are offloaded or sharded, so any of them may be the one.
        return list(found)
    stored = [_probes_of(each) for each in found]
    for way in (torch.float64, torch.bfloat16, torch.float16):
        matching = [
            each
            for each, values in zip(found, stored, strict=True)
            if all(name in values and _equals(values[name].to(way), x) for name, x in probes.items())
        ]
        if matching:
            return matching
    return []


def _unwrapped(name: str) -> str:
    """A parameter's name without what LoRA, compiling and checkpointing put into it."""
    return re.sub(r"\.(base_layer|_orig_mod|_checkpoint_wrapped_module)\b", "", name)


def _equals(stored: Tensor, parameter: Tensor) -> bool:
    return torch.equal(stored.to(parameter.dtype).double(), parameter.double())


def _probes_of(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """A file that is missing or broken gives nothing: the cache may hold only a part of another variant."""
    from safetensors import SafetensorError, safe_open

    values: dict[str, Tensor] = {}
    for file in checkpoint.files_with(_PROBE):
        with suppress(OSError, SafetensorError), safe_open(file, framework="pt") as shard:
            values |= {key: shard.get_tensor(key) for key in filter(_PROBE.fullmatch, shard.keys())}
    return values


def _have_same_gates(first: Checkpoint, second: Checkpoint) -> bool:
    """A copy in 16 bits has the same gates as its original."""
    if [file.resolve() for file in first.gate_files] == [file.resolve() for file in second.gate_files]:
        return True  # The cache links two revisions to the same files.
    ones, others = (
        {(layer, part): x for layer, parts in read_gates(each.gate_files).items() for part, x in parts.items()}
        for each in (first, second)
    )
    return ones.keys() == others.keys() and all(
        isinstance(x, Tensor) and isinstance(y := others[key], Tensor) and (_equals(x, y) or _equals(y, x))
        for key, x in ones.items()
    )
