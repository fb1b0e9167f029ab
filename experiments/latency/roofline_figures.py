"""What a pass waits for: memory, arithmetic, or neither."""

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from experiments.harness.results import Result
from experiments.latency import summary
from experiments.latency.drawing import fastest_path, paths, timed_with, with_kernels
from experiments.render.chart import chart
from experiments.render.plotter import GREY, INK, Drawing, Plotter, log_axis
from experiments.render.words import Words, number

BOUND_MARKERS = {"memory": "o", "compute": "^", "overhead": "X", "above ceiling": "*"}


@chart("latency", "timed", "common/costs.py:forward_flops", studies=("ceilings", "prefill", "decode"))
def roofline(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, summary.latency(result)
    table = table[
        table["study"].isin(["prefill", "decode"]) & (table["bound"] != "") & (table["variant"] != "no_cache")
    ]
    if table.empty:
        return None
    on_a_card = table["kernels"].notna().any()  # where eager decode is a lesson of its own
    table = table if on_a_card else fastest_path(table)
    table = table.assign(intensity=table["flops"] / table["bytes"], gflops=table["flops"] / table["ms"] / 1e6)
    bandwidth, rate = (ceiling / 1e9 for ceiling in summary.ceilings(result))
    figure, (ax,) = plotter.panels()
    x = np.array(
        [
            min(table["intensity"].min(), rate / bandwidth) / 2,
            rate / bandwidth,
            max(table["intensity"].max(), rate / bandwidth) * 2,
        ]
    )
    ax.plot(x, np.minimum(x * bandwidth, rate), color=INK)
    limits = [say("roofline.bandwidth", bandwidth=number(bandwidth)), say("roofline.rate", rate=number(rate))]
    ax.text(0.98, 0.04, "\n".join(limits), transform=ax.transAxes, ha="right", fontsize="small")
    for t in table.itertuples():
        face = plotter.colour(t.model) if t.study == "decode" else "none"
        ax.plot(
            t.intensity,
            t.gflops,
            BOUND_MARKERS[t.bound],
            color=plotter.colour(t.model),
            markerfacecolor=face,
            markersize=9,
        )
    ax.set(xlabel=say("roofline.x"), ylabel="GFLOP/s")
    log_axis(ax, "x")
    log_axis(ax, "y")
    keys = {
        say.term(bound): Line2D([], [], color=GREY, marker=BOUND_MARKERS[bound], ls="", markersize=9)
        for bound in table["bound"].unique()
    }
    plotter.legend(figure, plotter.model_keys(table["model"]) | keys)
    sentences = _three_regimes(table, plotter) if on_a_card else _bounds_by_phase(table, say)
    if table["ceilings_apart"].any():
        sentences.append(say("roofline.apart" if table["ceilings_apart"].all() else "roofline.partly_apart"))
    shares = ["bandwidth_share", "compute_share"]
    data = with_kernels(
        table, ["study", "model", "variant", "context", "batch", "intensity", "gflops", *shares, "bound"]
    )
    typical = table.groupby(["study", "bound"])[shares].transform("median").add_prefix("typical_")
    return Drawing(figure, data.join(typical), say.sentences(*sentences))


def _bounds_by_phase(table: pd.DataFrame, say: Words) -> list[str]:
    sentences = []
    for phase, own in table.groupby("study"):
        bound = own["bound"].mode()[0]
        typical = own.loc[own["bound"] == bound, ["bandwidth_share", "compute_share"]].median()
        shares = {"bandwidth": typical["bandwidth_share"], "compute": typical["compute_share"]}
        sentences.append(say(f"roofline.{bound}", phase=say(f"roofline.{phase}"), **shares))
        if phase == "decode":
            sentences += [_what_batches_change(own, say), timed_with(own, say)]
            if bound == "overhead" and (own["path"] == "eager").all():
                sentences.append(say("roofline.unaccelerated"))
    return sentences


def _what_batches_change(steps: pd.DataFrame, say: Words) -> str:
    largest = steps[steps["batch"] == steps["batch"].max()]
    if len(largest) == len(steps) or not (largest["bound"] == "compute").any():
        return ""
    return say("roofline.batches", batch=int(steps["batch"].max()))


def _three_regimes(table: pd.DataFrame, plotter: Plotter) -> list[str]:
    """On a card the size decides what a phase waits for, so each regime is told by its clearest point."""
    say = plotter.say
    is_memory = table["bandwidth_share"] >= table["compute_share"]
    at_a_ceiling = table["bound"] != "overhead"
    waiting = table[table["waits_for_launches"] & (table["variant"] == "eager")]
    clearest_last = {
        "launches": waiting.sort_values(["kernels", "bytes"], ascending=[True, False]),
        "memory": table[at_a_ceiling & is_memory].sort_values("bandwidth_share"),
        "compute": table[at_a_ceiling & ~is_memory].sort_values("compute_share"),
    }
    sentences = []
    for regime, points in clearest_last.items():
        if points.empty:
            sentences.append(say(f"regime.no_{regime}"))
            continue
        point = points.iloc[-1]
        work = (
            say("regime.prefill") if point["study"] == "prefill" else say("regime.decode", path=paths(points[-1:], say))
        )
        where = say("regime.where", model=plotter.name(point["model"]), work=work, **point[["context", "batch"]])
        sentences.append(say(f"regime.{regime}", where=where, **point[["kernels", "bandwidth_share", "compute_share"]]))
    return sentences
