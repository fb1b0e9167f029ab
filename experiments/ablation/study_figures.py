"""The three studies of one part: positions past the trained length, QKNorm at high rates, and fewer KV heads."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from experiments.ablation import summary
from experiments.ablation.wording import effect_text
from experiments.analysis.statistics import mean_interval
from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import GREY, INK, Drawing, Plotter, log_axis, variant_look
from experiments.render.words import Words, number

BREAKDOWN = 0.5  # nats above the loss within the training length, as the caption says


def _band(ax: Axes, rows: pd.DataFrame, x: str, y: str, index: int) -> Any:
    """The mean over the seeds, and their range."""
    spread = rows.astype({y: float}).groupby(x)[y].agg(["mean", "min", "max"])
    ax.fill_between(
        spread.index, spread["min"], spread["max"], color=variant_look(index)["color"], alpha=0.15, linewidth=0
    )
    return ax.plot(spread.index, spread["mean"], **variant_look(index))[0]


@chart("study_length", "trained", "gpt2/model.py:LearnedPositions")
def length(result: Result, plotter: Plotter) -> Drawing | None:
    if "positions" not in result.tables:
        return None
    say, rows, trained = plotter.say, result.tables["positions"], result.meta["settings"]["shape"]["context_length"]
    figure, (ax,) = plotter.panels()
    rows = rows.replace({"variant": {"none": "no positions"}})
    groups = enumerate(rows.groupby("variant", sort=False))
    plotter.legend(figure, {say.term(str(name)): _band(ax, own, "position", "loss", i) for i, (name, own) in groups})
    ax.axvline(trained, color=GREY, linewidth=1)
    ax.annotate(
        say("length.trained"),
        (trained, 1),
        xycoords=("data", "axes fraction"),
        ha="center",
        va="bottom",
        fontsize="small",
    )
    ax.set(xlabel=say("length.position"), ylabel=say("axis.loss"))
    table = rows.groupby(["variant", "position"], sort=False)["loss"].agg(["mean", "min", "max"]).reset_index()
    return Drawing(figure, table, _where_each_breaks(table, trained, say))


def _where_each_breaks(losses: pd.DataFrame, trained: int, say: Words) -> str:
    is_inside = losses["position"] <= trained
    inside = losses[is_inside].groupby("variant")["mean"].mean().dropna()
    if inside.empty:  # every run diverged
        return ""
    broken = losses[~is_inside & (losses["mean"] > losses["variant"].map(inside) + BREAKDOWN)]
    breaks = broken.groupby("variant")["position"].min().sort_values()
    sentences = [say("length.finding", trained=trained)]
    places = [say("length.at", variant=say.term(str(name)), position=position) for name, position in breaks.items()]
    if places:
        sentences.append(say("length.breaking", places=say.clauses(places)))
    if len(holding := inside.index.difference(breaks.index)):
        sentences.append(say("length.holding", variants=say.listing(map(say.term, holding))))
    return say.sentences(*sentences, say("length.worst", variant=say.term(str(inside.idxmax()))))


@chart("study_qknorm", "trained", "common/attention.py:textbook_attention")
def qknorm(result: Result, plotter: Plotter) -> Drawing | None:
    if not result.meta["complete"]:
        return None
    say, rows = plotter.say, result.rows
    figure, (loss, logit) = plotter.panels(2)
    legend = {}
    for index, (name, own) in enumerate(rows.groupby("variant", sort=False)):
        legend[say.term(str(name))] = _band(loss, own, "lr", "val_loss", index)
        _band(logit, own, "lr", "max_logit", index)
        if len(diverged := own[own["status"] != "ok"]):
            marks = loss.plot(
                diverged["lr"],
                [0.97 - 0.04 * index] * len(diverged),
                "x",
                color=variant_look(index)["color"],
                transform=loss.get_xaxis_transform(),
            )
            legend[f"{say.term(str(name))}: {say.term('diverged')}"] = marks[0]
    for ax, label in ((loss, say("axis.loss")), (logit, say("qknorm.logit"))):
        log_axis(ax, "x")
        ax.set(xlabel=say("qknorm.rate"), ylabel=label)
    log_axis(logit, "y")
    plotter.legend(figure, legend)
    means = summary.variants(result)[["variant", "lr", "seeds", "diverged"]]
    runs = rows.astype({"val_loss": float, "max_logit": float}).groupby(["variant", "lr"], sort=False)
    for column in ("val_loss", "max_logit"):
        for ending, measure in (("", "mean"), ("_low", "min"), ("_high", "max")):  # a line and its band
            means[column + ending] = runs[column].agg(measure).to_numpy()
    return Drawing(figure, means, qknorm_finding(result, say))


def qknorm_finding(result: Result, say: Words) -> str:
    means, effects = summary.variants(result), summary.effects(result)
    highest = means[means["lr"] == means["lr"].max()].set_index("variant")["max_logit"]
    scores = {"plain": number(highest["no QKNorm"]), "normed": number(highest["QKNorm"])}
    rates = pd.Series(result.meta["settings"]["fixed_rates"])
    better, worse = (rates[effects["verdict"] == verdict] for verdict in ("better", "worse"))
    best_plain_rate = means[means["variant"] == "no QKNorm"].sort_values("val_loss")["lr"].iloc[0]
    key = "no_gain" if better.empty else "insurance" if better.min() > best_plain_rate else "better"
    sentences = [say(f"qknorm.{key}", rates=say.listing(f"{lr:g}" for lr in better))]
    lost = [lr for lr, runs in result.rows.groupby("lr") if summary.learned_nothing(runs) == ["no QKNorm"]]
    if lost:
        sentences.append(say("qknorm.lost", rates=say.listing(f"{lr:g}" for lr in lost)))
    if highest.notna().all():
        sentences.append(say("qknorm.finding", lr=means["lr"].max(), **scores))
    if len(worse):
        sentences.append(say("qknorm.worse", rates=say.listing(f"{lr:g}" for lr in worse)))
    if diverged := int(means["diverged"].sum()):
        sentences.append(say("qknorm.diverged", diverged=diverged))
    return say.sentences(*sentences)


@chart("study_kv_heads", "trained", "qwen3/model.py:GroupedQueryAttention.__init__")
def kv_quality(result: Result, plotter: Plotter) -> Drawing:
    say, rows, found = plotter.say, result.rows.astype({"val_loss": float}), []
    figure, (ax,) = plotter.panels()
    for name, own in rows.groupby("variant", sort=False):
        nbytes, (mean, low, high) = own["kv_bytes"].iloc[0], mean_interval(own["val_loss"].dropna().to_numpy())
        ax.plot(own["kv_bytes"] * 1.04, own["val_loss"], ".", color=GREY)
        ax.errorbar(nbytes, mean, high - mean, fmt="o", color=INK, capsize=4)
        found.append(
            {
                "variant": name,
                "kv_bytes": nbytes,
                "non_embedding": own["non_embedding"].iloc[0],
                "val_loss": mean,
                "low": low,
                "high": high,
            }
        )
    table = pd.DataFrame(found)
    table["keep"] = table["kv_bytes"] / table["kv_bytes"].max()
    log_axis(ax, "x")
    ax.set_xticks(table["kv_bytes"], [f"{t.kv_bytes:,}\n{t.variant}" for t in table.itertuples()])
    ax.margins(x=0.15)
    ax.set(xlabel=say("kv_quality.axis"), ylabel=say("axis.loss"))
    effects = summary.effects(result)
    keep = table.set_index("variant")["keep"]
    sentences = [
        say("kv_quality.finding", variant=effect.variant, share=keep[effect.variant], effect=effect_text(effect, say))
        for effect in effects[effects["variant"].isin(keep.index)].itertuples()
    ]
    effects = effects.rename(columns={"low": "difference_low", "high": "difference_high"})
    table = table.merge(effects[["variant", "difference", "difference_low", "difference_high", "verdict"]], how="left")
    dots = rows[["variant", "seed", "val_loss"]].rename(columns={"val_loss": "run_loss"})
    table = table.merge(dots)
    return Drawing(figure, table, say.sentences(*sentences))
