"""What every figure shares: the language, one colour a model, the page's shape, and a few kinds of chart."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rcParams, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from experiments.harness.labels import without_folders
from experiments.harness.terminal import printable
from experiments.render.words import Words, number

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
INK, GREY, PALE = "#222222", "#777777", "#DDDDDD"
LINES: tuple[dict[str, Any], ...] = (
    {"ls": "-", "marker": "o"},
    {"ls": "--", "marker": "s"},
    {"ls": ":", "marker": "^"},
    {"ls": "-.", "marker": "D"},
)
VARIANT_COLOURS = (INK, *COLOURS[3:6], GREY)  # the first three colours belong to the released models
KIND_LOOKS = {  # by the kind of cache. "full" takes its model's colour; these avoid the first four models'
    "window": {"color": COLOURS[5], "linestyle": "--"},
    "latent": {"color": "#7B3294", "linestyle": "--"},
    "state": {"color": INK, "linestyle": ":"},
    "hybrid": {"color": GREY, "linestyle": "-."},
}
PAGE, PHONE_WIDTH = (9.6, 5.4), 5.0  # inches
SLIDE_POINTS = (880, 330)  # a slide's width, and the height that leaves room for three lines of text


@dataclass
class Drawing:
    figure: Figure
    data: pd.DataFrame  # what was drawn, for the CSV beside the figure
    finding: str
    point: str = ""  # what a slide says, if the finding is too long for one


class Plotter:
    """`narrow` stacks the panels, for a phone. `on_slide` is for the back of a room: large text, and less of it."""

    def __init__(self, language: str, models: Sequence[str], narrow: bool = False, on_slide: bool = False) -> None:
        self.say = Words(language)
        self.narrow = narrow
        self.on_slide = on_slide
        self.models = list(dict.fromkeys(map(identity, models)))
        # GPT-2 is blue and Qwen3 red in every run, whatever else is there.
        families = [next((name for name in self.models if name.startswith(f)), "") for f in ("gpt2", "qwen3")]
        self._order = families + [name for name in self.models if name not in families]

    def colour(self, model: str) -> str:
        return COLOURS[self._order.index(identity(model)) % len(COLOURS)]

    def name(self, model: str) -> str:
        """Without its owner or its folders, unless that would make two models alike."""
        alike = [name for name in self.models if without_folders(name) == without_folders(identity(model))]
        return printable(without_folders(model) if len(alike) < 2 else model)

    def wrap(self, text: str, width: int = 30) -> str:
        return textwrap.fill(printable(text), width * 2 // 3 if self.narrow else width)

    def panels(
        self, count: int = 1, height: float = 3.8, share_y: bool = False, per_row: int = 3
    ) -> tuple[Figure, list[Axes]]:
        """`height` is one panel's on a phone; a page and a slide have their own."""
        columns = 1 if self.narrow else min(count, per_row)
        rows = -(-count // columns)
        if self.narrow:
            shape = (PHONE_WIDTH, 0.5 + height * count)
        elif self.on_slide:
            shape = (SLIDE_POINTS[0] / 72, SLIDE_POINTS[1] / 72)
        else:
            shape = (PAGE[0], PAGE[1] * max(1, rows * 0.7))
        figure = Figure(shape, layout="constrained")
        axes = list(figure.subplots(rows, columns, squeeze=False, sharey=share_y and not self.narrow).flat)
        for spare in axes[count:]:
            spare.remove()
        return figure, axes[:count]

    def model_keys(self, models: pd.Series) -> dict[str, Line2D]:
        """A legend's entries: each model's colour."""
        return {self.name(name): Line2D([], [], color=self.colour(name), linewidth=6) for name in models.unique()}

    def legend(self, figure: Figure, entries: Mapping[str, Any]) -> None:
        if self.on_slide:  # which has width to spare, and no height
            labels = [self.wrap(label, 22) for label in entries]
            figure.legend(list(entries.values()), labels, loc="outside right center", frameon=False)
            return
        labels = [self.wrap(label, 36) for label in entries]
        columns = min(len(entries), 2 if self.narrow else 4 if max(map(len, labels)) < 22 else 3)
        figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=columns, frameon=False)

    def rows(self, ax: Axes, labels: Sequence[str]) -> None:
        ax.set_yticks(range(len(labels)), [self.wrap(label) for label in labels])
        ax.set_ylim(len(labels) - 0.4, -0.6)
        ax.grid(axis="y", visible=False)
        ax.tick_params(axis="y", length=0)

    def bars(
        self, ax: Axes, places: Any, table: pd.DataFrame, texts: Sequence[str], colour: Any, height: float = 0.7
    ) -> Any:
        """`table` has mid, and perhaps low and high. Each bar's text stands past its end."""
        ends = table["high" if "high" in table else "mid"].fillna(0)
        bars = ax.barh(places, table["mid"].fillna(0), height, color=colour)
        if "low" in table:
            ax.hlines(places, table["low"], table["high"], color=INK, linewidth=1.2)
        for place, end, text in zip(places, ends, texts, strict=True):
            ax.annotate(text, (end, place), xytext=(4, 0), textcoords="offset points", va="center", fontsize="small")
        ax.margins(x=0.24)
        return bars

    def bars_by_model(self, ax: Axes, table: pd.DataFrame, text: Any = number) -> dict[str, Any]:
        """A row of `table` is a group of bars, and a column is a model. Returns the legend's entries."""
        height, entries = 0.8 / table.shape[1], {}
        for index, model in enumerate(table):
            places = np.arange(len(table)) - 0.4 + height * (index + 0.5)
            texts = [text(value) for value in table[model]]
            entries[self.name(model)] = self.bars(
                ax, places, table[model].to_frame("mid"), texts, self.colour(model), height
            )
        self.rows(ax, [self.say.term(str(name)) for name in table.index])
        return entries

    def bars_by_text(self, rows: pd.DataFrame, columns: Sequence[str], name: str) -> Figure:
        """A panel for each column, with a group of bars for each text."""
        figure, axes = self.panels(len(columns), height=1.4 + 0.35 * len(rows), share_y=True)
        for ax, column in zip(axes, columns, strict=True):
            legend = self.bars_by_model(ax, rows.pivot_table(column, "data", "model", sort=False))
            ax.set_xlabel(self.say(f"{name}.{column}"))
        self.legend(figure, legend)
        return figure

    def dots(self, ax: Axes, labels: Sequence[str], table: pd.DataFrame, neutral: float, colours: Any = INK) -> None:
        """A dot and its interval on each row. The dot is hollow where the interval includes "no difference"."""
        colours = [colours] * len(table) if isinstance(colours, str) else colours
        ax.axvline(neutral, color=GREY, linewidth=1)
        for place, (row, colour) in enumerate(zip(table.to_dict("records"), colours, strict=True)):
            resolved = row.get("resolved", row["low"] > neutral or row["high"] < neutral)
            ax.hlines(place, row["low"], row["high"], color=colour, linewidth=2)
            ax.plot(row["mid"], place, "o", color=colour, markerfacecolor=colour if resolved else "white", markersize=8)
        self.rows(ax, labels)


