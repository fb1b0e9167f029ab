"""torch.compile on the one-token step. One compiled block serves every layer of its kind, span and capacity."""

import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.attention import Kernel, grouped_attention
from common.cache import LayerCache, StaticCache, StaticLayerCache
from common.config import Config
from common.fast import split_keys
from common.fast.model import FastDecoder, RungUnavailable, agree, bucket, unavailable_if_it_fails
from common.fast.modules import one_of_each_kind
from common.step import Position, Step, remembering

SPARE_ENTRIES = 16_384  # how many a part must be seen to ignore


def _block(
    block: nn.Module, x: Tensor, pos: Tensor, slots: Tensor, mask: Tensor, pad: Tensor, position: Position,
    kernel: Kernel, cache: LayerCache,
) -> Tensor:  # fmt: skip
    # The span comes from a shape, which stays symbolic; as a number it would be compiled in.
    return block(x, Step(pos, slots, mask.shape[-1], mask, position, kernel, 0.0, pad), cache)


def _head(norm: nn.Module, head: nn.Module, x: Tensor) -> Tensor:
    return head(norm(x))


def compile_apart(function: Callable[..., Tensor], **settings: Any) -> Callable[..., Tensor]:
    """Dynamo allows 8 versions per code object, so each model gets its own copy and a sweep never runs out.

    With fullgraph, what can't be compiled is an error, never a silent eager run.
    """
    own = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(own, fullgraph=True, **settings)


class PlainStep:
    """The decode step over a bucketed span, so that its shapes repeat."""

    def __init__(self, model: FastDecoder) -> None:
        self.model = weakref.proxy(model)  # the model holds this step; a cycle would keep its weights alive
        self.blocks: list[Callable[..., Tensor]] = [_block] * len(model.trf_blocks)
        self.head: Callable[..., Tensor] = _head
        self.splits_keys = False
        if model.device.type == "cuda":
            self.splits_keys = split_keys.passes_trial(model.device, model.dtype)
            if not self.splits_keys:
                warnings.warn("Attention over split keys failed its trial, so decode uses plain SDPA.", stacklevel=2)

    def __call__(self, ids: Tensor, slots: Tensor, span: int, pad: Tensor | None, cache: StaticCache) -> Tensor:
        model = self.model
        step = model.make_step(len(ids), slots, bucket(span, cache.capacity), pad, always_mask=True)
        # Copies have the same memory layout with and without padding, so nothing is compiled twice.
        pos = remembering(step.pos.clone())
        mask = step.mask.expand(len(ids), -1, -1, -1).clone()
        pad = ids.new_zeros(len(ids)) if pad is None else pad.expand(len(ids)).clone()
        self.mark_varying(mask, cache)
        kernel = model.kernel
        if self.splits_keys and kernel is grouped_attention:
            kernel = split_keys.split_attention
        x = model.pos_emb.embed(model.tok_emb(ids), pos)
        for run, block, layer in zip(self.blocks, model.trf_blocks, cache.layers, strict=True):
            x = run(block, x, pos, slots, mask, pad, model.pos_emb, kernel, layer)
        return self.head(model.final_norm, model.out_head, x)

    def mark_varying(self, mask: Tensor, cache: StaticCache) -> None:
        pass


class CompiledStep(PlainStep):
    def __init__(self, model: FastDecoder, backend: Any = "inductor") -> None:
        super().__init__(model)
        kinds = one_of_each_kind(model.trf_blocks)
        compiled = {kind: compile_apart(_block, backend=backend) for kind in set(kinds)}
        self.blocks = [compiled[kind] for kind in kinds]
        self.head = compile_apart(_head, backend=backend)

    def mark_varying(self, mask: Tensor, cache: StaticCache) -> None:
        torch._dynamo.maybe_mark_dynamic(mask, 3)
        for layer in cache.layers:
            for tensor in layer.pair or ():  # a state keeps its shape
                torch._dynamo.maybe_mark_dynamic(tensor, 2)


def require_spare_entries_ignored(model: FastDecoder) -> None:
    """A bucketed span ends in empty entries. A part that takes "the last n keys" would get those."""
    widest = min(model.cfg.context_length, SPARE_ENTRIES)
    with unavailable_if_it_fails():
        for block in dict.fromkeys(one_of_each_kind(model.trf_blocks)):
            if not agree(
                _third_token(model, block, widest), _third_token(model, block, 3), model.dtype != torch.float32
            ):
                raise RungUnavailable("a part reads spare cache entries, which only step.mask hides")


def _third_token(model: FastDecoder, block: nn.Module, span: int) -> Tensor:
    slots = torch.arange(3, device=model.device)
    x = model.tok_emb(slots[None] % model.cfg.vocab_size)
    cache = StaticLayerCache(span)
    block(x[:, :2], model.make_step(1, slots[:2], 2, None), cache)
    return block(x[:, 2:], model.make_step(1, slots[2:], span, None, always_mask=True), cache) - x[:, 2:]


def require_compilable(cfg: Config, device: torch.device) -> None:
    if device.type == "mps":
        raise RungUnavailable("it is not tried on Apple's GPU")
    if cfg.n_experts:
        raise RungUnavailable("routing to experts reads tensors on the host")


def compile_decode(model: FastDecoder) -> None:
    require_compilable(model.cfg, model.device)
    require_spare_entries_ignored(model)
    model.decode = CompiledStep(model)
