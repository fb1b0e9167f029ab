"""What decoding several texts at once gains."""

import pandas as pd
from matplotlib.lines import Line2D

from experiments.harness.results import Result
from experiments.latency import summary
from experiments.latency.drawing import (
    TIMES,
    absent,
    as_multiples,
    curve,
    fastest_path,
    per_second,
    timed_with,
    with_kernels,
)
from experiments.render.chart import chart
from experiments.render.plotter import GREY, LINES, Drawing, Plotter, log_axis
from experiments.render.words import number


@chart("latency", "timed", studies=("decode",))
def batching(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, summary.study(result, "decode")
    table = fastest_path(table[table["variant"].notna()])
    timed = per_second(table, table["batch"]).query("status == 'ok'")
    if timed["batch"].nunique() < 2:
        return None
    models = list(timed["model"].unique())
    figure, axes = plotter.panels(len(models), height=3)
    batches = sorted(timed["batch"].unique())
    for ax, name in zip(axes, models, strict=True):
        own = timed[timed["model"] == name]
        for batch, line in own.groupby("batch"):
            curve(ax, line["context"], line, plotter.colour(name), batches.index(batch))
        log_axis(ax, "x", own["context"].unique())
        ax.tick_params(axis="x", labelrotation=45 if len(models) > 2 and not plotter.narrow else 0)
        ax.set(title=plotter.wrap(plotter.name(name)), xlabel=say("axis.context"))
        ax.set_ylim(0, 1.05 * timed["high"].max())  # one scale, or a gap between the models would look like none
        ax.set_ylabel(say("batching.axis") if plotter.narrow or ax is axes[0] else "")
    keys = {
        say("batching.batch", batch=int(b)): Line2D([], [], color=GREY, **LINES[i % len(LINES)])
        for i, b in enumerate(batches)
    }
    plotter.legend(figure, keys)
    data = with_kernels(table, ["model", "variant", "context", "batch", *TIMES]).assign(tokens_per_second=timed["mid"])
    is_smallest = timed["batch"] == timed.groupby("model")["batch"].transform("min")
    data = data.join(as_multiples(timed, is_smallest, ["model", "context"]))
    finding = say.sentences(
        _batch_gain(timed.join(data["speed_up"]), plotter), timed_with(timed, say), absent(table, plotter)
    )
    return Drawing(figure, data, finding)


def _batch_gain(timed: pd.DataFrame, plotter: Plotter) -> str:
    """For the model with the most to read, at the largest of the batches that reached the most contexts."""
    say = plotter.say
    compared = timed.dropna(subset="speed_up")
    if compared.empty:
        return ""
    model = compared.loc[compared["bytes"].idxmax(), "model"]
    own = compared[compared["model"] == model]
    small = timed.loc[timed["model"] == model, "batch"].min()
    large = own["batch"].mode().max()
    rows = own[own["batch"] == large].sort_values("context").to_dict("records")
    ends = [rows[0], rows[-1]] if len(rows) > 1 else rows  # the shortest context, and the longest
    gains = say.clauses(say("batching.gain", times=number(row["speed_up"]), context=row["context"]) for row in ends)
    finding = say("batching.finding", model=plotter.name(model), small=small, large=large, gains=gains)
    return say.sentences(finding, say("batching.fades") if ends[-1]["speed_up"] < ends[0]["speed_up"] else "")
