"""`bench --inputs`: reads a user's q, k and v, and measures what sparsity and 8 bits cost and save on them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from tileway.measure.accuracy import relative_error
from tileway.measure.cases import Benchmark, InputsError, Mode, Sweep, Workload
from tileway.measure.dense import dense_attention
from tileway.measure.families.attention import oracle, sparse
from tileway.measure.families.attention.peers import sol_attn_peers

SPARSITIES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)
JUDGED_PAIRS = 2**26  # A head with more pairs of queries and keys is judged on a sample of its queries.
CHUNK_PAIRS = 2**23  # The oracle holds several float64 matrices of this size.
DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float64: "fp64"}
EXPECTED = (
    "Expected a safetensors or torch.save file with tensors named q, k and v, each [batch, tokens, heads, dim], "
    "or with one tensor [3, batch, tokens, heads, dim]"
)


def sweep(path: Path, device: torch.device) -> Sweep:
    """Both precisions at each sparsity. The file is validated here, and read again by the process that measures."""
    inputs = read(path)
    q, k = inputs["q"], inputs["k"]
    shape = f"{path.name} {DTYPES[_dtype_on(device, inputs)]} {'x'.join(map(str, q.shape))}"
    points = {}
    for x in SPARSITIES:
        rivals = [dense_attention(device)]
        if x and device.type == "cuda":
            rivals += sol_attn_peers(x, q.shape[3], is_self_attention=q.shape == k.shape)
        points[x] = Benchmark(shape, f"sparsity {x:g}", partial(_workload, path, x), rivals, (Mode.FORWARD, Mode.INT8))
    return Sweep("sparsity", points)


def read(path: Path) -> dict[str, Tensor]:
    """The file's q, k and v on the CPU. Raises `InputsError` with what is wrong and what was expected."""
    try:
        inputs = _named(_load(path))
        _validate(inputs)
    except InputsError as error:
        raise InputsError(f"{path} {error}. {EXPECTED}") from error
    return inputs


def _load(path: Path) -> object:
    """The first bytes tell the format, so the file's name does not matter."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise InputsError(f"cannot be read ({error.strerror})") from error
    if start[8:] == b"{":  # A safetensors file begins with the length of its JSON header.
        return _load_safetensors(path)
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about pickles that torch did not write.
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # Arbitrary bytes can fail the unpickler in any way.
        if start.startswith((b"PK", b"\x80")):
            raise InputsError("is cut short, or holds something other than torch tensors") from error
        raise InputsError("is neither a safetensors file nor a torch file") from error


def _load_safetensors(path: Path) -> object:
    try:
        from safetensors import SafetensorError
        from safetensors.torch import load_file
    except ImportError as error:
        raise InputsError("needs a package to be read: pip install safetensors") from error
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputsError(f"is not a whole safetensors file ({error})") from error


def _named(content: object) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        named = {str(name).lower(): value for name, value in content.items()}
        if named.keys() >= set("qkv"):
            content = [named[name] for name in "qkv"]
        elif len(named) == 1 and getattr(only := next(iter(named.values())), "ndim", 0) == 5:
            content = only
        else:
            names = [*map(str, content)]
            raise InputsError(f"has the names {names[:6]}{' and more' if names[6:] else ''}")
    if isinstance(content, Tensor):
        if content.ndim != 5 or len(content) != 3:
            raise InputsError(f"holds one tensor of shape {list(content.shape)}")
    elif not (isinstance(content, list | tuple) and len(content) == 3):
        raise InputsError(f"holds a value of type {type(content).__name__}")
    return dict(zip("qkv", content, strict=True))


def _validate(inputs: Mapping[str, object]) -> None:
    q, k, v = (_validated_tensor(name, inputs[name]) for name in "qkv")
    shapes = f"has q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
    if q.shape[2] > q.shape[1]:
        raise InputsError(
            f"{shapes}, with more heads than tokens. If that is SDPA's [batch, heads, tokens, dim], "
            "save x.transpose(1, 2) of each"
        )
    if k.shape != v.shape or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or q.shape[2] % k.shape[2]:
        raise InputsError(f"{shapes}, but k and v need one shape, with q's batch and dim and a divisor of its heads")


def _validated_tensor(name: str, x: object) -> Tensor:
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_meta or x.is_nested:
        raise InputsError(f"has a {name} that is not an ordinary tensor")
    if x.ndim != 4 or not x.numel():
        raise InputsError(f"has a {name} of shape {list(x.shape)}")
    if x.dtype not in DTYPES:
        raise InputsError(f"has a {name} of dtype {x.dtype}, which is none of {', '.join(DTYPES.values())}")
    if not x.isfinite().all():
        raise InputsError(f"has a NaN or an infinity in {name}")
    return x


def _dtype_on(device: torch.device, inputs: Mapping[str, Tensor]) -> torch.dtype:
    """The fast routes take one 16-bit dtype, so on a GPU any other capture is rounded to bf16."""
    dtypes = {x.dtype for x in inputs.values()}
    if dtypes in ({torch.bfloat16}, {torch.float16}):
        return dtypes.pop()
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def _workload(path: Path, sparsity: float, device: torch.device) -> Workload:
    inputs, head_errors = _on_device(path, device)
    # No bound fails a row: a large error on a user's inputs is what they came to learn.
    return sparse.workload(inputs, sparsity, math.inf, head_errors)


@lru_cache(maxsize=1)  # Every sparsity has the same inputs and the same truth.
def _on_device(path: Path, device: torch.device) -> tuple[dict[str, Tensor], Callable[[Tensor], list[float]]]:
    captured = read(path)
    dtype = _dtype_on(device, captured)
    inputs = {name: x.detach().to(device, dtype).contiguous() for name, x in captured.items()}
    return inputs, against_exact(**inputs)


def against_exact(q: Tensor, k: Tensor, v: Tensor) -> Callable[[Tensor], list[float]]:
    """A function that gives an output's relative L2 error in each sample and head, against float64."""
    (batch, queries, heads, _), (keys, kv_heads) = q.shape, k.shape[1:3]
    rows = sparse.sample(queries, max(JUDGED_PAIRS // keys, sparse.SAMPLED_ROWS), q.device)
    truths = {}
    for b, h in product(range(batch), range(heads)):
        k_head, v_head = (x[b, None, :, h // (heads // kv_heads), None].double() for x in (k, v))
        chunks = torch.split(q[b, rows, h][None, :, None].double(), max(CHUNK_PAIRS // keys, 1), dim=1)
        truths[b, h] = torch.cat([oracle.attention(chunk, k_head, v_head)[0, :, 0] for chunk in chunks])
    return lambda out: [relative_error(out[b, rows, h], truth) for (b, h), truth in truths.items()]
