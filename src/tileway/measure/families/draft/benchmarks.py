"""The benchmarks of drafting, their peers, and the targets on an H100."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload, bar_and_goal, nbytes
from tileway.measure.families.draft import oracle, shapes
from tileway.measure.peers import compiled
from tileway.measure.site import has_targets

TOKENS, HEADS, VOCABULARY = 5, 32, 129_280
SAMPLED = 2  # requests
WRONG = 2e-2  # The bf16 chains err by up to 6e-3.


def _gathered(q: Tensor, ring: Tensor, slots: Tensor, block: Tensor, sinks: Tensor, **_: Tensor) -> dict[str, Tensor]:
    """The benchmarks' rings are full and wholly visible, so the chain needs no mask."""
    sinks = sinks.to(q.dtype).repeat(*q.shape[:2])[..., None]
    return {"q": q, "keys": torch.cat([ring[slots], block], 1), "sinks": sinks}


def _attention_chain(q: Tensor, keys: Tensor, sinks: Tensor) -> Tensor:
    scores = q.flatten(1, 2) @ keys.mT * q.shape[3] ** -0.5
    weights = torch.cat([scores, sinks], 2).softmax(2)[..., :-1]
    out: Tensor = (weights @ keys).view(q.shape)
    return out


def _markov_fp32(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    return base + embed[prev].float() @ weight.float().T


def _markov_bf16(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    return base + embed[prev] @ weight.T


ATTENTION_CHAIN = Peer("PyTorch bf16 chain", _attention_chain, arrange=_gathered, caveat="is handed its keys gathered")
MARKOV_FP32 = Peer("PyTorch fp32 chain", _markov_fp32)
MARKOV_BF16 = Peer("PyTorch bf16 chain", _markov_bf16, caveat="rounds to bf16, which changes the accepted tokens")


ATTENTION_TARGETS = bar_and_goal("cubin", Mode.GRAPH, 3.5, 6.0, (ATTENTION_CHAIN.name,))
MARKOV_TARGETS = bar_and_goal("cubin", Mode.GRAPH, 1.2, 1.5, (MARKOV_BF16.name,))


def draft_attention(device: torch.device) -> list[Benchmark]:
    """Full rings."""
    peers = [ATTENTION_CHAIN]
    if device.type != "cuda":
        return [Benchmark("small", "independent", partial(_attention, 1), peers)]
    peers.append(compiled(ATTENTION_CHAIN))
    targets = ATTENTION_TARGETS if has_targets(device) else ()
    return [
        Benchmark(f"draft batch {batch}", "independent", partial(_attention, batch), peers, modes, targets)
        for batch, modes in ((2, (Mode.GRAPH, Mode.HOST)), (64, (Mode.GRAPH,)))
    ]


def markov_logits(device: torch.device) -> list[Benchmark]:
    """A batch of 8, where reading the weights is nearly all of the work."""
    peers = [MARKOV_FP32, MARKOV_BF16]
    if device.type != "cuda":
        return [Benchmark("small", "independent", partial(_markov, 1000), peers)]
    peers.append(compiled(MARKOV_BF16))
    name, targets = f"batch 8 {VOCABULARY} words", MARKOV_TARGETS if has_targets(device) else ()
    return [Benchmark(name, "independent", partial(_markov, VOCABULARY), peers, (Mode.GRAPH, Mode.HOST), targets)]


def _attention(batch: int, device: torch.device) -> Workload:
    tensors = shapes.attention(range(1000, 1000 + batch), TOKENS, HEADS, device)
    sampled = {name: tensors[name][-SAMPLED:] for name in ("q", "slots", "lo", "last", "block")}
    truth = oracle.draft_attention(**(tensors | sampled))

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[-SAMPLED:], truth, WRONG)

    return Workload(tensors, tileway.draft_attention, check, moved_bytes=nbytes(*tensors.values(), tensors["q"]))


def _markov(vocabulary: int, device: torch.device) -> Workload:
    tensors = shapes.markov(8, vocabulary, device)
    check = partial(against_truth, "out", truth=oracle.markov_logits(**tensors), limit=WRONG)
    moved = nbytes(tensors["weight"], tensors["embed"][tensors["prev"]]) + 2 * tensors["base"].nbytes
    return Workload(tensors, tileway.markov_logits, check, moved_bytes=moved)
