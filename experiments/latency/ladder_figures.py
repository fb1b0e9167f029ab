"""Where a decode step's time goes, and what each speed-up gains."""

from typing import Any

import numpy as np
import pandas as pd

from experiments.analysis import statistics
from experiments.catalog.declaration import BASELINE, LOSSY
from experiments.harness.results import Result
from experiments.latency import summary
from experiments.latency.drawing import (
    TIMES,
    absent,
    as_multiples,
    per_second,
    with_kernels,
)
from experiments.render.chart import chart
from experiments.render.plotter import Drawing, Plotter
from experiments.render.words import Words, number

SHARE_GROUPS = {
    **dict.fromkeys(("projections", "ffn", "head"), "products"),
    **dict.fromkeys(("norms", "positions"), "small"),
    "attention": "attention",
}


@chart("latency", "timed", "common/fast/ladder.py:accelerate", studies=("ladder",))
def ladder(result: Result, plotter: Plotter) -> Drawing | None:
    say, rungs, prefill = plotter.say, summary.study(result, "ladder"), summary.study(result, "prefill")
    models = list(rungs.loc[rungs["status"] == "ok", "model"].unique())
    if not models:
        return None
    context = rungs["context"].max()
    uncached = prefill[(prefill["variant"] == "no_cache") & (prefill["context"] == context) & (prefill["batch"] == 1)]
    table = per_second(pd.concat([uncached, rungs], ignore_index=True).dropna(subset="variant"), 1.0)
    timed = set(table.loc[table["status"] == "ok", "variant"])
    order = [rung for rung in dict.fromkeys(table.sort_values("status", kind="stable")["variant"]) if rung in timed]
    if plotter.on_slide:  # the largest model, and the rungs that keep its logits
        models = [rungs.loc[rungs.loc[rungs["status"] == "ok", "bytes"].idxmax(), "model"]]
        order = [rung for rung in order if rung not in set(table.loc[table["role"] == LOSSY, "variant"])]
    figure, axes = plotter.panels(len(models), height=1.2 + 0.36 * len(order), share_y=True)
    gains = []
    for ax, name in zip(axes, models, strict=True):
        own = table[table["model"] == name].set_index("variant").reindex(order)
        idle = _idle_rungs(result, name)
        own.loc[own.index.isin(idle), statistics.MIDDLE] = np.nan  # its gain or loss could only be noise
        texts = [say("ladder.no_change") if t.Index in idle else _rung_text(t, say) for t in own.itertuples()]
        for bar, role in zip(
            plotter.bars(ax, range(len(own)), own, texts, plotter.colour(name)), own["role"], strict=True
        ):
            bar.set(**({"hatch": "//", "edgecolor": "white"} if role == LOSSY else {}))
        plotter.rows(ax, [say.term(rung) for rung in order])
        ax.set(title=plotter.wrap(plotter.name(name)), xlabel=say("axis.tokens_per_second"))
        gains.append(_ladder_gain(result, name, plotter))
    point = say("ladder.gains", gains=say.clauses(gains))
    sentences = [point]
    skipped = table[table["status"] == "skipped"].drop_duplicates(["variant", "note"])
    for t in skipped.itertuples():
        reason = say("ladder.needs_compiler") if "C++ compiler" in t.note else say.term(t.note)
        sentences.append(say("ladder.skipped", rung=say.term(t.variant), reason=reason))
    if any(map(_is_above_the_bandwidth, table.itertuples())):
        sentences.append(say("ladder.above"))
    data = with_kernels(
        table, ["model", "variant", "context", *TIMES, "bandwidth_share", "bound", "setup_seconds", "note"]
    )
    data = data.assign(tokens_per_second=table["mid"]).join(as_multiples(table, table["role"] == BASELINE, ["model"]))
    return Drawing(figure, data, say.sentences(*sentences, absent(rungs[rungs["variant"].isna()], plotter)), point)


def _idle_rungs(result: Result, model: str) -> list[str]:
    """Those that run the same operations as the rung before them: plain MHA has no copy of K and V to spare."""
    return ["grouped"] if result.settings["models"][model]["config"].get("attention") == "mha" else []


def _rung_text(rung: Any, say: Words) -> str:
    if pd.isna(rung.mid):
        return say.term("skipped")
    return f"{number(rung.mid)} *" if _is_above_the_bandwidth(rung) else number(rung.mid)


def _is_above_the_bandwidth(rung: Any) -> bool:
    """A pass with no cache can be above the other ceiling, that of arithmetic."""
    return bool(rung.bound == "above ceiling" and rung.bandwidth_share > 1)


def _ladder_gain(result: Result, model: str, plotter: Plotter) -> str:
    """The credit goes to the last exact rung that is clearly faster than the one credited before it."""
    rows = summary.timed_rows(result, "ladder")
    rows = rows[(rows["model"] == model) & (rows["role"] != LOSSY) & ~rows["variant"].isin(_idle_rungs(result, model))]
    baseline = rows[rows["role"] == BASELINE]
    best = baseline
    for _, rung in rows.groupby("variant", sort=False):
        if statistics.ratio(best, rung)["low"] > 1:
            best = rung
    if best is baseline:
        return plotter.say("ladder.no_gain", model=plotter.name(model))
    times = number(baseline["seconds"].median() / best["seconds"].median())  # as the bars show it
    return plotter.say(
        "ladder.gain", model=plotter.name(model), rung=plotter.say.term(best["variant"].iloc[0]), times=times
    )


@chart("latency", "timed", "common/decoder.py:Decoder.run", studies=("parts",))
def step_shares(result: Result, plotter: Plotter) -> Drawing | None:
    table = summary.study(result, "parts").query("status == 'ok'")
    if table.empty:
        return None
    times = table.pivot_table("ms", "variant", "model", sort=False)
    shares = 100 * times / times.sum()
    name = times.sum().idxmax()
    shown = shares[[name]] if plotter.on_slide else shares
    figure, (ax,) = plotter.panels(height=2 + shares.size / 5)
    plotter.legend(figure, plotter.bars_by_model(ax, shown, lambda share: f"{share:.0f}%"))
    ax.set_xlabel(plotter.say("step_shares.axis", context=int(table["context"].max())))
    groups = shares[name].groupby(SHARE_GROUPS).sum().to_dict()
    finding = plotter.say("step_shares.finding", model=plotter.name(name), **groups)
    data = table[["model", "variant", "context", *TIMES]].assign(group=table["variant"].map(SHARE_GROUPS))
    data["step_share"] = data["ms"] / data.groupby("model")["ms"].transform("sum")
    data["group_share"] = data.groupby(["model", "group"])["step_share"].transform("sum")
    return Drawing(figure, data, finding)
