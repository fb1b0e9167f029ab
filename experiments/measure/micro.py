"""Timings below the level of a model: the device's ceilings, single parts like for like, and a step's shares."""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import common
import gpt2
import qwen3
from common import fast
from common.fast.linear import NarrowLinear
from common.fast.model import RungUnavailable
from experiments.harness import memory, timing
from experiments.harness.devices import synchronize
from experiments.harness.results import Row

WIDTH = 1024  # Qwen3-0.6B's
PARTS = ("norms", "projections", "positions", "attention", "ffn", "head", "other")


def ceilings(device: torch.device, dtype: torch.dtype, repeats: int, native: bool) -> list[Row]:
    """Reading far more than any cache holds, in several ways, and a large matmul."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.ones(2**16, 2048 if device.type != "cuda" else 8192, device=device)  # 512 MiB, or 2 GiB
    square, vector = torch.randn(size, size, device=device, dtype=dtype), matrix[:1].clone()
    work: dict[str, Callable[[], object]] = {"sum": matrix.sum, "matvec": lambda: F.linear(vector, matrix)}
    if native and device.type == "cpu":
        try:
            fast.native.library()
            linear = NarrowLinear(matrix, None)
            linear.bind()
            work["native matvec"] = partial(linear, vector)
        except RungUnavailable:
            pass  # the ladder reports why
    work["matmul"] = lambda: F.linear(square, square)
    trials = {
        name: partial(timing.timed, call, device, 1 if device.type == "cpu" else 5) for name, call in work.items()
    }
    cost = {name: {"flops": 2 * size**3} if name == "matmul" else {"bytes": matrix.nbytes} for name in work}
    return [
        row
        for name, times in timing.interleave(trials, repeats).items()
        for row in repeats_of(times, variant=name, **cost[name])
    ]


def repeats_of(times: list[float], **columns: Any) -> list[Row]:
    return [{**columns, "repeat": repeat, "seconds": seconds} for repeat, seconds in enumerate(times)]


def like_for_like(device: torch.device, dtype: torch.dtype, repeats: int, compiled: bool) -> list[Row]:
    """Each pair has the same kind of kernel, and the two FFNs have the same parameters."""
    cfg = replace(qwen3.QWEN3_06B, emb_dim=WIDTH)
    norms = {"LayerNorm": gpt2.LayerNorm(WIDTH), "RMSNorm": qwen3.RMSNorm(WIDTH)}
    pairs: dict[str, dict[str, Any]] = {
        "hand-written norm": norms,
        "torch's norm": {"LayerNorm": nn.LayerNorm(WIDTH), "RMSNorm": nn.RMSNorm(WIDTH)},
        "FFN": {
            "GELU": gpt2.GELUFeedForward(replace(cfg, hidden_dim=4608)),
            "SwiGLU": qwen3.SwiGLU(replace(cfg, hidden_dim=3072)),
        },
    }
    for pair in pairs.values():
        for module in pair.values():
            module.to(device, dtype)
    if compiled:
        pairs["compiled norm"] = {
            name: torch.compile(norm, fullgraph=True, dynamic=False) for name, norm in norms.items()
        }
    rows = []
    for tokens in (1, 256):
        x = torch.randn(1, tokens, WIDTH, device=device, dtype=dtype)
        for kind, pair in pairs.items():
            calls = 1 if kind == "FFN" and tokens > 1 else 20
            trials = {name: partial(timing.timed, partial(module, x), device, calls) for name, module in pair.items()}
            for name, times in timing.interleave(trials, repeats).items():
                rows += repeats_of(times, model=kind, variant=name, context=tokens)
    return rows


@torch.no_grad()
def head_sharing(device: torch.device, dtype: torch.dtype, context: int, repeats: int) -> list[Row]:
    """One layer of Qwen3-0.6B's decode attention, with the time and the extra bytes of each way to share a head."""
    q = torch.randn(1, 16, 1, 128, device=device, dtype=dtype)
    k, v = torch.randn(2, 1, 8, context, 128, device=device, dtype=dtype)

    def repeated(kv: Tensor) -> Tensor:
        return kv.repeat_interleave(2, dim=1)

    def expanded(kv: Tensor) -> Tensor:
        return kv[:, :, None].expand(-1, -1, 2, -1, -1).reshape(1, 16, context, 128)

    ways = {
        "repeat_interleave": partial(common.copied_attention, q, k, v, None, 0.0, repeated),
        "expand + reshape": partial(common.copied_attention, q, k, v, None, 0.0, expanded),
        "grouped": partial(common.grouped_attention, q, k, v, None, 0.0, repeated),
    }
    rows = []
    trials = {name: partial(timing.timed, way, device, 5) for name, way in ways.items()}
    for name, times in timing.interleave(trials, repeats).items():
        with memory.meter(device) as usage:
            ways[name]()
        rows += repeats_of(times, variant=name, context=context, extra_bytes=usage.peak)
    return rows


def step_shares(model: common.Decoder, context: int, repeats: int) -> list[Row]:
    """An eager decode step by part. The clock stops around each, so on a GPU this shows the launches too."""
    model = fast.climb(model, ["static_cache", "grouped"])  # a copy to hang the clocks on
    spent: dict[str, float] = defaultdict(float)
    open_parts: list[str] = []

    def clocked(part: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        synchronize(model.device)
        open_parts.append(part)
        start = time.perf_counter()
        out = call(*args, **kwargs)
        synchronize(model.device)
        seconds = time.perf_counter() - start
        spent[open_parts.pop()] += seconds
        if open_parts:  # a part's own time leaves out the parts within it
            spent[open_parts[-1]] -= seconds
        return out

    def clock(part: str, owner: object, method: str = "forward") -> None:
        setattr(owner, method, partial(clocked, part, getattr(owner, method)))

    for name, module in model.named_modules():
        leaf = name.rpartition(".")[2]
        if "norm" in leaf and not isinstance(module, nn.Identity):
            clock("norms", module)
        elif part := {"att": "attention", "ff": "ffn", "out_head": "head"}.get(leaf):
            clock(part, module)
        elif ".att." in name and isinstance(module, nn.Linear):
            clock("projections", module)
    clock("positions", model.pos_emb, "embed")
    clock("positions", model.pos_emb, "rotate")

    trial, rows = timing.decode_trial(model, context, batch=1, steps=1), []
    for repeat in range(-1, repeats):
        spent.clear()
        clocked("other", trial)
        rows += [
            {"variant": p, "context": context, "repeat": repeat, "seconds": spent[p]} for p in PARTS if repeat >= 0
        ]
    return rows
