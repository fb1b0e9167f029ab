"""What each change does to the loss."""

import pandas as pd
from matplotlib.axes import Axes

from experiments.ablation import replication, summary
from experiments.catalog.changes import CHANGES
from experiments.catalog.declaration import CONTROL, VARIANT
from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import COLOURS, GREY, INK, Drawing, Plotter, variant_look
from experiments.render.words import Words, catalogue

ALL_STEPS = "all the steps"
VERDICT_KEYS = {"better": "better", "worse": "worse", "not resolved": "open"}
# What was found is told before what was not.
OUTCOMES = ("both_better", "both_worse", "opposite", "once_better", "once_worse", "same_runs", "no_verdict", "neither")


@chart("ablation", "trained", "experiments/analysis/statistics.py:compare")
def forest(result: Result, plotter: Plotter) -> Drawing | None:
    say = plotter.say
    table = summary.effects(result)
    if not result.meta["complete"] and table["difference"].isna().any():
        return None
    if "replication" in result.tables:
        return _two_forests(result, plotter)
    if plotter.on_slide:
        table = _for_slide(table)
    is_ladder = result.meta["settings"]["plan"] == "ladder"
    names = []
    for row in table.itertuples():
        name = say.term(ALL_STEPS) if row.role == summary.TOTAL else say.term(row.variant)
        names.append(f"+ {name}" if is_ladder and row.role == VARIANT else name)
    drawn = table.assign(mid=table["difference"], resolved=table["verdict"].isin(["better", "worse"]))
    figure, (ax,) = plotter.panels(height=1.2 + 0.45 * len(table))
    plotter.dots(ax, names, drawn, 0, [GREY if role == CONTROL else INK for role in table["role"]])
    _label_forest(ax, [say.term(verdict) for verdict in table["verdict"]], say)
    return Drawing(figure, _with_costs(table, result), _what_helps(table, say))


def _label_forest(ax: Axes, verdicts: list[str], say: Words) -> None:
    ax.set_xlabel(say("forest.axis"))
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(verdicts)), verdicts, fontsize="small")
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)


def _with_costs(effects: pd.DataFrame, result: Result) -> pd.DataFrame:
    """The total is named for the last step, which has a row of its own. Here it gets a name of its own."""
    costs = summary.variants(result).drop(columns=["seeds", "diverged"])
    table = effects.merge(costs, how="left")
    table.loc[table["role"] == summary.TOTAL, "variant"] = ALL_STEPS
    return table.drop(columns="role")


def _for_slide(effects: pd.DataFrame) -> pd.DataFrame:
    """The five parts and the control. Without the five parts, it is the user's own study, and stays whole."""
    is_part = effects["variant"].isin([change.name for change in CHANGES]) & (effects["role"] == VARIANT)
    return effects[is_part | (effects["role"] == CONTROL)] if is_part.any() else effects


def _two_forests(ladder: Result, plotter: Plotter) -> Drawing:
    say = plotter.say
    first = summary.effects(ladder)
    second = ladder.tables["replication"]
    if plotter.on_slide:
        first, second = _for_slide(first), _for_slide(second)
    agreements = second.set_index("variant")["agreement"].dropna()
    labels = {name: say(f"agreement_label.{kind}") for name, kind in agreements.items()}
    first_rows = _row_names(first)
    figure, (ax,) = plotter.panels(height=1.4 + 0.55 * len(first))
    ax.axvline(0, color=GREY, linewidth=1)
    legend = {}
    for name, table, shift, colour, marker in (
        ("ladder", first, -0.17, INK, "o"),
        ("replication", second, 0.17, COLOURS[3], "s"),
    ):
        for row_name, row in zip(_row_names(table), table.to_dict("records"), strict=True):
            place = first_rows.index(row_name) + shift
            face = colour if row["verdict"] in replication.RESOLVED else "white"
            ax.hlines(place, row["low"], row["high"], color=colour, linewidth=2)
            ax.plot(row["difference"], place, marker, color=colour, markerfacecolor=face, markersize=7)
        (legend[say(f"value_forest.{name}")],) = ax.plot([], [], marker, color=colour)
    plotter.rows(ax, [say.term(ALL_STEPS) if name == summary.TOTAL else say.term(name) for name in first_rows])
    _label_forest(ax, [labels.get(name, "") for name in first_rows], say)
    plotter.legend(figure, legend)

    data = pd.concat(
        [
            _with_costs(first, ladder).assign(experiment="ladder"),
            second.drop(columns=["role", "agreement", "outcome"]).assign(experiment="replication"),
        ],
        ignore_index=True,
    )
    data.insert(0, "experiment", data.pop("experiment"))
    data["agreement"] = [labels.get(name) for name in [*first_rows, *_row_names(second)]]
    sentences = [_by_outcome(second, say), *_total_and_control(first, say)]
    if _control_differs(second):
        sentences.append(say("replication.false_alarm"))
    return Drawing(figure, data, say.sentences(*sentences))