def variant_look(index: int) -> dict[str, Any]:
    return {"color": VARIANT_COLOURS[index % len(VARIANT_COLOURS)], "markersize": 4, **LINES[index % len(LINES)]}


def log_axis(ax: Axes, which: str, ticks: Sequence[float] | None = None) -> None:
    """With plain numbers for labels."""
    (ax.set_xscale if which == "x" else ax.set_yscale)("log")
    axis = ax.xaxis if which == "x" else ax.yaxis
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: number(value) if value < 1e7 else f"{value:.0e}"))
    axis.set_minor_locator(ticker.NullLocator())
    low, high = ax.get_xlim() if which == "x" else ax.get_ylim()
    if ticks is not None and len(ticks) <= 7:
        axis.set_major_locator(ticker.FixedLocator(_far_apart(ticks, ax)))
    elif high < 300 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))


def _far_apart(ticks: Sequence[float], ax: Axes) -> list[float]:
    """On a narrow logarithmic axis, 1,024 would run into 2,048. The larger of two such ticks stays."""
    characters = ax.bbox.width * 72 / ax.figure.dpi / (0.85 * rcParams["font.size"])  # with room for the margins
    kept: list[float] = []
    for tick in sorted(map(float, ticks), reverse=True):
        room = len(number(tick)) * np.log(max(ticks) / min(ticks)) / characters
        if not kept or np.log(kept[-1] / tick) > room:
            kept.append(tick)
    return kept[::-1]


def identity(model: str) -> str:
    """A preset and its release on the hub are one model."""
    return re.sub(r"^(openai-community|qwen)/", "", model.lower())
