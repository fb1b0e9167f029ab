"""What the figures of times share: their lines, their rates, and the path that a step took."""

import pandas as pd
from matplotlib.axes import Axes

from experiments.analysis import statistics
from experiments.harness.results import Result
from experiments.latency import summary
from experiments.render.plotter import LINES, Plotter
from experiments.render.words import Words

TIMES = ["status", "ms", "low_ms", "high_ms"]


def with_kernels(table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """A figure's data. Only a CUDA card has counts of kernels."""
    return table[[*columns, "kernels"] if table["kernels"].notna().any() else columns]


def curve(ax: Axes, x: pd.Series, table: pd.DataFrame, colour: str, line: int) -> None:
    ax.plot(x, table["mid"], color=colour, markersize=5, **LINES[line % len(LINES)])
    ax.vlines(x, table["low"], table["high"], color=colour, linewidth=1.2)


def milliseconds(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(mid=table["ms"], low=table["low_ms"], high=table["high_ms"])


def per_second(table: pd.DataFrame, tokens: pd.Series | float) -> pd.DataFrame:
    return table.assign(
        mid=1e3 * tokens / table["ms"], low=1e3 * tokens / table["high_ms"], high=1e3 * tokens / table["low_ms"]
    )


def phase_rates(table: pd.DataFrame) -> pd.DataFrame:
    """Tokens per second. In each row of the batch, prefill reads the whole prompt, and decode writes one token."""
    tokens = (table["context"] - 1).where(table["variant"] == "prefill", 1)
    return per_second(table, table["batch"] * tokens)


def as_multiples(rates: pd.DataFrame, is_base: pd.Series, keys: list[str], name: str = "speed_up") -> pd.DataFrame:
    """Columns for a figure's data: each rate over that of the base row with its keys. The interval pairs their ends."""
    bases = rates.loc[is_base & rates["mid"].notna(), [*keys, *statistics.MIDDLE]].drop_duplicates(keys)
    base = rates[keys].merge(bases, how="left").set_axis(rates.index).mask(is_base, axis="index")
    ends = {f"{name}_low": rates["low"] / base["high"], f"{name}_high": rates["high"] / base["low"]}
    return pd.DataFrame({name: rates["mid"] / base["mid"], **ends})


def single_row(result: Result) -> pd.DataFrame:
    """Prefill and decode, each at its smallest batch."""
    tables = [summary.study(result, name) for name in ("prefill", "decode")]
    return pd.concat([table[table["batch"] == table["batch"].min()] for table in tables], ignore_index=True)


def paths(steps: pd.DataFrame, say: Words) -> str:
    """The ways in which these decode steps ran."""
    names = steps.loc[steps["status"] == "ok", "path"].unique()
    return say.listing(say(f"path.{name}") for name in names)


def timed_with(steps: pd.DataFrame, say: Words) -> str:
    return say("path.timed", paths=paths(steps, say))


def fastest_path(table: pd.DataFrame) -> pd.DataFrame:
    """Without the eager steps of the models that were also timed accelerated."""
    table = table[table["status"] != "skipped"]
    accelerated = table.loc[table["variant"] == "fast", "model"]
    return table[(table["variant"] != "eager") | ~table["model"].isin(accelerated)]


def absent(table: pd.DataFrame, plotter: Plotter) -> str:
    """Why a line ends early: for each model and cause, the first size that has no point."""
    say = plotter.say
    missing = table[~table["status"].isin(["ok", "skipped"])].sort_values(["context", "batch"])
    sentences = []
    for row in missing.drop_duplicates(["model", "status"]).to_dict("records"):
        key = "absent.past_context" if row["status"] == "past_context" else "absent.other"
        size = {"context": row["context"], "batch": row["batch"]}
        sentences.append(say(key, model=plotter.name(row["model"]), cause=say.term(row["status"]), **size))
    return say.sentences(*sentences)
