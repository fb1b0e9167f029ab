"""The kernels, called with the structs and arguments of the first release."""

import ctypes

import pytest
import torch
from torch import nn

from common.fast import native
from tests.support import GPT2, QWEN3, assert_close, perturbed_model, random_ids

pytestmark = pytest.mark.usefixtures("compiler")


def matrix(linear):
    return native.Matrix(linear.weight.data_ptr(), None, native.address(linear.bias), *linear.weight.shape, 0)


def norm(module):
    return native.Norm(*map(native.address, module.parameters()))


def layer(block):
    att = block.att
    ffn = [matrix(linear) for linear in block.ff.children()]
    if len(ffn) == 2:
        ffn.insert(0, native.Matrix())
    norms = map(norm, (block.norm1, block.norm2, att.q_norm, att.k_norm))
    return native.Layer(*norms, *map(matrix, (att.W_query, att.W_key, att.W_value, att.out_proj)), *ffn)


@torch.no_grad()
def test_a_product_and_a_norm():
    x = torch.randn(3, 20)
    linear = nn.Linear(20, 20)
    layer_norm = nn.LayerNorm(20, eps=0.5)
    out = torch.empty_like(x)
    native.library().linear(matrix(linear), x.data_ptr(), out.data_ptr(), 3, 2)
    assert_close(out, linear(x))
    native.library().normalise_rows(norm(layer_norm), x.data_ptr(), out.data_ptr(), 3, 20, 0.5, 0, 2)
    assert_close(out, layer_norm(x))


@torch.no_grad()
@pytest.mark.parametrize("cfg", [GPT2, QWEN3], ids=["gpt2", "qwen3"])
def test_a_decode_step(cfg):
    model = perturbed_model(cfg)
    ids = random_ids(2, 6)
    cache = model.new_cache(8)
    model(ids[:, :5], cache=cache)
    pos = torch.full((2, 1), 5)
    x = model.pos_emb.embed(model.tok_emb(ids[:, 5:]), pos)
    turns = [angle.contiguous() for angle in model.pos_emb.cos_sin(pos)] if cfg is QWEN3 else [None, None]
    logits = torch.empty(2, 1, cfg.vocab_size)
    layers = (native.Layer * cfg.n_layers)(*map(layer, model.trf_blocks))
    whole = native.Model(
        layers, len(layers), cfg.head_dim, cfg.norm_eps, norm(model.final_norm), matrix(model.out_head)
    )
    addresses = (ctypes.c_void_p * (2 * cfg.n_layers))(*map(native.address, cache.tensors()))
    step = native.Step(*map(native.address, (x, logits, *turns, None)), addresses, 2, 5, 8, 4 * cfg.head_dim, 0)
    native.library().decode(whole, step, 2)
    assert_close(logits, model(ids)[:, 5:])
