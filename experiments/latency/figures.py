"""Prefill against decode, and what the cache saves."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.harness.results import Result
from experiments.latency.drawing import (
    TIMES,
    absent,
    as_multiples,
    curve,
    milliseconds,
    paths,
    per_second,
    phase_rates,
    single_row,
    with_kernels,
)
from experiments.render.chart import chart
from experiments.render.plotter import GREY, LINES, Drawing, Plotter, log_axis
from experiments.render.words import Words, number

CLEAR_GAP = 1.5  # between two times


def _lines_by_model(ax: Axes, table: pd.DataFrame, variants: dict[str, str], plotter: Plotter) -> dict[str, Line2D]:
    """The colour says which model, and the line which variant. Returns the legend's entries for the variants."""
    legend, table = {}, table[table["status"] == "ok"]
    for line, (variant, label) in enumerate(variants.items()):
        for name, own in table[table["variant"] == variant].groupby("model", sort=False):
            curve(ax, own["context"], own, plotter.colour(str(name)), line)
            legend[label] = Line2D([], [], color=GREY, **LINES[line])
    log_axis(ax, "x", table["context"].unique())
    log_axis(ax, "y")
    return legend


def _slowest(table: pd.DataFrame, first: str, second: str) -> tuple[pd.Series, pd.Series] | None:
    """The two variants' rows for the model and context, of those where both ran, at which the first took longest."""
    timed = table[table["status"] == "ok"].set_index(["model", "context"], drop=False)
    a, b = (timed[timed["variant"] == variant] for variant in (first, second))
    a = a[a.index.isin(b.index)]
    if a.empty:
        return None
    place = a["ms"].idxmax()
    return a.loc[place], b.loc[place]


