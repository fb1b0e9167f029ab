"""Surgery on trained models: what a smaller cache costs by each method, and RMSNorm done naively and exactly."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import COLOURS, GREY, INK, Drawing, Plotter, log_axis
from experiments.render.words import number

KIB = 2**10
EXACT = 1e-4  # the largest error, as a share of the largest logit
SHRINKING = ("mean_pool", "fitted_gqa", "latent")
LOOKS: dict[str, dict[str, Any]] = {
    "original": {"color": INK, "marker": "*", "markersize": 13, "linestyle": "none"},
    "mean_pool": {"color": COLOURS[1], "marker": "s"},
    "fitted_gqa": {"color": COLOURS[4], "marker": "v"},
    "latent": {"color": COLOURS[2], "marker": "^"},
    "window": {"color": COLOURS[5], "marker": "o", "linestyle": ":"},
    "window_sinks": {"color": COLOURS[0], "marker": "o", "linestyle": "--"},
    "int8_kv": {"color": COLOURS[3], "marker": "D", "linestyle": "none"},
}
NORMS = {"original": GREY, "naive_rmsnorm": COLOURS[1], "rmsnorm": COLOURS[2]}
_RATIO = ["ratio", "ratio_low", "ratio_high"]
_PERPLEXITY = ["perplexity", "perplexity_low", "perplexity_high"]


@chart("surgery", "measured", "experiments/surgery/conversions/fitting.py:shrink", studies=("cache",))
def surgery_cache(result: Result, plotter: Plotter) -> Drawing:
    say, rows = plotter.say, _with_paired_intervals(_measured(result, LOOKS))
    models = rows["model"].unique()
    figure, axes = plotter.panels(len(models))  # no shared axis: perplexities of different tokenizers don't compare
    for ax, model in zip(axes, models, strict=True):
        own = rows[rows["model"] == model]
        _plot_against_bytes(ax, own)
        ax.set(title=plotter.name(model), xlabel=say("surgery_cache.bytes"))
        if plotter.narrow or ax is axes[0]:
            ax.set_ylabel(say("surgery_cache.perplexity"))
    for ax in axes:
        log_axis(ax, "y")
    drawn = [method for method in LOOKS if method in set(rows["method"])]
    plotter.legend(figure, {_name(method, result, plotter): Line2D([], [], **LOOKS[method]) for method in drawn})
    most_methods = rows.groupby("model", sort=False)["method"].nunique().idxmax()
    costs = _at_one_share(rows[rows["model"] == most_methods], plotter)
    finding = say.sentences(costs, say("surgery_cache.limit"))
    columns = ["model", "method", "keep", "kv_bytes_per_token", *_PERPLEXITY, *_RATIO]
    return Drawing(figure, rows[columns], finding)


def _measured(result: Result, methods: dict[str, Any]) -> pd.DataFrame:
    """The rows of these methods, for the models that have more than their original among them."""
    rows = result.rows[(result.rows["status"] == "ok") & result.rows["method"].isin(list(methods))]
    return rows[rows.duplicated("model", keep=False)]


def _with_paired_intervals(rows: pd.DataFrame) -> pd.DataFrame:
    """From the interval of the ratio to the original, in which the difficulty of each window cancels out."""
    originals = rows[rows["method"] == "original"].drop_duplicates("model").set_index("model")["perplexity"]
    original = rows["model"].map(originals)
    return rows.assign(perplexity_low=original * rows["ratio_low"], perplexity_high=original * rows["ratio_high"])


def _name(method: str, result: Result, plotter: Plotter) -> str:
    return plotter.say(f"surgery_method.{method}", sinks=result.settings["sinks"])


def _plot_against_bytes(ax: Axes, rows: pd.DataFrame) -> None:
    original = rows[rows["method"] == "original"].iloc[0]
    ax.axhline(original["perplexity"], color=GREY, linewidth=1)
    for method, own in rows.sort_values("keep").groupby("method"):
        look, kib = LOOKS[str(method)], own["kv_bytes_per_token"] / KIB
        ax.plot(kib, own["perplexity"], **look)
        ax.vlines(kib, own["perplexity_low"], own["perplexity_high"], color=look["color"], linewidth=1, alpha=0.7)
    ax.set_xlim(0, 1.06 * rows["kv_bytes_per_token"].max() / KIB)


def _at_one_share(rows: pd.DataFrame, plotter: Plotter) -> str:
    """The methods side by side, at the largest share that the most of them reach."""
    say, shrunk = plotter.say, rows[rows["method"].isin(SHRINKING)]
    if shrunk.empty:
        return ""
    keep = shrunk["keep"].mode().max()
    costs = []
    for row in shrunk[shrunk["keep"] == keep].to_dict("records"):
        times = number(row["ratio"])
        key = "surgery_cache.same" if times == "1" else "surgery_cache.times"
        costs.append(say(key, method=say(f"surgery_cache.by_{row['method']}"), times=times))
    return say("surgery_cache.model", model=plotter.name(rows["model"].iloc[0]), keep=keep, costs=say.clauses(costs))


def _is_exact(row: Any) -> bool:
    return row["logit_error"] <= EXACT * row["largest_logit"]


@chart("surgery", "measured", "experiments/surgery/conversions/norms.py:rmsnorm", studies=("norm",))
def surgery_norm(result: Result, plotter: Plotter) -> Drawing:
    say, rows = plotter.say, _measured(result, NORMS)
    models = rows["model"].unique()
    figure, axes = plotter.panels(len(models), height=2.8, share_y=True)
    sentences = []
    for ax, model in zip(axes, models, strict=True):
        own = rows[rows["model"] == model].set_index("method").reindex(list(NORMS)).dropna(subset="perplexity")
        for place, (method, row) in enumerate(own.iterrows()):
            colour = NORMS[str(method)]
            ax.hlines(place, row["perplexity_low"], row["perplexity_high"], color=colour, linewidth=2)
            ax.plot(row["perplexity"], place, "o", color=colour, markersize=10)
            point = (row["perplexity"], place)
            ax.annotate(number(row["perplexity"]), point, (0, 12), textcoords="offset points", ha="center")
        log_axis(ax, "x")
        plotter.rows(ax, [say(f"surgery_norm.{method}") for method in own.index])
        ax.set(title=plotter.name(model), xlabel=say("surgery_cache.perplexity"))
        sentences += _norm_lessons(own, plotter)
    columns = ["model", "method", *_PERPLEXITY, "logit_error", "largest_logit"]
    finding = say.sentences(*sentences, say("surgery_norm.limit"))
    return Drawing(figure, rows[columns], finding, say.sentences(*sentences))


def _norm_lessons(rows: pd.DataFrame, plotter: Plotter) -> list[str]:
    say, folded = plotter.say, rows.loc["rmsnorm"]
    key = "surgery_norm.exact" if _is_exact(folded) else "surgery_norm.inexact"
    found = [say(key, model=plotter.name(str(folded["model"])), error=folded["logit_error"])]
    if "naive_rmsnorm" in rows.index:
        before, after = (number(rows["perplexity"][method]) for method in ("original", "naive_rmsnorm"))
        found.append(say("surgery_norm.naive", before=before, after=after))
    return found
