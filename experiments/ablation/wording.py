"""An ablation in words: its scale and its limits, an effect, and how two ablations differ."""

import math
from typing import Any

import pandas as pd

from experiments.ablation import summary
from experiments.analysis import statistics
from experiments.catalog.declaration import CONTROL
from experiments.harness.results import Result
from experiments.render.words import Words

COMPARED_SETTINGS = ("profile", "passes", "search_seeds", "seeds")  # a result that doesn't record one of them had 1


def scale_of(result: Result, say: Words) -> str:
    settings = result.meta["settings"]
    depths = sorted({config["n_layers"] for config in settings["variants"].values()})
    scale = say(
        "training.scale",
        parameters=int(result.rows["non_embedding"].max()),
        tokens=settings["tokens"],
        seeds=result.rows["seed"].nunique(),
        layers="/".join(map(str, depths)),
        data=say.term(settings["data"]),
        context=settings["shape"]["context_length"],
    )
    sentences = [scale]
    if settings["profile"] == "quick":
        sentences.append(say("training.quick"))
    sentences += why_no_verdict(result, say)
    if at_edge := result.meta.get("rate_at_edge"):
        sentences.append(say("training.edge", variants=say.listing(map(say.term, at_edge))))
    return say.sentences(*sentences, *_caveats(result, say))


def why_no_verdict(result: Result, say: Words) -> list[str]:
    """Too little text, and runs that learned nothing."""
    settings = result.settings
    found = []
    if "wanted_tokens" in settings and summary.is_too_small(settings):
        needed = settings["wanted_tokens"] // 2
        found.append(say("training.little_text", tokens=needed, times=math.ceil(10 * needed / settings["tokens"]) / 10))
    if names := summary.learned_nothing(result.rows):
        unigram = result.rows["unigram_loss"].astype(float).mean()
        found.append(say("training.learned_nothing", variants=say.listing(map(say.term, names)), unigram=unigram))
    return found


def _caveats(result: Result, say: Words) -> list[str]:
    """The ways in which a variant differs from the baseline, besides the part that it names."""
    runs = result.rows[result.roles != CONTROL]
    sizes = runs.groupby("variant", sort=False).first()
    baseline = next(iter(result.settings["variants"]))
    failed = result.meta.get("failed", {})
    found = [say("training_note.failed", variant=say.term(name), cause=cause) for name, cause in failed.items()]
    for name, own in sizes.iterrows():
        variant = say.term(str(name))
        if baseline in sizes.index:
            target = sizes["non_embedding"][baseline]
            if not statistics.same_size(own["non_embedding"], target):
                found.append(say("training_note.unmatched", variant=variant, times=own["non_embedding"] / target))
        if pd.notna(own.get("active_parameters")) and own["active_parameters"] < own["parameters"]:
            idle = own["parameters"] - own["active_parameters"]
            found.append(say("training_note.active", variant=variant, share=1 - idle / own["non_embedding"]))
        if window := result.meta.get("shrunken_windows", {}).get(name):
            found.append(say("training_note.shrunken_window", variant=variant, window=window))
        if name in result.meta.get("window_hides_nothing", ()):
            found.append(say("training_note.window", variant=variant))
        learned = runs[(runs["variant"] == name) & (runs["status"] == "ok")]
        if len(learned) and pd.isna(own.get("max_logit")):
            found.append(say("training_note.no_logit", variant=variant))
    return found


def effect_text(effect: Any, say: Words) -> str:
    """`effect` is a row of summary.effects."""
    spread = "" if math.isnan(effect.low) else f" [{effect.low:+.3f}, {effect.high:+.3f}]"
    change = "" if math.isnan(effect.difference) else f"{effect.difference:+.3f}{spread}"
    return say("training.effect", change=change, verdict=say.term(effect.verdict)).strip()


def caption_of_both(ladder: Result, other: Result, say: Words) -> str:
    """For the figure that shows two ablations."""
    sentences = [say("replication.caption_ladder"), say(f"replication.caption_{other.settings['plan']}")]
    if ladder.settings.get("data_sha256") != other.settings.get("data_sha256"):
        sentences.append(say("replication.caption_texts"))
    return say.sentences(*sentences, say("replication.caption"))


def differences(ladder: Result, other: Result, say: Words) -> str:
    """All that differs at once, since any of it may be why two effects do."""
    first = ladder.settings
    second = other.settings
    if first.get("data_sha256") == second.get("data_sha256"):
        found = [say("replication.same_text")]
    else:
        found = [say("replication.text", first=say.term(first["data"]), second=say.term(second["data"]))]
    for name in COMPARED_SETTINGS:
        values = {"first": first.get(name, 1), "second": second.get(name, 1)}
        if values["first"] != values["second"]:
            found.append(say(f"replication.{name}", **values))
    return say.sentences(say("replication.ladder"), say(f"replication.{second['plan']}"), *found)
