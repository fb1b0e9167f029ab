"""Inside trained models: where the heads look, how large the numbers get, and what the gates let through."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from experiments.harness.results import Result
from experiments.harness.terminal import printable
from experiments.probe import attention_maps as saved_maps
from experiments.probe.columns import PROBE
from experiments.render.chart import chart
from experiments.render.plotter import COLOURS, GREY, INK, Drawing, Plotter, log_axis
from experiments.render.words import number

CODE = "experiments/probe/probe_insides.py"
CLEAR = 0.5  # a head is named for a key that gets most of its attention
HEAD_COLOURS = {"previous": COLOURS[2], "induction": "#7B3294"}
FFN_NAMES = {"gelu": "GELU", "swiglu": "SwiGLU"}
LARGEST_SQUARABLE = 256  # in float16


@chart("probe", "measured", "common/recording.py:Attention.logits", studies=("maps",))
def attention_maps(result: Result, plotter: Plotter) -> Drawing | None:
    if "maps" not in result.tables:
        return None
    say, model = plotter.say, result.tables["maps"]["model"].iloc[0]
    tokens, maps = saved_maps.tokens(result, model), saved_maps.weights(result, model)
    habits = saved_maps.habits(tokens)
    if not habits:
        return None
    labels = [printable(token.strip()) or "_" for token in tokens]
    figure, axes = plotter.panels(len(habits), height=4.2)
    chosen = []
    for ax, (habit, pairs) in zip(axes, habits.items(), strict=True):
        shares = {place: np.mean([grid[pair] for pair in pairs]) for place, grid in maps.items()}
        layer, head = max(shares, key=shares.__getitem__)
        chosen.append({"model": model, "habit": habit, "layer": layer, "head": head, "share": shares[layer, head]})
        image = ax.imshow(maps[layer, head], cmap="Blues", vmin=0, vmax=1)
        ax.set_xticks(range(len(labels)), labels, rotation=90, fontsize="small")
        ax.set_yticks(range(len(labels)), labels, fontsize="small")
        ax.set_title(say("attention_maps.head", habit=say(f"attention_maps.{habit}"), layer=layer, head=head))
        ax.set_xlabel(say("attention_maps.key"))
        ax.grid(visible=False)
    axes[0].set_ylabel(say("attention_maps.query"))
    weight = say("attention_maps.weight", model=plotter.name(model))
    figure.colorbar(image, ax=axes, location="bottom", shrink=0.6, aspect=30, fraction=0.05, label=weight)
    clauses = [say(f"attention_maps.on_{row['habit']}", **row) for row in chosen]
    finding = say("attention_maps.finding", model=plotter.name(model), heads=say.clauses(clauses))
    return Drawing(figure, pd.DataFrame(chosen), say.sentences(finding, _left_out(result, "maps", plotter)))


@chart("probe", "measured", f"{CODE}:head_scores", studies=("heads",))
def copying_heads(result: Result, plotter: Plotter) -> Drawing | None:
    say, rows = plotter.say, _values(result, "heads")
    scores = rows[rows["quantity"].isin(list(HEAD_COLOURS))]
    if scores.empty:
        return None
    scores = scores.astype({"layer": int, "head": int})
    by_model = list(scores.groupby("model", sort=False))
    if plotter.on_slide:  # the finding's model alone
        by_model = by_model[:1]
    figure, axes = plotter.panels(len(by_model), height=5.2)
    for ax, (model, own) in zip(axes, by_model, strict=True):
        _draw_heads(ax, own)
        ax.set(title=plotter.name(str(model)), xlabel=say("insides.head"), ylabel=say("insides.layer"))
    legend = {say(f"copying_heads.{kind}"): Patch(color=colour) for kind, colour in HEAD_COLOURS.items()}
    plotter.legend(figure, legend)
    shown = pd.concat([scores, rows[~rows["quantity"].isin(list(HEAD_COLOURS))]])
    model = scores["model"].iloc[0]
    losses = rows[rows["model"] == model].set_index("quantity")["value"]
    copying = say("copying_heads.finding", model=plotter.name(model), **losses[["first_loss", "second_loss"]])
    finding = say.sentences(copying, _left_out(result, "heads", plotter))
    return Drawing(figure, shown[["model", "quantity", "layer", "head", "value", "low", "high"]], finding)


def _draw_heads(ax: Axes, scores: pd.DataFrame) -> None:
    """A cell for each head, coloured by its higher score. A layer that wasn't recorded stays grey."""
    image = np.full((scores["layer"].max() + 1, scores["head"].max() + 1, 3), 0.85)
    for row in scores.sort_values("value").drop_duplicates(["layer", "head"], keep="last").to_dict("records"):
        colour = np.array(colors.to_rgb(HEAD_COLOURS[row["quantity"]]))
        image[row["layer"], row["head"]] = 1 - row["value"] * (1 - colour)
        if row["value"] > CLEAR:
            ink = "white" if row["quantity"] == "induction" else INK
            percent = f"{100 * row['value']:.0f}"
            ax.text(row["head"], row["layer"], percent, ha="center", va="center_baseline", color=ink, size="x-small")
    ax.imshow(image.clip(0, 1), aspect="auto", origin="lower", interpolation="none")
    ax.grid(visible=False)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(13, integer=True))
    ax.yaxis.set_major_locator(ticker.MaxNLocator(16, integer=True))


