"""The report's one table: the two models side by side, with each gap split into size and parts."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from common.config import OPTIONAL_SLOTS
from experiments.analysis import statistics
from experiments.catalog.changes import CHANGES, old_and_new
from experiments.five_parts.columns import BASE, TWIN
from experiments.harness import provenance
from experiments.harness.results import Result
from experiments.kv_memory import comparison as memory
from experiments.latency import comparison as timing
from experiments.render.side_by_side import Quantity, short_names, times
from experiments.render.tables import Table
from experiments.render.words import Words, number

GPT2_PARTS = {"norm": "layernorm", "position": "learned", "ffn": "gelu", "attention": "mha", "qk_norm": "none"}
IN_FINDINGS = ("cache_per_token", "per_token")
ON_SLIDE = ("parameters", *IN_FINDINGS)


@dataclass(frozen=True)
class Pair:
    """The oldest and the newest model that one machine has both measured and timed. A model alone is a pair too."""

    models: dict[str, Any]  # their facts, the older first
    device: str
    dtype: str
    memory_context: int
    time_context: int
    quantities: list[Quantity]

    @classmethod
    def of(cls, kv_memory: Result, latency: Result) -> "Pair | None":
        device, dtype = latency.meta["machine"]["device"], latency.settings["dtype"]
        shared = {name: facts for name, facts in latency.settings["models"].items() if _has(kv_memory, name, facts)}
        if not shared or kv_memory.meta["machine"]["device"] != device:
            return None
        models = {name: shared[name] for name in old_and_new(shared) if name is not None}
        rows = kv_memory.rows
        rows = rows[rows["model"].isin(models) & (rows["dtype"] == dtype) & (rows["batch"] == 1)]
        steps = timing.steps(latency)
        steps = steps[steps["model"].isin(models) & (steps["batch"] == 1)]
        contexts = timing.shared_contexts(steps)
        if rows.empty or not contexts:
            return None
        cell = memory.shown_cells(rows)[0]
        _, peak = memory.measurements(cell)
        quantities = [*memory.sizes(models, dtype), peak, *timing.quantities(steps, contexts[-1])]
        return cls(models, device, dtype, int(cell["context"].iloc[0]), contexts[-1], quantities)

    @property
    def can_be_split(self) -> bool:
        """Whether one is a GPT-2, and the other differs from it in the five changes and in size alone."""
        if len(self.models) < 2:
            return False
        old, new = (facts["config"] for facts in self.models.values())
        if any(config.get(slot, "prenorm") != "prenorm" for config in (old, new) for slot in OPTIONAL_SLOTS):
            return False
        if any(old[slot] != part for slot, part in GPT2_PARTS.items()):
            return False
        is_changed = [new[change.slot] == change.part for change in CHANGES if new[change.slot] != old[change.slot]]
        return bool(is_changed) and all(is_changed)

    @property
    def question(self) -> dict[str, Any]:
        """What a five_parts result must have been measured for."""
        configs = {age: facts["config"] for age, facts in zip(("old", "new"), self.models.values(), strict=False)}
        return {**configs, "dtype": self.dtype, "contexts": [self.memory_context, self.time_context]}

    def is_answered_by(self, result: Result) -> bool:
        if not result.meta["complete"] or result.meta["machine"]["device"] != self.device:
            return False
        return not provenance.changed_settings(result.settings["question"], self.question)


def _has(result: Result, name: str, facts: dict[str, Any]) -> bool:
    """The same model, and not only the same label."""
    own = result.settings["models"].get(name)
    return own is not None and not provenance.changed_settings({name: own}, {name: facts})


@dataclass(frozen=True)
class SideBySide:
    table: Table
    on_slide: Table  # its main rows
    conditions: str  # the machine, and which numbers are measured
    findings: list[str]
    method: str  # of the split


def side_by_side(pair: Pair, five_parts: Result | None, say: Words) -> SideBySide:
    names = short_names(list(pair.models))
    factors = _factors_of_parts(five_parts, pair.dtype) if five_parts else {}
    head = ["", *names.values()]
    if len(names) == 2:
        head.append(say("quantity.ratio"))
    if factors:
        head += [say("five_parts.size"), say("five_parts.parts")]
    rows = {}
    for quantity in pair.quantities:
        row = [say(f"quantity.{quantity.name}"), *(quantity.cell(model, say) for model in names)]
        ratio = _ratio(pair, quantity.name)
        if len(names) == 2:
            row.append(times(ratio))
        if factors:
            parts = factors.get(quantity.name, Factor(math.nan))
            row += [times(ratio / parts.value), times(parts.value) + "*" * parts.is_noise]
        rows[quantity.name] = row
    table = Table(head, list(rows.values()))
    on_slide = Table(head, [row for name, row in rows.items() if name in ON_SLIDE])
    contexts = {"memory": pair.memory_context, "time": pair.time_context}
    key = "five_parts.conditions" if pair.memory_context == pair.time_context else "five_parts.two_contexts"
    conditions = say(key, device=say.device(pair.device), dtype=pair.dtype, **contexts)
    if not factors:
        return SideBySide(table, on_slide, conditions, [], "")
    old, new = names.values()
    method = [say("five_parts.method", old=old, new=new)]
    if any(factor.is_noise for factor in factors.values()):
        method.append(say("five_parts.noise"))
    return SideBySide(table, on_slide, conditions, _findings(pair, factors, old, new, say), say.sentences(*method))


@dataclass(frozen=True)
class Factor:
    """What the parts alone multiply a quantity by."""

    value: float
    is_noise: bool = False  # for a time whose interval holds 1


def _ratio(pair: Pair, name: str) -> float:
    models = list(pair.models)
    return next((own.ratio(models[-1], models[0]) for own in pair.quantities if own.name == name), math.nan)


def _factors_of_parts(result: Result, dtype: str) -> dict[str, Factor]:
    factors = {own.name: Factor(own.ratio(TWIN, BASE)) for own in memory.sizes(result.settings["models"], dtype)}
    measured = result.rows[result.rows["status"] == "ok"].astype({"value": float})
    for name, rows in measured.groupby("quantity"):
        values = rows.pivot(index="repeat", columns="model", values="value").reindex(columns=[BASE, TWIN])
        ratios: pd.Series = (values[TWIN] / values[BASE]).dropna()
        middle, low, high = statistics.median_interval(ratios)
        factors[str(name)] = Factor(middle, is_noise=name != "peak" and low <= 1 <= high)
    return factors


def _findings(pair: Pair, factors: dict[str, Factor], old: str, new: str, say: Words) -> list[str]:
    found = []
    for name in IN_FINDINGS:
        ratio, parts = _ratio(pair, name), factors.get(name, Factor(math.nan))
        if math.isnan(ratio / parts.value):
            continue
        numbers = {"ratio": number(ratio), "size": number(ratio / parts.value), "parts": f"{parts.value:.2f}"}
        split = say("five_parts.unclear" if parts.is_noise else "five_parts.split", **numbers)
        found.append(say.sentences(say(f"five_parts.{name}", old=old, new=new, **numbers), split))
    return found
