"""What forgetting costs: each mixer's recall, against the pairs to remember and against the bytes in its cache."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import COLOURS, GREY, INK, Drawing, Plotter, log_axis
from experiments.render.words import Words, size

KIB = 2**10
NEARLY_ALL = 0.99
KEEP_EVERY_TOKEN = ("MHA", "GQA", "MQA", "MLA")
SEED: dict[str, Any] = {"marker": "_", "linestyle": "none", "markersize": 11, "alpha": 0.6}
NOT_CONVERGED: dict[str, Any] = {"marker": "x", "linestyle": "none"}
LOOKS: dict[str, dict[str, Any]] = {
    "MHA": {"color": COLOURS[0], "marker": "o"},
    "GQA": {"color": COLOURS[1], "marker": "s"},
    "MQA": {"color": COLOURS[4], "marker": "v"},
    "MLA": {"color": COLOURS[3], "marker": "^"},
    "window": {"color": COLOURS[5], "marker": "D", "linestyle": "--"},
    "DeltaNet": {"color": INK, "marker": "o", "linestyle": ":"},
    "hybrid": {"color": COLOURS[2], "marker": "P", "linestyle": "-."},
}


@chart("study_recall", "measured", "qwen3/beyond/deltanet.py:recurrent")
def recall(result: Result, plotter: Plotter) -> Drawing:
    say = plotter.say
    rows = result.rows.assign(kib=result.rows["cache_bytes"] / KIB)
    # A run that hasn't converged shows how hard a mixer is to train, and not how much it can hold.
    converged = rows[rows["converged"] == 1]
    failed = rows[rows["converged"] == 0]
    means = converged.groupby(["mixer", "pairs"], sort=False)[["accuracy", "cache_bytes", "kib"]].mean().reset_index()
    most = int(rows["pairs"].max())

    figure, (by_pairs, by_bytes) = plotter.panels(2, share_y=True)
    legend = {}
    for mixer in rows["mixer"].unique():
        look = LOOKS[mixer]
        line, seeds, left_out = (table[table["mixer"] == mixer] for table in (means, converged, failed))
        by_pairs.plot(line["pairs"], line["accuracy"], **look, markersize=5)
        for table, marks in ((seeds, SEED), (left_out, NOT_CONVERGED)):
            by_pairs.plot(table["pairs"], table["accuracy"], **marks, color=look["color"])
            longest = table[table["pairs"] == most]
            by_bytes.plot(longest["kib"], longest["accuracy"], **marks, color=look["color"])
        last = line[line["pairs"] == most]
        by_bytes.plot(last["kib"], last["accuracy"], **look, markersize=11, markeredgecolor="white", zorder=3)
        if len(last):
            _label(by_bytes, mixer, seeds[seeds["pairs"] == most], say)
        legend[_name(mixer, result, say)] = Line2D([], [], **look)
    for ax in (by_pairs, by_bytes):
        legend[say("recall.guess")] = ax.axhline(1 / result.settings["values"], color=GREY, linewidth=1)
        ax.set_ylim(0, 1.05)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    log_axis(by_pairs, "x", rows["pairs"].unique().tolist())
    log_axis(by_bytes, "x")
    by_bytes.margins(x=0.1)
    by_pairs.set(xlabel=say("recall.pairs"), ylabel=say("recall.accuracy"), title=say("recall.by_pairs"))
    by_bytes.set(xlabel=say("recall.bytes"), title=say("recall.by_bytes", pairs=most))
    plotter.legend(figure, legend)

    finding = say.sentences(_recalled(means, result, say), *_limits(result, say))
    columns = ["mixer", "pairs", "seed", "lr", "status", "cache_bytes", "accuracy", "parameters"]
    of_gqa = means["pairs"].map(means[means["mixer"] == "GQA"].set_index("pairs")["cache_bytes"])
    derived = means[["mixer", "pairs"]].assign(mean_accuracy=means["accuracy"], gqa_share=means["cache_bytes"] / of_gqa)
    return Drawing(figure, rows[columns].merge(derived, how="left"), finding)


def _label(ax: Axes, mixer: str, seeds: pd.DataFrame, say: Words) -> None:
    """Upright, since most marks stand side by side at the top, and clear of every seed's dash."""
    if seeds["accuracy"].mean() > 0.5:
        height, offset, edge = seeds["accuracy"].min(), (0, -10), "top"
    else:
        height, offset, edge = seeds["accuracy"].max(), (0, 10), "bottom"
    point = (seeds["kib"].mean(), height)
    name = say("recall.name_hybrid") if mixer == "hybrid" else say.term(mixer)
    ax.annotate(
        name, point, offset, textcoords="offset points", rotation=90, ha="center", va=edge, color=LOOKS[mixer]["color"]
    )


def _name(mixer: str, result: Result, say: Words) -> str:
    if mixer in KEEP_EVERY_TOKEN:
        return mixer
    return say(f"recall.name_{mixer}", window=result.settings["window"])


def _recalled(means: pd.DataFrame, result: Result, say: Words) -> str:
    if means.empty:
        return ""
    pairs = means["pairs"].max()
    longest = means[means["pairs"] == pairs]
    longest = longest.assign(name=[_name(mixer, result, say) for mixer in longest["mixer"]])
    recalls_all = longest["accuracy"] >= NEARLY_ALL
    sentences = [say("recall.finding", pairs=pairs)]
    if recalls_all.any():
        sentences.append(say("recall.nearly_all", names=say.series(longest["name"][recalls_all])))
    for row in longest[~recalls_all].to_dict("records"):
        sentences.append(
            say("recall.mixer", name=row["name"], accuracy=row["accuracy"], cache=size(row["cache_bytes"]))
        )
    return say.sentences(*sentences)


def _limits(result: Result, say: Words) -> list[str]:
    runs = result.rows.drop_duplicates(["mixer", "seed"])
    found = [say("recall.scale", parameters=int(runs["parameters"].max()))]
    counts = [
        f"{_name(str(mixer), result, say)} {(own['converged'] == 0).sum()}/{len(own)}"
        for mixer, own in runs.groupby("mixer", sort=False)
        if not own["converged"].all()
    ]
    if counts:
        found.append(say("recall.not_converged", counts=say.listing(counts)))
    return found
