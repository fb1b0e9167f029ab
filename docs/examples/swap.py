"""Give GPT-2 two of Qwen3's parts, and see what becomes of its cache."""

from dataclasses import replace

import common
import gpt2
import qwen3

for cfg in (gpt2.GPT2_124M, replace(gpt2.GPT2_124M, position=qwen3.RoPE, attention=qwen3.GroupedQueryAttention)):
    model, cache = common.Decoder(cfg).eval(), common.KVCache(cfg.n_layers)  # random weights
    common.generate(model, [[464, 3290]], max_new_tokens=9, cache=cache)
    print(f"{cfg.attention.__name__}: {cache.nbytes:,} bytes for {cache.length} tokens")