@chart("probe", "measured", f"{CODE}:first_token", studies=("first_token",))
def first_token(result: Result, plotter: Plotter) -> Drawing | None:
    say, rows = plotter.say, _values(result, "first_token")
    if rows.empty:
        return None
    even = {tokens: float(np.mean(1 / np.arange(2, tokens + 1))) for tokens in rows["tokens"].unique()}
    rows = rows.assign(even=rows["tokens"].map(even))
    figure, (ax,) = plotter.panels()
    legend = _lines_by_layer(ax, rows, plotter)
    for share in even.values():
        legend[say("first_token.even")] = ax.axhline(share, color=GREY, linestyle="--")
    ax.set(ylabel=say("first_token.share"), ylim=(0, 1))
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    plotter.legend(figure, legend)
    overall = rows[rows["layer"].isna()]
    shares = [say("first_token.model", name=plotter.name(row["model"]), **row) for row in overall.to_dict("records")]
    measured = say("first_token.finding", shares=say.listing(shares), even=overall["even"].max())
    finding = say.sentences(measured, _left_out(result, "first_token", plotter))
    return Drawing(figure, rows[["model", "layer", "value", "low", "high", "even"]], finding)


@chart("probe", "measured", "qwen3/model.py:RMSNorm.forward", studies=("largest",))
def largest_numbers(result: Result, plotter: Plotter) -> Drawing | None:
    say, rows = plotter.say, _values(result, "largest")
    if rows.empty:
        return None
    logits, activations, medians = (rows[rows["quantity"] == q] for q in ("logit", "activation", "median_activation"))
    figure, (scores, stream) = plotter.panels(2)
    legend = _lines_by_layer(stream, activations, plotter)
    _lines_by_layer(stream, medians, plotter, linestyle=":", marker="")
    legend[say("largest_numbers.median")] = stream.plot([], [], color=INK, linestyle=":")[0]
    legend[say("largest_numbers.limit")] = stream.axhline(LARGEST_SQUARABLE, color=GREY, linestyle="--")
    stream.set_title(say("largest_numbers.activation"))
    log_axis(stream, "y")
    _lines_by_layer(scores, logits, plotter)
    scores.set_title(say("largest_numbers.logit"))
    scores.set_ylim(bottom=0)
    plotter.legend(figure, legend)

    table = rows.pivot_table("value", ["model", "layer"], "quantity", sort=False).rename_axis(columns=None)
    table["position"] = activations.set_index(["model", "layer"])["position"]
    table = table.reset_index()
    sentences = []
    if not logits.empty:
        top = logits.sort_values("value").to_dict("records")[-1]
        facts = result.settings["models"]
        normed = [plotter.name(name) for name in logits["model"].unique() if facts[name]["config"]["qk_norm"] != "none"]
        sentences.append(say("largest_numbers.scores", name=plotter.name(top["model"]), size=number(top["value"])))
        sentences.append(say("largest_numbers.normed" if normed else "largest_numbers.none", names=say.listing(normed)))
    top = table.sort_values("activation").to_dict("records")[-1]
    sizes = {"size": number(top["activation"]), "median": number(top["median_activation"])}
    sentences.append(say("largest_numbers.stream", name=plotter.name(top["model"]), **sizes))
    return Drawing(figure, table, say.sentences(*sentences, _left_out(result, "largest", plotter)))


