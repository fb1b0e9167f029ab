"""The sentences of a comparison, in one language."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from common import Config, costs
from common.config import ALL_SLOTS
from experiments.analysis import statistics
from experiments.cards.estimate import fitted
from experiments.catalog.families import PARTS, READ_ONLY_BY
from experiments.compare.measuring import FEWEST_FOR_AN_INTERVAL, PHASES, SIZES, Study
from experiments.compare.tables import ABSENT, Tables, count
from experiments.harness import devices, spec_changes
from experiments.render.tables import Table
from experiments.render.words import Words, number

NO_CHANGE = 0.005  # of a size


def differences(old: Config, new: Config) -> list[str]:
    """The fields that differ, without a number that goes with a swapped part, or that neither model reads."""
    fields = old.differences(new)
    return [name for name in fields if name not in READ_ONLY_BY or (_reads(old, name) and _reads(new, name))]


def _reads(cfg: Config, field: str) -> bool:
    slot, readers = READ_ONLY_BY[field]
    others = [part for name, part in PARTS[slot].items() if name not in readers]
    return any(part not in others for part in cfg.parts_in(slot))


class Findings:
    def __init__(self, study: Study, rows: pd.DataFrame, say: Words) -> None:
        self.study = study
        self.say = say
        self.rows = rows.set_index("model").to_dict("index")
        self.baseline = (study.usable or study.models)[0]
        self.tables = Tables(study, rows, say)
        self.others = [spec for spec in study.models if spec is not self.baseline]

    def answers(self) -> list[str]:
        return [self.say.sentences(*sentences) for sentences in self.points()]

    def points(self) -> list[list[str]]:
        """For each model but the baseline: what it changes, what that buys and costs as given, and then its loss."""
        return [[*self._answer(spec.name, spec.cfg), *self._loss(spec.name, spec.cfg)] for spec in self.others]

    def _answer(self, name: str, cfg: Config) -> Iterator[str]:
        say = self.say
        changed = differences(self.baseline.cfg, cfg)
        if len(changed) == 1:
            old, new = (self._value(config, changed[0]) for config in (self.baseline.cfg, cfg))
            yield say("compare.one_change", model=name, field=changed[0], old=old, new=new)
        else:
            yield say("compare.many_changes" if changed else "compare.no_change", model=name, count=len(changed))
        if self.study.faults[name]:
            yield say("compare.is_unsound")
        if pd.isna(self.rows[name].get("parameters")):
            return
        own, base = (self.rows[model]["parameters"] for model in (name, self.baseline.name))
        if own < (1 - NO_CHANGE) * base:
            yield say("compare.smaller", share=1 - own / base, own=f"{own:,.0f}", base=f"{base:,.0f}")
        effects: dict[str, list[str]] = {"buys": [], "costs": [], "same": [], "unclear": [], "unmeasured": []}
        for kind, phrase in self._effects(self.rows[name]):
            effects[kind].append(phrase)
        for kind, phrases in effects.items():
            if phrases:
                yield say(f"compare.{kind}", effects=say.listing(phrases))

    def _effects(self, row: dict[Any, Any]) -> Iterator[tuple[str, str]]:
        say = self.say
        base = self.rows[self.baseline.name]
        for column in SIZES:
            what = say(f"compare.{column}")
            if pd.isna(row[column]) or pd.isna(base[column]):
                yield "unmeasured", what
            elif abs(row[column] - base[column]) <= NO_CHANGE * base[column]:
                yield "same", what
            elif column != "parameters" or row[column] > base[column]:  # fewer parameters are no gain in themselves
                yield self._change(what, row[column] / base[column])
        for phase in PHASES:
            what = say(f"compare.{phase}")
            if pd.isna(row[f"{phase}_ratio"]):
                yield "unmeasured", what
            elif self._is_resolved(row, phase):
                yield self._change(what, row[f"{phase}_ratio"])
            else:
                yield "unclear", what
        if lost := row["lost_speed_ups"]:
            times = {"best": number(base["best_decode_ms"]), "shared": number(base["decode_ms"])}
            yield "costs", say("compare.lost", speed_ups=self._speed_ups(lost.split()), **times)

    def _speed_ups(self, rungs: list[str]) -> str:
        return self.say.listing(self.say(f"compare_speed_up.{rung}") for rung in rungs)

    def _loss(self, name: str, cfg: Config) -> Iterator[str]:
        say = self.say
        row, base = self.rows[name], self.rows[self.baseline.name]
        if not isinstance(row.get("loss_verdict"), str):
            if pd.notna(row.get("parameters")) and row["parameters"] < (1 - NO_CHANGE) * base["parameters"]:
                yield say("compare.loss_unknown")
            return
        is_equal = statistics.same_size(row["trained_non_embedding"], base["trained_non_embedding"])
        sizes = {"own": count(row["trained_parameters"]), "base": count(base["trained_parameters"])}
        outcome = say(f"compare_loss.{row['loss_verdict']}", **row, by=abs(row["loss_difference"]))
        yield say("compare.loss_at_equal" if is_equal else "compare.loss_at_unequal", **sizes, outcome=outcome)
        own, target = (costs.n_non_embedding_parameters(config) for config in (cfg, self.baseline.cfg))
        if is_equal and own < target and not statistics.same_size(own, target):
            yield say("compare.given_back")
        if at_edge := [model for model in (self.baseline.name, name) if self.rows[model]["lr_at_edge"]]:
            yield say("compare.edge", models=say.listing(at_edge))

    def _is_resolved(self, row: dict[Any, Any], phase: str) -> bool:
        assert self.study.timing is not None
        has_interval = self.study.timing.settings["repeats"] >= FEWEST_FOR_AN_INTERVAL
        return has_interval and statistics.speed_verdict(row[f"{phase}_low"], row[f"{phase}_high"]) != "not resolved"

    def _change(self, what: str, ratio: float) -> tuple[str, str]:
        amount = f"×{number(ratio)}" if ratio >= 2 else f"{ratio - 1:+.{1 if abs(ratio - 1) < 0.1 else 0}%}"
        return "buys" if ratio < 1 else "costs", f"{what} {amount}"

    def _value(self, cfg: Config, field: str) -> str:
        if field == "options":
            return ", ".join(f"{name}={value}" for name, value in cfg.options.items()) or ABSENT
        return (
            spec_changes.label(field, cfg[field])
            if field in ALL_SLOTS or type(cfg[field]) is not int
            else f"{cfg[field]:,}"
        )

    def what_differs(self) -> Table | None:
        configs = [spec.cfg for spec in self.study.models]
        fields = [field for field in vars(configs[0]) if len({cfg[field] for cfg in configs}) > 1]
        rows = [[field, *(self._cell(cfg, field) for cfg in configs)] for field in fields]
        rows = [row for row in rows if set(row[1:]) != {ABSENT}]
        return Table(["", *self.rows], rows) if rows else None

    def _cell(self, cfg: Config, field: str) -> str:
        return ABSENT if field in READ_ONLY_BY and not _reads(cfg, field) else self._value(cfg, field)

    def soundness(self) -> list[str]:
        say = self.say
        sound = [name for name, faults in self.study.faults.items() if not faults]
        sentences = [say("compare.sound", models=say.listing(sound))] if sound else []
        for spec in self.study.models:
            if faults := self.study.faults[spec.name]:
                failed = say("compare.fails", model=spec.name, checks=say.listing(row["check"] for row in faults))
                left_out = "" if spec in self.study.usable else say("compare.left_out")
                sentences.append(say.sentences(failed, faults[0]["note"], left_out))
        return sentences

    def method(self) -> list[str]:
        study, say = self.study, self.say
        if study.timing is None:
            return []
        where = {"device": devices.name(study.device), "dtype": devices.dtype_name(study.dtype)}
        sentences = [say("compare.costs_method", **where, context=study.context, batch=study.batch)]
        sentences.append(say("compare.path", speed_ups=self._speed_ups(study.shared_speed_ups)))
        if study.has_unshared_speed_ups:
            sentences.append(say("compare.own_best"))
        if study.timing.settings["repeats"] < FEWEST_FOR_AN_INTERVAL:
            sentences.append(say("compare.few_repeats"))
        if study.card:
            sentences.append(say("compare.card_method", card=study.card.name, spread=fitted().spread))
        return [say.sentences(*sentences), say.sentences(*self._loss_method())]

    def _loss_method(self) -> Iterator[str]:
        study, say = self.study, self.say
        for name, twin in study.untrained.items():
            yield say("compare.untrained", model=name, twin=twin)
        if study.loss is None:
            yield "" if study.untrained else say("compare.no_data")
            return
        for name, cause in study.loss.meta.get("failed", {}).items():
            yield say("training_note.failed", variant=name, cause=cause)
        if not study.trained:
            return
        for name, window in study.loss.meta.get("shrunken_windows", {}).items():
            yield say("training_note.shrunken_window", variant=name, window=window)
        settings = study.loss.settings
        yield say("compare.loss_method", **{key: settings[key] for key in ("tokens", "data", "seeds")})
        yield say("compare.searched" if "search" in study.loss.tables else "compare.given_rate")
        if hidden := study.loss.meta.get("window_hides_nothing"):
            yield say("compare.wide_window", models=say.listing(hidden), context=settings["shape"]["context_length"])
        yield say("compare.small")
