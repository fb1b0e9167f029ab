"""The course's generation call for GPT-2, over the shared loop."""

import torch
from torch import Tensor

import common


def generate_text_simple_cached(
    model: common.Decoder, idx: Tensor, max_new_tokens: int, use_cache: bool = True
) -> Tensor:
    """Greedy: [batch, n] -> [batch, n + max_new_tokens], the prompt included."""
    model.eval()
    cache = getattr(model, "kv_cache", None) if use_cache else None
    if cache is not None:
        cache.reset()
    new_ids = common.generate(model, idx, max_new_tokens, cache=cache, use_cache=use_cache)
    return torch.cat([idx, idx.new_tensor(new_ids)], dim=1)
