"""The course's claims, each judged under its own conditions. A verdict follows from the data, by its function's rule.

Training here is tiny, so it can support a claim at that scale ("condition") and can never make one "wrong".
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from experiments.ablation import replication, wording
from experiments.ablation import summary as ablation_summary
from experiments.analysis import statistics
from experiments.catalog import changes
from experiments.harness.results import Result
from experiments.latency import part_figures as parts
from experiments.latency import summary as latency_summary
from experiments.lesson import lookup, origins, swaps
from experiments.lesson.saved import NotRun, SavedResults
from experiments.render.words import Words, number, size

Ruling = tuple[str, str]  # the verdict, and its evidence
HOLDS, CONDITION, WRONG, OPEN, NOT_RUN = "holds", "condition", "wrong", "not shown", "not run"
NEGLIGIBLE_LOSS = 0.01  # "almost no quality": under this share of the loss
COMPARABLE_SIZE = 0.25  # "comparable": within this share of the parameters
CLAIMED_DEPTH = 64  # layers, in the claim about QKNorm
EXACT = 1e-4  # the largest error of a conversion, as a share of the largest logit
MOVED = 1e-3  # a score's drift: float32's rounding stays far below this


def _near(value: float, claimed: float) -> bool:
    return math.isclose(value, claimed, rel_tol=0.02)


def _rows(results: SavedResults, study: str, *variants: str) -> pd.DataFrame:
    """Of one numerical experiment. A result from an earlier release may lack the study, or one of its variants."""
    rows = results.need("numerics", study).rows
    rows = rows[(rows["study"] == study) & rows["value"].notna()]
    if not set(variants) <= set(rows["variant"]):
        raise NotRun("numerics")
    return rows


def _values(results: SavedResults, study: str, *variants: str) -> list[float]:
    values = _rows(results, study, *variants).set_index("variant")["value"]
    return [float(values[variant]) for variant in variants]


def _layers(result: Result) -> int:
    return max(config["n_layers"] for config in result.settings["variants"].values())


def _tiny(result: Result, say: Words) -> str:
    return say("claim.tiny", parameters=int(result.rows["non_embedding"].max()))


def _harms(results: SavedResults, change: changes.Change) -> list[Any]:
    """The clear rises in loss that the ladder or its replication found."""
    ablation = results.find("ablation")
    found = replication.findings(ablation, results.replication_of(ablation)).get(change.name) if ablation else None
    return [effect for effect in found.counted if effect.verdict == "worse"] if found else []


def _objections(harms: list[Any], say: Words) -> list[str]:
    return [say("replication.harm", effect=wording.effect_text(effect, say)) for effect in harms]


def gqa_halves(results: SavedResults, say: Words) -> Ruling:
    own, twin, gpt2 = _values(results, "kv_bytes", "qwen3-0.6b", "qwen3-0.6b as MHA", "gpt2")
    evidence = say("claim.gqa_halves_evidence", own=size(own), twin=size(twin), times=own / gpt2)
    return HOLDS if _near(own / twin, 0.5) else WRONG, evidence


def gqa_quality(results: SavedResults, say: Words) -> Ruling:
    result = results.need("study_kv_heads")
    effect = next(ablation_summary.effects(result).itertuples())  # the mildest sharing, like Qwen3-0.6B's
    margin = NEGLIGIBLE_LOSS * result.rows["val_loss"].mean()
    negligible = effect.verdict not in ("too small", "diverged", "learned nothing") and effect.high < margin
    evidence = say("claim.gqa_quality_evidence", effect=wording.effect_text(effect, say), margin=margin)
    harms = [harm for harm in _harms(results, changes.GQA) if harm.high >= margin]
    evidence = say.sentences(evidence, *_objections(harms, say), _tiny(result, say))
    return CONDITION if negligible and not harms else OPEN, evidence


def gqa_saves(results: SavedResults, say: Words) -> Ruling:
    own, twin = _values(results, "kv_bytes", "qwen3-32b", "qwen3-32b as MHA")
    kept = own / twin
    return HOLDS if _near(1 - kept, 0.125) else WRONG, say("claim.gqa_saves_evidence", kept=kept, saved=1 - kept)


def _copies(extra_bytes: float, of_a_copy: float) -> bool:
    return extra_bytes > 0.1 * of_a_copy  # a kernel's own buffers are far smaller


def expand_avoids_copy(results: SavedResults, say: Words) -> Ruling:
    """The course says that it can, so one way of writing it is enough."""
    repeated, view, reshaped = _values(
        results, "sharing_bytes", "repeat_interleave", "expand alone", "expand + reshape"
    )
    context = int(_rows(results, "sharing_bytes")["x"].max())
    sizes = {"repeated": size(repeated), "percent": math.floor(100 * view / repeated) + 1}
    sentences = [say("claim.expand_avoids_copy_evidence", context=context, **sizes)]
    if _copies(reshaped, repeated):
        sentences.append(say("claim.reshape_copies"))
    return WRONG if _copies(view, repeated) else HOLDS, say.sentences(*sentences)


def cache_is_linear(results: SavedResults, say: Words) -> Ruling:
    """By FLOPs and not by time, in which the weights and the overhead hide the attention."""
    flops = _rows(results, "attention_flops", "no cache", "cache").pivot_table("value", "x", "variant")
    longer = flops.index[-1] / flops.index[0]
    powers = (flops.iloc[-1] / flops.iloc[0]).map(math.log) / math.log(longer)
    without = powers["no cache"]
    cached = powers["cache"]
    (crossover,) = _values(results, "counts", "attention overtakes weights")
    evidence = say("claim.cache_is_linear_evidence", without=_power_of_n(without), cached=_power_of_n(cached))
    total = say("claim.cache_over_steps", without=_power_of_n(without + 1), cached=_power_of_n(cached + 1))
    weights = say("claim.cache_and_weights", crossover=int(crossover))
    return CONDITION if _near(without, 2) and _near(cached, 1) else WRONG, say.sentences(evidence, total, weights)


def _power_of_n(power: float) -> str:
    return {"1.0": "n", "2.0": "n²", "3.0": "n³"}.get(f"{power:.1f}", f"n^{power:.1f}")


def rmsnorm_needs_float32(results: SavedResults, say: Words) -> Ruling:
    """Judged on the trained RMSNorm model that bfloat16 hurts most. Training is untested, so it is never wrong."""
    models = results.need("probe", "norm_dtype").settings["models"]
    ratios = lookup.probed(results, "norm_dtype", "ratio")
    uses_rmsnorm = ratios["model"].map(lambda name: models[name]["config"]["norm"] == "rmsnorm")
    coarse = ratios[uses_rmsnorm & (ratios["variant"] == "bfloat16")]
    if coarse.empty:
        raise NotRun("probe")
    worst = coarse.loc[coarse["value"].idxmax()]
    scores = lookup.probed(results, "norm_dtype", "perplexity")
    perplexity = scores[scores["model"] == worst["model"]].set_index("variant")["value"]
    shown = {
        dtype: number(perplexity[dtype]) if dtype in perplexity else say("losses.not_finite")
        for dtype in ("float32", "bfloat16", "float16")
    }
    evidence = say("claim.rmsnorm_needs_float32_evidence", model=worst["model"].split("/")[-1], **shown)
    if worst["low"] > lookup.CLEAR_DAMAGE:
        return HOLDS, evidence
    half_fails = perplexity.get("float16", math.inf) > lookup.CLEAR_DAMAGE * perplexity[["float32", "bfloat16"]].max()
    lesson = say("claim.float16_fails") if half_fails else ""
    return OPEN, say.sentences(evidence, lesson, say("claim.training_untested"))


def rmsnorm_is_faster(results: SavedResults, say: Words) -> Ruling:
    """It always does less arithmetic, so a slow kernel leaves the claim open and doesn't make it wrong."""
    times = latency_summary.kernel_ratios(results.need("latency", "kernels")).query("part == 'RMSNorm'")
    if times.empty:
        raise NotRun("latency")
    converted = results.need("surgery", "norm").rows.query("method == 'rmsnorm' and status == 'ok'")
    if converted.empty:
        raise NotRun("surgery")
    errors = converted["logit_error"] / converted["largest_logit"]
    worst = converted.loc[errors.idxmax()]
    exact = errors.max() <= EXACT
    key = "claim.converts_exactly" if exact else "claim.converts_inexactly"
    quality = say(key, model=worst["model"].split("/")[-1], error=worst["logit_error"])
    harms = _harms(results, changes.RMSNORM)
    evidence = say.sentences(parts.kernel_finding(times, say), quality, *_objections(harms, say))
    faster = times["high"] < 1
    if harms or not exact or not faster.any():
        return OPEN, evidence
    return HOLDS if faster.all() else CONDITION, evidence


