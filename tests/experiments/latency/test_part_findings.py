"""The findings on single parts and on tokenizers follow their data."""

import pytest

from experiments.evaluate import figures as text
from experiments.latency import part_figures as parts
from experiments.numerics.figures import norm_error
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.tokens.figures import sentence_tokens, token_counts
from tests.experiments.drawing import put, said


def test_each_swap_is_told_with_its_verdict(reference):
    put(reference["latency"], "study == 'swaps'", "seconds", 1)
    put(reference["latency"], "study == 'swaps' and variant == 'RMSNorm'", "seconds", 0.5)
    found = said(parts.swaps, reference["latency"])
    assert found["swaps.faster"] == [{"part": "RMSNorm", "change": 0.5}] and "swaps.slower" not in found
    assert found["swaps.alike"] == [{"parts": "RoPE, SwiGLU, GQA and QKNorm"}]


def test_a_kernel_that_both_wins_and_loses_is_not_called_faster(reference):
    put(reference["latency"], "study == 'kernels'", "seconds", 1)
    put(reference["latency"], "variant == 'RMSNorm' and model == 'compiled norm'", "seconds", 0.5)
    put(reference["latency"], """variant == 'RMSNorm' and model == "torch's norm" """, "seconds", 2)
    found = said(parts.kernels, reference["latency"])
    norm, _ = found["kernels.finding"]
    assert (norm["low"], norm["high"]) == (0.5, 2)
    assert found["kernels.depends"] == [{"part": "RMSNorm"}] and found["kernels.alike"] == [{"part": "SwiGLU"}]


def test_each_way_to_share_a_head_is_told_with_its_memory(reference):
    for variant, nbytes in {"repeat_interleave": 4096, "expand + reshape": 2048, "grouped": 1024}.items():
        put(reference["latency"], f"study == 'sharing' and variant == '{variant}'", "extra_bytes", nbytes)
        put(reference["latency"], f"study == 'sharing' and variant == '{variant}'", "seconds", nbytes)
    expected = {"copied": "4 KiB", "reshaped": "2 KiB", "grouped": "1 KiB", "share": 0.25}
    assert said(parts.sharing, reference["latency"])["sharing.finding"] == [expected]


def test_a_norm_breaks_only_in_the_dtype_whose_error_is_large(reference):
    put(reference["numerics"], "study == 'norm_error'", "value", 0.001)
    put(reference["numerics"], "study == 'norm_error' and variant == 'bfloat16'", "value", 1)
    found = said(norm_error, reference["numerics"])
    assert [found[key][0]["dtype"] for key in ("norm_error.breaks", "norm_error.survives")] == ["bfloat16", "float16"]


def test_fewer_bits_are_told_by_the_best_speed_and_the_worst_loss(reference):
    result = reference["evaluate"]
    result.rows[["perplexity", "decode_ms"]] = 100.0
    put(result, "variant == 'int8_kv'", "decode_ms", 25)
    put(result, "variant == 'int4_weights' and model == model.min()", "perplexity", 150)
    found = said(text.lossy, result)
    assert (found["lossy.finding"][0]["variant"], found["lossy.finding"][0]["times"]) == ("int8 KV", "4")
    costs = {bits: found[f"lossy.{bits}"][0]["change"] for bits in ("int8", "int4", "Q4_0")}
    assert costs == {"int8": 0, "int4": 50, "Q4_0": 0}


def test_the_text_is_named_that_is_predicted_best_or_cut_most_differently(reference):
    put(reference["evaluate"], "data == 'xiyouji-zh.txt'", "bits_per_byte", 0.01)
    assert said(text.tokenizers, reference["evaluate"])["tokenizers.finding"][0]["data"] == "xiyouji-zh.txt"
    rows = reference["tokens"].rows
    for data in rows["data"].unique():
        rows["tokens_per_character"] = 1.0 + ((rows["data"] == data) & (rows["model"] == rows["model"][0]))
        assert said(token_counts, reference["tokens"])["token_counts.finding"][0]["data"] == data


def test_fewer_kv_heads_that_gain_nothing_get_no_credit(reference):
    put(reference["latency"], "study == 'kv_heads'", "seconds", 1)
    assert "kv_heads.no_gain" in said(parts.kv_heads, reference["latency"])


@pytest.mark.parametrize(
    ("copied_seconds", "key", "times"),
    [
        ([0.5, 1.0, 2.0], "kv_heads.copy_unclear", "1.00"),
        ([0.4, 0.5, 0.6], "kv_heads.copy_alike", "2.00"),
        ([1.0, 1.0, 1.0], "kv_heads.copy_loses", "1.00"),
    ],
)
def test_copied_heads_are_called_faster_only_if_their_interval_excludes_1(reference, copied_seconds, key, times):
    rows = reference["latency"].rows
    rows.loc[rows["study"] == "kv_heads", "seconds"] = 1.0
    fewest = rows.query("study == 'kv_heads' and kv_heads == 1")
    for index, row in fewest.iterrows():
        rows.loc[index, "seconds"] = copied_seconds[int(row["repeat"]) % 3] if row["variant"] == "copied" else 0.5
    assert said(parts.kv_heads, reference["latency"])[key][0]["times"].startswith(times)


def test_part_of_a_character_is_shown_as_its_bytes(reference):
    result = reference["tokens"]
    model = result.rows["model"][0]
    result.tables["sentence"] = result.tables["sentence"][:3].assign(
        model=model, hex=["e4 bd a0", "e5 a5", "bd"]
    )  # 你, then 好 in two
    with gallery.styled():
        drawing = sentence_tokens.draw(result, Plotter("en", [model]))
    assert [label.get_text() for label in drawing.figure.axes[0].texts[1:]] == ["你", "E5 A5", "BD"]
    assert said(sentence_tokens, result)["sentence_tokens.count"] == [{"model": "gpt2", "tokens": 3, "broken": 2}]


@pytest.mark.parametrize(("seconds", "expected"), [(1.2, None), (3, [{"times": "3"}])])
def test_the_cost_of_the_copy_itself_is_told_when_it_is_large(reference, seconds, expected):
    put(reference["latency"], "study == 'kv_heads'", "seconds", 1)
    put(reference["latency"], "study == 'kv_heads' and variant == 'copied'", "seconds", seconds)
    assert said(parts.kv_heads, reference["latency"]).get("kv_heads.copy_costs") == expected
