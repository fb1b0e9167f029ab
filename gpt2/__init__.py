"""GPT-2: multi-head attention, learned positions, LayerNorm and GELU."""

from gpt2.course import generate_text_simple_cached
from gpt2.model import (
    GPT2_124M,
    GPT2_355M,
    GPT2_774M,
    GPT2_1558M,
    GELUFeedForward,
    GPTModel,
    LayerNorm,
    LearnedPositions,
    MultiHeadAttention,
)
from gpt2.pretrained import export, load, load_config
from gpt2.tokenizer import load_tokenizer

PARTS = (LayerNorm, LearnedPositions, GELUFeedForward, MultiHeadAttention)

__all__ = [
    "GPT2_124M", "GPT2_355M", "GPT2_774M", "GPT2_1558M", "PARTS", "GELUFeedForward", "GPTModel", "LayerNorm",
    "LearnedPositions", "MultiHeadAttention", "export", "generate_text_simple_cached", "load", "load_config",
    "load_tokenizer",
]  # fmt: skip
