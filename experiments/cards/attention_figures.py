"""Attention's time on a card as the KV heads fall, from published measurements."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from experiments.cards.attention import IN_PLACE, SETTING
from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import Drawing, Plotter, variant_look

GQA_HEADS = 8  # as in Qwen3-8B, which also has 32 query heads


@chart("cards", "published")
def card_attention(result: Result, plotter: Plotter) -> Drawing | None:
    if "attention" not in result.tables:
        return None
    say = plotter.say
    times = _with_shares(result.tables["attention"])
    figure, axes = plotter.panels(times["batch"].nunique(), height=3.2, share_y=True)
    for ax, (batch, own) in zip(axes, times.groupby("batch"), strict=True):
        _lines(ax, own, plotter)
        ax.set_title(say("card_attention.batch", batch=batch))
        ax.set_xlabel(say("column.kv_heads"))
    for ax in axes if plotter.narrow else axes[:1]:
        ax.set_ylabel(say("card_attention.axis"))
    axes[0 if plotter.narrow else -1].legend(frameon=False)  # on a phone, in the panel that is read first
    return Drawing(figure, times, say("card_attention.finding", **_quoted(times)))


def _with_shares(published: pd.DataFrame) -> pd.DataFrame:
    """Each time as a share of MHA's on the same card, and the median of that share over the cards."""
    times = published[published["kernel"] == IN_PLACE].sort_values("kv_heads", ascending=False)
    times["share"] = times["layer_us"] / times.groupby(SETTING)["layer_us"].transform("first")
    times["median_share"] = times.groupby(["batch", "context", "kv_heads"])["share"].transform("median")
    return times.sort_values(["batch", "context", "card"], kind="stable").drop(columns=["kernel", "cell"])


def _lines(ax: Axes, times: pd.DataFrame, plotter: Plotter) -> None:
    """One for each context."""
    shares = times.pivot_table("median_share", "kv_heads", "context")
    for index, context in enumerate(shares):
        look = variant_look(index)
        look.update(markersize=6)
        ax.plot(shares[context], label=plotter.say("card_attention.context", context=context), **look)
    ax.set_xscale("log")
    ax.invert_xaxis()
    ax.minorticks_off()
    ax.set_xticks(shares.index, map(str, shares.index))
    ax.set(ylim=(0, 1.06), yticks=[0, 0.25, 0.5, 0.75, 1])
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _quoted(times: pd.DataFrame) -> dict[str, float]:
    shares = times[times["kv_heads"] == GQA_HEADS].pivot_table("median_share", "context", "batch")
    short, long, batch = shares.index.min(), shares.index.max(), shares.columns.max()
    return {
        "mha": times["kv_heads"].max(),
        "gqa": GQA_HEADS,
        "short": short,
        "long": long,
        "batch": batch,
        "one_short": shares[1][short],
        "many_short": shares[batch][short],
        "one_long": shares[1][long],
    }