def triple_width_offsets(results: SavedResults, say: Words) -> Ruling:
    swiglu, gelu = _values(results, "counts", "SwiGLU 3x", "GELU 4x")
    ratio = swiglu / gelu
    evidence = say("claim.triple_width_offsets_evidence", ratio=ratio, parity=3 / ratio)
    if _near(ratio, 1):
        return HOLDS, evidence
    if abs(ratio - 1) < COMPARABLE_SIZE:
        return CONDITION, say.sentences(say("claim.comparable"), evidence)
    return WRONG, evidence


def swiglu_wins(results: SavedResults, say: Words) -> Ruling:
    result = results.need("ablation")
    found = swaps.finding(results, changes.SWIGLU.name)
    effect = found.first
    sizes = ablation_summary.variants(result).set_index("variant")["non_embedding"]
    with_swiglu, without = replication.sides(result, effect)
    more = sizes[with_swiglu] / sizes[without] - 1
    evidence = say("claim.swiglu_wins_evidence", more=more, effect=wording.effect_text(effect, say))
    wins = found.outcome == "better" and more < statistics.SIZE_TOLERANCE
    return CONDITION if wins else OPEN, say.sentences(evidence, swaps.second_opinion(found, say), _tiny(result, say))


def qknorm_prevents_overflow(results: SavedResults, say: Words) -> Ruling:
    """The course says "may", of 64 layers: no run that stays finite can make that wrong."""
    result = results.need("study_qknorm")
    (limit,) = _values(results, "counts", "largest bfloat16")
    largest = result.rows.astype({"max_logit": float}).groupby("variant")["max_logit"].max()
    if not {"no QKNorm", "QKNorm"} <= set(largest.dropna().index):
        raise NotRun("study_qknorm")
    plain = largest["no QKNorm"]
    normed = largest["QKNorm"]
    layers = _layers(result)
    evidence = say(
        "claim.qknorm_prevents_overflow_evidence",
        layers=layers,
        plain=number(plain),
        normed=number(normed),
        limit=limit,
    )
    deep_enough = layers >= CLAIMED_DEPTH
    if plain > limit > normed:
        return HOLDS if deep_enough else CONDITION, evidence
    return OPEN, say.sentences(evidence, "" if deep_enough else say("claim.too_shallow"))


