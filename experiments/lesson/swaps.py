"""The facts of one change by itself: what it did to the loss, to the size and to the time."""

from functools import partial

from experiments.ablation import replication, wording
from experiments.ablation.replication import Finding
from experiments.catalog.changes import Change
from experiments.latency import drawing
from experiments.latency import summary as latency_summary
from experiments.lesson.facts import Group, Values
from experiments.lesson.saved import NotRun, SavedResults
from experiments.numerics import summary as numerics_summary
from experiments.render.plotter import Plotter
from experiments.render.words import Words


def groups(change: Change) -> dict[str, Group]:
    """Such as gqa_loss, gqa_size and gqa_time."""
    return {f"{change.name.lower()}_{group.__name__}": partial(group, change) for group in (loss, size, time)}


def finding(saved: SavedResults, change: str) -> Finding:
    ablation = saved.need("ablation")
    found = replication.findings(ablation, saved.replication_of(ablation)).get(change)
    if found is None:
        raise NotRun("ablation")
    return found


def second_opinion(found: Finding, say: Words) -> str:
    """The replication's effect, and whether it agrees. Empty without a replication."""
    if found.second is None:
        return ""
    effect = say("replication.effect", effect=wording.effect_text(found.second, say))
    return say.sentences(effect, say(f"agreement.{found.agreement}"))


def loss(change: Change, saved: SavedResults, plotter: Plotter) -> Values:
    say = plotter.say
    found = finding(saved, change.name)
    return {
        "verdict": say(f"replication.{found.outcome}"),
        "effect": wording.effect_text(found.first, say),
        "replication": second_opinion(found, say),
    }


def size(change: Change, saved: SavedResults, plotter: Plotter) -> Values:
    shares = numerics_summary.values(saved.need("numerics", "swap_costs"), "swap_costs")
    return {
        "parameters": f"{shares[f'{change.name} parameters']:+.2%}",
        "cache": f"{shares[f'{change.name} kv_bytes']:+.0%}",
    }


def time(change: Change, saved: SavedResults, plotter: Plotter) -> Values:
    say = plotter.say
    latency = saved.need("latency", "swaps")
    ratios = latency_summary.swap_ratios(latency)
    row = next(ratios[ratios["variant"] == change.name].itertuples(), None)
    if row is None:  # only a model with all of GPT-2's parts has its parts swapped
        return {"is_timed": False, "context": "", "effect": "", "path": ""}
    difference = f"{row.mid - 1:+.1%} [{row.low - 1:+.1%}, {row.high - 1:+.1%}]"
    verdict = say.term(str(row.verdict))
    return {
        "is_timed": True,
        "context": f"{row.context:,}",
        "effect": say("training.effect", change=difference, verdict=verdict),
        "path": drawing.timed_with(latency_summary.timed_rows(latency, "swaps"), say),
    }