def _by_outcome(second: pd.DataFrame, say: Words) -> str:
    """A sentence for each outcome, with the changes that had it. An effect that was seen once gets its direction."""
    changes = second.set_index("variant")
    seen_once = changes["agreement"].isin(["first_only", "second_only"])
    outcomes = changes["outcome"].where(seen_once, changes["agreement"])
    sentences = []
    for outcome in OUTCOMES:
        if names := [_as_made(name, say) for name in outcomes.index[outcomes == outcome]]:
            sentences.append(say(f"agreement_of.{outcome}", changes=say.subject(names)))
        if outcome == "once_worse" and seen_once.any():
            sentences.append(say("agreement_of.unconfirmed"))
    return say.sentences(*sentences)


def _as_made(change: str, say: Words) -> str:
    """A change as the subject of a sentence."""
    return say(f"change_made.{change}") if f"change_made.{change}" in catalogue() else say.term(change)


def _row_names(effects: pd.DataFrame) -> list[str]:
    """The total is named for the last step, which has a row of its own."""
    return list(effects["variant"].mask(effects["role"] == summary.TOTAL, summary.TOTAL))


def _what_helps(effects: pd.DataFrame, say: Words) -> str:
    steps = effects[~effects["role"].isin([CONTROL, summary.TOTAL])]
    names = {verdict: say.listing(map(say.term, own)) for verdict, own in steps.groupby("verdict")["variant"]}
    sentences = []
    for verdict in sorted(names, key=lambda verdict: verdict != "better"):
        key = VERDICT_KEYS.get(str(verdict), "group")
        sentences.append(say(f"forest.{key}", variants=names[verdict], verdict=say.term(str(verdict))))
    gains = steps[steps["verdict"] == "better"].sort_values("difference").to_dict("records")
    if gains:
        sentences.insert(1, say("forest.largest", variant=say.term(gains[0]["variant"]), gain=-gains[0]["difference"]))
    return say.sentences(*sentences, *_total_and_control(effects, say))


def _total_and_control(effects: pd.DataFrame, say: Words) -> list[str]:
    sentences = []
    for total in effects[effects["role"] == summary.TOTAL].dropna(subset="difference").to_dict("records"):
        key = f"total_{total['verdict']}" if total["verdict"] in replication.RESOLVED else "total"
        change = total["difference"]
        sentences.append(say(f"forest.{key}", change=change, size=abs(change), verdict=say.term(total["verdict"])))
    if _control_differs(effects):
        sentences.append(say("forest.false_alarm"))
    return sentences


def _control_differs(effects: pd.DataFrame) -> bool:
    return bool(effects.loc[effects["role"] == CONTROL, "verdict"].isin(replication.RESOLVED).any())


@chart("ablation", "trained")
def curves(result: Result, plotter: Plotter) -> Drawing | None:
    if "curves" not in result.tables or (result.roles == CONTROL).all():
        return None
    table = (
        result.tables["curves"]
        .pivot_table("loss", "tokens", "variant", sort=False)
        .drop(columns=CONTROL, errors="ignore")
    )
    table = table.sort_index()
    figure, (loss, gap) = plotter.panels(2)
    names = {name: _curve_name(str(name), result, plotter.say) for name in table}
    legend = {}
    for index, (name, own) in enumerate(table.items()):
        (legend[names[name]],) = loss.plot(own.index / 1e6, own, **variant_look(index))
        gap.plot(own.index / 1e6, own - table.iloc[:, 0], **variant_look(index))
    loss.set(xlabel=plotter.say("axis.training_tokens"), ylabel=plotter.say("axis.loss"))
    gap.set(xlabel=plotter.say("axis.training_tokens"), ylabel=plotter.say("curves.gap"))
    plotter.legend(figure, legend)
    early, late = table.iloc[min(1, len(table) - 1)], table.iloc[-1]
    gaps = table.max(axis="columns") - table.min(axis="columns")
    leaders = {"early": names[early.idxmin()], "late": names[late.idxmin()]}
    finding = plotter.say("curves.finding", **leaders, tokens=early.name, first=gaps[early.name], last=gaps.iloc[-1])
    return Drawing(figure, table.assign(gap=gaps).reset_index(), finding)


def _curve_name(variant: str, result: Result, say: Words) -> str:
    """A step of the ladder holds all the changes before it, which its bare name would hide."""
    baseline, *steps = (name for name in result.settings["variants"] if name != CONTROL)
    if result.settings["plan"] != "ladder" or variant == baseline:
        return say.term(variant)
    return say("curves.all_added" if variant == steps[-1] else "curves.added", variant=say.term(variant))