@chart("probe", "measured", "qwen3/model.py:SwiGLU.forward", studies=("gate",))
def gates(result: Result, plotter: Plotter) -> Drawing | None:
    say, rows = plotter.say, _values(result, "gate")
    if rows.empty:
        return None
    overall = rows[rows["layer"].isna()]
    figure, axes = plotter.panels(1 if plotter.on_slide else 2)
    if not plotter.on_slide:
        _draw_spread(axes[0], result.tables["gates"], plotter)
    shares = axes[-1]
    table = overall.pivot_table("value", "quantity", "model", sort=False)
    bars = plotter.bars_by_model(shares, table.rename(index=lambda name: say(f"gates.{name}")), "{:.0%}".format)
    shares.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    shares.set_xticks([0, 0.5, 1])
    ffns = {model: result.settings["models"][model]["config"]["ffn"] for model in table}
    names = {model: f"{plotter.name(model)} ({FFN_NAMES.get(ffn, say.term(ffn))})" for model, ffn in ffns.items()}
    plotter.legend(figure, dict(zip(names.values(), bars.values(), strict=True)))
    clauses = say.clauses(say("gates.model", name=names[model], **table[model]) for model in table)
    finding = say.sentences(say("gates.finding", models=clauses), _left_out(result, "gate", plotter))
    histogram = result.tables["gates"][["model", "h", "share"]].rename(columns={"share": "value"})
    data = pd.concat([overall[["model", "quantity", "value", "low", "high"]], histogram.assign(quantity="units")])
    return Drawing(figure, data, finding)


def _draw_spread(ax: Axes, histogram: pd.DataFrame, plotter: Plotter) -> None:
    say = plotter.say
    for model, own in histogram.groupby("model", sort=False):
        ax.plot(own["h"], own["share"], color=plotter.colour(str(model)), drawstyle="steps-mid")
    ax.axvspan(0, histogram["h"].max(), color=GREY, alpha=0.12, linewidth=0)
    ax.text(0.75, 0.95, say("gates.is_open"), transform=ax.transAxes, ha="center", va="top")
    ax.set(xlabel=say("gates.h"), ylabel=say("gates.units"), ylim=(0, None))
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def _values(result: Result, study: str) -> pd.DataFrame:
    """The study's rows that have a value. A column that no row of this run needed is there too, empty."""
    rows = result.rows.reindex(columns=list(PROBE.columns))
    return rows[(rows["study"] == study) & rows["value"].notna()]


def _left_out(result: Result, study: str, plotter: Plotter) -> str:
    rows = result.rows.reindex(columns=["model", "study", "note"])
    models = rows.loc[(rows["study"] == study) & rows["note"].notna(), "model"].unique()
    return plotter.say("insides.left_out", models=plotter.say.listing(map(plotter.name, models))) if len(models) else ""


def _lines_by_layer(ax: Axes, rows: pd.DataFrame, plotter: Plotter, **style: Any) -> dict[str, Any]:
    """A line for each model, with its interval as a band. Returns the legend's entries."""
    legend = {}
    for model, own in rows.dropna(subset="layer").groupby("model", sort=False):
        colour = plotter.colour(str(model))
        (line,) = ax.plot(own["layer"], own["value"], color=colour, **{"marker": "o", "markersize": 4, **style})
        ax.fill_between(own["layer"], own["low"], own["high"], color=colour, alpha=0.2, linewidth=0)
        legend[plotter.name(str(model))] = line
    ax.set_xlabel(plotter.say("insides.layer"))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    return legend
