"""One part at a time: what it does to the speed, and to the numbers."""

from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from experiments.analysis import statistics
from experiments.catalog.declaration import BASELINE
from experiments.harness.results import Result
from experiments.latency import summary
from experiments.latency.drawing import TIMES, curve, milliseconds, timed_with, with_kernels
from experiments.latency.figures import CLEAR_GAP
from experiments.render.chart import chart
from experiments.render.plotter import GREY, KIND_LOOKS, LINES, Drawing, Plotter, log_axis
from experiments.render.words import Words, number, size

SPEED_UP = ["paired_speed_up", "paired_speed_up_low", "paired_speed_up_high"]


def _with_interval(ratio: dict[str, float]) -> str:
    return "{mid:.2f} [{low:.2f}, {high:.2f}]".format(**ratio)


@chart("latency", "timed", "common/fused_attention.py:attend_by_group", studies=("kv_heads",))
def kv_heads(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, milliseconds(summary.study(result, "kv_heads").query("status == 'ok'"))
    if table["kv_heads"].nunique() < 2:
        return None
    model, context, batch = table.iloc[0][["model", "context", "batch"]]
    figure, (ax,) = plotter.panels()
    legend = {}
    shown = table[table["variant"].isin(_two_ways(set(table["variant"])))] if plotter.on_slide else table
    for line, (variant, own) in enumerate(shown.groupby("variant", sort=False)):
        curve(ax, own["kv_heads"], own, plotter.colour(model), line)
        legend[say(f"kv_heads.{variant}")] = Line2D([], [], color=plotter.colour(model), **LINES[line])
    log_axis(ax, "x", table["kv_heads"].unique())
    ax.invert_xaxis()
    title = say("kv_heads.panel", model=plotter.name(model), context=int(context), batch=int(batch))
    ax.set(title=plotter.wrap(title, 60), xlabel=say("kv_heads.axis"), ylabel=say("axis.ms_per_step"), ylim=(0, None))
    plotter.legend(figure, legend)
    rows = summary.timed_rows(result, "kv_heads")
    data = with_kernels(table, ["model", "variant", "kv_heads", "context", "batch", *TIMES, "bound"])
    most = rows[rows["kv_heads"] == rows["kv_heads"].max()]
    data = data.merge(_paired(rows.drop(most.index), most, ["variant", "kv_heads"], "variant"), how="left")
    way, copied = _two_ways(set(data["variant"]))
    uncopied = data["kv_heads"].map(data[data["variant"] == way].set_index("kv_heads")["ms"])
    data["times_uncopied"] = (data["ms"] / uncopied).where(data["variant"] == copied)
    sentences = _kv_heads_finding(data, table, say)
    cost = _cost_of_the_copy(data, say)
    point = [*sentences[:1], cost] if cost else sentences[:2]
    return Drawing(figure, data, say.sentences(*sentences, cost), say.sentences(*point))


def _cost_of_the_copy(data: pd.DataFrame, say: Words) -> str:
    """With the fewest KV heads, if it is large."""
    times = data.loc[data["kv_heads"] == data["kv_heads"].min(), "times_uncopied"].max()
    return say("kv_heads.copy_costs", times=number(times)) if times > CLEAR_GAP else ""


def _two_ways(timed: set[str]) -> tuple[str, str]:
    """Without a copy of K and V, and with one. On a GPU, only the accelerated two leave the overhead out."""
    return ("fast", "fast_copied") if {"fast", "fast_copied"} <= timed else ("grouped", "copied")


def _paired(rows: pd.DataFrame, bases: pd.DataFrame, keys: list[str], shared: str) -> pd.DataFrame:
    """For each group of `rows`, its speed over that of the base that has the same `shared` value, round by round."""
    found = [
        [*place, *statistics.ratio(bases[bases[shared] == own[shared].iloc[0]], own).values()]
        for place, own in rows.groupby(keys, sort=False)
    ]
    return pd.DataFrame(found, columns=[*keys, *SPEED_UP])


def _kv_heads_finding(data: pd.DataFrame, steps: pd.DataFrame, say: Words) -> list[str]:
    most = int(data["kv_heads"].max())
    fewest = int(data["kv_heads"].min())
    at_fewest = data[data["kv_heads"] == fewest].set_index("variant")[SPEED_UP].dropna()
    gains = at_fewest.set_axis(statistics.MIDDLE, axis="columns").to_dict("index")
    if not gains:
        return []
    way, copied = _two_ways(set(gains))
    in_graphs = way == "fast"
    if way not in gains:
        way = next(iter(gains))
    gain = gains[way]
    key = "kv_heads.faster" if gain["low"] > 1 else "kv_heads.no_gain"
    sentences = [say(key, most=most, fewest=fewest, times=_with_interval(gain), way=say(f"kv_heads.{way}"))]
    if way != copied and copied in gains:
        if gains[copied]["high"] < gain["low"]:
            key = "kv_heads.copy_loses"
        else:
            key = "kv_heads.copy_alike" if gains[copied]["low"] > 1 else "kv_heads.copy_unclear"
        sentences.append(say(key, times=_with_interval(gains[copied])))
    waiting = steps[(steps["kv_heads"] == fewest) & steps["waits_for_launches"]].set_index("variant")["kernels"]
    if gain["low"] <= 1 and way in waiting:
        sentences.append(say("kv_heads.launches", kernels=waiting[way]))
    if in_graphs and "grouped" in gains:
        is_hidden = gains["grouped"]["high"] < gain["low"] and "grouped" in waiting
        key = "kv_heads.eager_hides" if is_hidden else "kv_heads.eager_alike"
        sentences.append(say(key, times=_with_interval(gains["grouped"]), kernels=waiting.get("grouped")))
    return sentences


@chart("latency", "timed", "qwen3/beyond/window.py:WindowAttention.forward", studies=("kinds",))
def kinds_time(result: Result, plotter: Plotter) -> Drawing | None:
    say = plotter.say
    table = milliseconds(summary.study(result, "kinds").query("status == 'ok'"))
    if table["context"].nunique() < 2:
        return None
    model = table["model"].iloc[0]
    figure, (ax,) = plotter.panels()
    legend = {}
    for kind, own in table.groupby("variant", sort=False):
        look: dict[str, Any] = KIND_LOOKS.get(str(kind), {"color": plotter.colour(model)})
        (legend[say(f"cache_kinds.kind_{kind}")],) = ax.plot(own["context"], own["mid"], marker="o", **look)
        ax.vlines(own["context"], own["low"], own["high"], color=look["color"], linewidth=1.2)
    ax.xaxis.set_major_formatter("{x:,.0f}")
    title = say("kinds_time.panel", model=plotter.name(model))
    ax.set(title=plotter.wrap(title, 60), xlabel=say("axis.context"), ylabel=say("axis.ms_per_token"), ylim=(0, None))
    plotter.legend(figure, legend)
    rows = summary.timed_rows(result, "kinds")
    data = table[["model", "variant", "context", *TIMES]].merge(_against_full(rows), how="left")
    return Drawing(figure, data, say.sentences(_kinds_finding(data, say), timed_with(table, say)))


def _against_full(rows: pd.DataFrame) -> pd.DataFrame:
    """Each kind's time (round by round), bytes and FLOPs, as shares of full attention's at the same context."""
    found = []
    for (kind, context), own in rows[rows["role"] != BASELINE].groupby(["variant", "context"], sort=False):
        full = rows[(rows["role"] == BASELINE) & (rows["context"] == context)]
        work = [own[column].max() / full[column].max() for column in ("bytes", "flops")]
        found.append([kind, context, *statistics.ratio(own, full).values(), *work])
    shares = ["time_share", "time_share_low", "time_share_high", "reading_share", "times_flops"]
    return pd.DataFrame(found, columns=["variant", "context", *shares])


def _kinds_finding(data: pd.DataFrame, say: Words) -> str:
    """Each kind against full attention, at the longest context at which they were compared."""
    compared = data.dropna(subset="time_share")
    if compared.empty:
        return ""
    context = compared["context"].max()
    rows = compared[compared["context"] == context].to_dict("records")
    rows = [row | {"kind": say(f"cache_kinds.kind_{row['variant']}")} for row in rows]
    kinds = say.clauses(say("kinds_time.kind", **row) for row in rows)
    trades = [say("kinds_time.trade", **row) for row in rows if row["times_flops"] > 1 > row["reading_share"]]
    return say.sentences(say("kinds_time.finding", context=context, kinds=kinds), *trades)


@chart("latency", "timed", "qwen3/model.py:GroupedQueryAttention.share_heads", studies=("sharing",))
def sharing(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, milliseconds(summary.study(result, "sharing").query("status == 'ok'"))
    if table.empty:
        return None
    figure, (time, memory) = plotter.panels(2, height=2.4, share_y=True)
    plotter.bars(time, range(len(table)), table, [number(ms) for ms in table["ms"]], GREY)
    plotter.bars(
        memory,
        range(len(table)),
        (table["extra_bytes"] / 2**20).to_frame("mid"),
        [size(n) for n in table["extra_bytes"]],
        GREY,
    )
    for ax, label in ((time, say("axis.ms")), (memory, say("sharing.axis"))):
        plotter.rows(ax, [say.term(name) for name in table["variant"]])
        ax.set_xlabel(label)
    data = table[["variant", "context", *TIMES, "extra_bytes"]]
    data = data.assign(time_share=table["ms"] / table.set_index("variant")["ms"]["repeat_interleave"])
    ways = data.set_index("variant")
    extra = ways["extra_bytes"].map(size)
    finding = say(
        "sharing.finding",
        copied=extra["repeat_interleave"],
        reshaped=extra["expand + reshape"],
        grouped=extra["grouped"],
        share=ways["time_share"]["grouped"],
    )
    return Drawing(figure, data, finding)


@chart("latency", "timed", "gpt2/model.py:LayerNorm.forward", studies=("kernels",))
def kernels(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, summary.kernel_ratios(result)
    if table.empty:
        return None
    table = table.sort_values("kind", kind="stable", ascending=False)
    figure, (ax,) = plotter.panels(height=1.2 + 0.6 * len(table))
    plotter.dots(ax, [""] * len(table), table, 1)
    labels = [
        say("kernels.row", kind=say.term(t.kind), part=t.part, against=t.against, tokens=t.tokens)
        for t in table.itertuples()
    ]
    ax.set_yticklabels(labels, fontsize="small")
    ax.set_xlabel(say("kernels.axis"))
    sentences = [kernel_finding(own, say) for _, own in table.groupby("part")]
    return Drawing(figure, table, say.sentences(*sentences))


def kernel_finding(table: pd.DataFrame, say: Words) -> str:
    """`table` has one part's ratios of times."""
    part = table["part"].iloc[0]
    ratios = {"low": table["mid"].min(), "high": table["mid"].max()}
    clear = set(table["verdict"]) & {"faster", "slower"}
    key = "depends" if len(clear) == 2 else next(iter(clear), "alike")
    measured = say("kernels.finding", part=part, against=table["against"].iloc[0], **ratios)
    return say.sentences(measured, say(f"kernels.{key}", part=part))


@chart("latency", "timed", "qwen3/model.py:GroupedQueryAttention.forward", studies=("swaps",))
def swaps(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, summary.swap_ratios(result)
    if table.empty:
        return None
    figure, (ax,) = plotter.panels()
    plotter.dots(ax, list(table["variant"]), 100 * (table[statistics.MIDDLE] - 1), 0)
    ax.set_xlabel(say("swaps.axis", context=table["context"].max()))
    steps = summary.timed_rows(result, "swaps")
    caveat = say("swaps.eager") if (steps["path"] == "eager").all() else timed_with(steps, say)
    data = table.assign(time_change=table["mid"] - 1)
    is_clear = data["verdict"].isin(["faster", "slower"])
    sentences = [
        say(f"swaps.{row['verdict']}", part=row["variant"], change=abs(row["time_change"]))
        for row in data[is_clear].to_dict("records")
    ]
    if not is_clear.all():
        sentences.append(say("swaps.alike", parts=say.series(data["variant"][~is_clear])))
    return Drawing(figure, data, say.sentences(*sentences, caveat))
