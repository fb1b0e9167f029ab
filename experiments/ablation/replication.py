"""Does a second ablation, which tests each change alone, find what the ladder found?"""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from experiments.ablation import summary
from experiments.analysis import statistics
from experiments.catalog.declaration import CONTROL, VARIANT
from experiments.harness.results import Result

PLANS = ("remove", "add")  # those that can replicate a ladder
UNDO = "undo "  # how the plan `remove` names a variant
RESOLVED = ("better", "worse")


@dataclass(frozen=True)
class Finding:
    """What one change does to the loss. `first` and `second` are rows of `effects`."""

    first: Any
    second: Any = None
    agreement: str = "no_verdict"  # a key in the [agreement] table of the text

    @property
    def counted(self) -> list[Any]:
        """The effects that a conclusion rests on."""
        return [self.first] if self.agreement in ("same_runs", "no_verdict") else [self.first, self.second]

    @property
    def outcome(self) -> str:
        """better, worse or open if all that count say so; else opposite, once_better or once_worse."""
        resolved = [effect.verdict for effect in self.counted if effect.verdict in RESOLVED]
        if self.agreement == "opposite":
            return "opposite"
        if self.agreement in ("first_only", "second_only"):
            return f"once_{resolved[0]}"
        return resolved[0] if resolved else "open"


def is_conclusive(result: Result) -> bool:
    """Of another plan than the ladder, finished, and large enough to conclude from."""
    if result.name != "ablation" or result.settings["plan"] not in PLANS:
        return False
    return result.meta["complete"] and not summary.is_too_small(result.settings)


def effects(result: Result) -> pd.DataFrame:
    """summary.effects, each as what making the change does: undoing it has the opposite sign."""
    table = summary.effects(result)
    if result.settings["plan"] != "remove":
        return table
    undone = table[table["role"] == VARIANT]
    made = undone.assign(
        variant=undone["variant"].str.removeprefix(UNDO),
        reference=undone["variant"],
        difference=-undone["difference"],
        low=-undone["high"],
        high=-undone["low"],
        verdict=undone["verdict"].replace({"better": "worse", "worse": "better"}),
    )
    return pd.concat([made, table[table["role"] == CONTROL]], ignore_index=True)


def findings(result: Result, other: Result | None) -> dict[str, Finding]:
    """By change. With no other ablation, each has only its first effect."""
    seconds = _changes(other) if other else {}
    found = {}
    for name, first in _changes(result).items():
        if other and name in seconds:
            found[name] = Finding(first, seconds[name], _agreement(result, first, other, seconds[name]))
        else:
            found[name] = Finding(first)
    return found


def joined(ladder: Result, other: Result) -> Result:
    """The ladder with one more table, for its figure: the other's effects, with each one's agreement and outcome."""
    found = findings(ladder, other)
    table = effects(other)
    table["agreement"] = table["variant"].map({name: own.agreement for name, own in found.items()})
    table["outcome"] = table["variant"].map({name: own.outcome for name, own in found.items()})
    return replace(ladder, tables={**ladder.tables, "replication": table})


def _changes(result: Result) -> dict[str, Any]:
    table = effects(result)
    return {str(effect.variant): effect for effect in table[table["role"] == VARIANT].itertuples()}


def _agreement(ladder: Result, first: Any, other: Result, second: Any) -> str:
    verdicts = [first.verdict, second.verdict]
    if not set(verdicts) <= {*RESOLVED, "not resolved"}:
        return "no_verdict"
    if not (_is_matched(ladder, first) and _is_matched(other, second)):
        return "no_verdict"
    if _runs_behind(ladder, first) == _runs_behind(other, second):
        return "same_runs"
    if second.verdict == "not resolved":
        return "neither" if first.verdict == "not resolved" else "first_only"
    if first.verdict == "not resolved":
        return "second_only"
    return f"both_{first.verdict}" if first.verdict == second.verdict else "opposite"


def sides(result: Result, effect: Any) -> tuple[str, str]:
    """The variant with the change, and the one without."""
    if result.settings["plan"] == "remove":
        return next(iter(result.settings["variants"])), effect.reference
    return effect.variant, effect.reference


def _is_matched(result: Result, effect: Any) -> bool:
    sizes = result.rows.groupby("variant")["non_embedding"].first()
    return statistics.same_size(*(sizes[name] for name in sides(result, effect)))


def _runs_behind(result: Result, effect: Any) -> list[Any]:
    """`add` begins as the ladder does, and `remove` ends so: on one text and seed, that pair is trained twice."""
    settings = result.settings
    configs = [settings["variants"][name] for name in sides(result, effect)]
    return [*configs, settings.get("data_sha256"), settings.get("seed")]