@chart("latency", "timed", "common/generation.py:stream", studies=("prefill", "decode"))
def prefill_decode(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, single_row(result)
    table = table[table["variant"].isin(["prefill", "eager"]) | (table["status"] != "ok")]
    if not (pair := _slowest(table, "prefill", "eager")):
        return None
    table = phase_rates(table)
    first, step = pair
    per_token = first["ms"] / (first["context"] - 1)
    gap = step["ms"] / per_token
    where = {"model": plotter.name(step["model"]), "context": int(step["context"])}
    figure = _two_bars(per_token, step, plotter) if plotter.on_slide else _both_phases(table, plotter)
    sentences = [
        say("prefill_decode.model", **where, prefill=number(per_token), decode=number(step["ms"])),
        say("prefill_decode.slower" if gap > CLEAR_GAP else "prefill_decode.alike", times=number(gap)),
        overhead_in_gap(step, say) if gap > CLEAR_GAP else "",
    ]
    data = with_kernels(table, ["model", "variant", "context", "batch", *TIMES, "bandwidth_share"])
    data = data.assign(tokens_per_second=table["mid"], ms_per_token=1e3 * table["batch"] / table["mid"])
    data = data.join(as_multiples(table, table["variant"] == "eager", ["model", "context"], "times_decode"))
    return Drawing(figure, data, say.sentences(*sentences, absent(table, plotter)), say.sentences(*sentences[1:]))


def _both_phases(table: pd.DataFrame, plotter: Plotter) -> Figure:
    say = plotter.say
    figure, (wait, rate) = plotter.panels(2)
    _lines_by_model(wait, milliseconds(table), {"prefill": ""}, plotter)
    phases = _lines_by_model(rate, table, {"prefill": say.term("prefill"), "eager": say.term("decode")}, plotter)
    wait.set(title=say("prefill_decode.wait"), xlabel=say("axis.context"), ylabel=say("axis.ms"))
    rate.set(title=say("prefill_decode.rate"), xlabel=say("axis.context"), ylabel=say("axis.tokens_per_second"))
    plotter.legend(figure, plotter.model_keys(table["model"]) | phases)
    return figure


def _two_bars(prefill_ms: float, step: pd.Series, plotter: Plotter) -> Figure:
    """One token's time in each phase, for one model and context."""
    say = plotter.say
    figure, (ax,) = plotter.panels()
    times = pd.DataFrame({"mid": [prefill_ms, step["ms"]]})
    plotter.bars(ax, range(2), times, [number(ms) for ms in times["mid"]], plotter.colour(step["model"]))
    plotter.rows(ax, [say.term("prefill"), say.term("decode")])
    title = say("prefill_decode.panel", model=plotter.name(step["model"]), context=int(step["context"]))
    ax.set(title=title, xlabel=say("axis.ms_per_token"))
    return figure


def overhead_in_gap(step: pd.Series, say: Words) -> str:
    """Where reading the weights doesn't explain a plain decode step, it doesn't explain all of the gap either."""
    if step["bound"] != "overhead":
        return ""
    if step["waits_for_launches"]:
        return say("prefill_decode.launches", kernels=step["kernels"], bandwidth=step["bandwidth_share"])
    return say("prefill_decode.overhead", bandwidth=step["bandwidth_share"])


@chart("latency", "timed", "common/cache.py:StaticLayerCache.append", studies=("prefill", "decode"))
def step_time(result: Result, plotter: Plotter) -> Drawing | None:
    say, table = plotter.say, single_row(result)
    table = table[table["variant"] != "prefill"]
    if not (pair := _slowest(table, "no_cache", "eager")):
        return None
    figure, (ax,) = plotter.panels()
    path = paths(table[table["variant"] == "fast"], say)
    variants = {variant: say(f"step_time.{variant}", path=path) for variant in ("eager", "no_cache", "fast")}
    slow, quick = pair
    shown = table
    if plotter.on_slide:
        shown = table[(table["model"] == slow["model"]) & (table["variant"] != "fast")]
    lines = _lines_by_model(ax, milliseconds(shown), variants, plotter)
    plotter.legend(figure, plotter.model_keys(shown["model"]) | lines)
    ax.set(xlabel=say("step_time.position"), ylabel=say("axis.ms_per_token"))
    gap = slow["ms"] / quick["ms"]
    where = {"model": plotter.name(slow["model"]), "context": int(slow["context"])}
    sentences = [
        say("step_time.model", **where, slow=number(slow["ms"]), quick=number(quick["ms"])),
    ]
    hidden = hidden_by_launches(table[table["model"] == slow["model"]], say)
    if gap > CLEAR_GAP:
        sentences.append(say("step_time.saves", times=number(gap)))
    elif not hidden:
        sentences.append(say("step_time.saves_little"))
    data = with_kernels(table, ["model", "variant", "context", "batch", *TIMES])
    for base, name in (("no_cache", "times_no_cache"), ("eager", "times_eager")):
        data = data.join(as_multiples(per_second(table, 1), table["variant"] == base, ["model", "context"], name))
    return Drawing(figure, data, say.sentences(*sentences, hidden, absent(table, plotter)), say.sentences(*sentences))


def hidden_by_launches(steps: pd.DataFrame, say: Words) -> str:
    """About the longest context at which one model's cache gains nothing because the card waits for launches."""
    steps = steps[steps["status"] == "ok"].set_index("context")
    slow, eager, quick = (steps[steps["variant"] == name] for name in ("no_cache", "eager", "fast"))
    gaps = (slow["ms"] / eager["ms"]).dropna()
    hidden = [context for context, gap in gaps.items() if gap <= CLEAR_GAP and eager["waits_for_launches"][context]]
    if not hidden:
        return ""
    context = max(hidden)
    step = eager.loc[context]
    sentences = [say("step_time.launches", context=context, times=number(gaps[context]), kernels=step["kernels"])]
    if context in quick.index and (gain := step["ms"] / quick["ms"][context]) > CLEAR_GAP:
        sentences.append(say("step_time.without_launches", path=paths(quick, say), times=number(gain)))
    return say.sentences(*sentences)