def order_matters(results: SavedResults, say: Words) -> Ruling:
    unit, uneven = _values(results, "norm_order", "after, unit gain", "after, uneven gain")
    evidence = say("claim.order_matters_evidence", unit=unit, uneven=uneven)
    if min(unit, uneven) > MOVED:
        return HOLDS, evidence
    if uneven > MOVED:
        return CONDITION, say.sentences(say("claim.only_uneven"), evidence)
    return WRONG, evidence


def large_base_helps(results: SavedResults, say: Words) -> Ruling:
    """A pair that turns less than once in the context has another angle at every position in it."""
    (context,) = _values(results, "counts", "qwen3 context")
    pairs = _rows(results, "wavelengths", "RoPE 1e4", "RoPE 1e6")
    slow = (pairs["value"] > context).groupby(pairs["variant"]).sum()
    small = int(slow["RoPE 1e4"])
    large = int(slow["RoPE 1e6"])
    evidence = say("claim.large_base_helps_evidence", context=int(context), small=small, large=large)
    return HOLDS if large > small else WRONG, evidence


def config_is_06b(results: SavedResults, say: Words) -> Ruling:
    untied, tied = _values(results, "counts", "course untied", "course tied")
    evidence = say("claim.config_is_06b_evidence", untied=int(untied), tied=int(tied))
    if round(untied / 1e8) == 6:
        return HOLDS, evidence
    return CONDITION if round(tied / 1e8) == 6 else WRONG, evidence


CLAIMS: tuple[Callable[[SavedResults, Words], Ruling], ...] = (  # in the order of the lesson's chapters
    cache_is_linear,
    gqa_halves,
    gqa_quality,
    gqa_saves,
    expand_avoids_copy,
    large_base_helps,
    rmsnorm_is_faster,
    rmsnorm_needs_float32,
    triple_width_offsets,
    swiglu_wins,
    qknorm_prevents_overflow,
    order_matters,
    config_is_06b,
)


class Verdict(NamedTuple):
    name: str
    claim: str
    verdict: str
    evidence: str
    command: str = ""  # of a result that it needs


def rulings(results: SavedResults, say: Words, folder: Path) -> list[Verdict]:
    found = []
    for claim in CLAIMS:
        names = claim.__name__, say(f"claim.{claim.__name__}")
        try:
            found.append(Verdict(*names, *claim(results, say)))
        except NotRun as lacking:
            found.append(Verdict(*names, NOT_RUN, say("claim.to_run"), origins.command_for(lacking.args[0], folder)))
    return found
