"""What each tokenizer makes of a sentence, and what a character costs."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from experiments.harness.results import Result
from experiments.harness.terminal import printable
from experiments.render.chart import chart
from experiments.render.plotter import Drawing, Plotter

BYTES_PER_LINE, BYTES_PER_PHONE_LINE = 36, 18


@chart("tokens", "measured", "experiments/tokens/measuring.py:cut")
def sentence_tokens(result: Result, plotter: Plotter) -> Drawing | None:
    if "sentence" not in result.tables:
        return None
    say = plotter.say
    table = result.tables["sentence"][["model", "id", "hex"]]
    table = table.assign(text=table["hex"].map(_whole_characters))
    figure, (ax,) = plotter.panels(height=1.5 * table["model"].nunique())
    top = 0.0
    for model, own in table.groupby("model", sort=False):
        label = say("sentence_tokens.row", model=plotter.name(str(model)), tokens=len(own))
        ax.text(0, top + 0.5, label, va="center", fontweight="bold")
        top = _draw_tokens(ax, own, top + 0.9, plotter) + 0.3
    ax.set_ylim(top, 0)
    ax.axis("off")
    data = table.assign(is_whole=table["text"] != "")
    return Drawing(figure, data, _sentence_finding(table, printable(result.settings["sentence"]), plotter))


def _whole_characters(hexadecimal: str) -> str:
    """A token's text, or nothing if its bytes begin or end inside a character."""
    try:
        return printable(bytes.fromhex(hexadecimal).decode())
    except ValueError:
        return ""


def _draw_tokens(ax: Axes, tokens: pd.DataFrame, top: float, plotter: Plotter) -> float:
    """Boxes in lines, one unit wide per byte. Returns where the last line ends."""
    widths = tokens["hex"].str.split().str.len()
    room = max(BYTES_PER_PHONE_LINE if plotter.narrow else BYTES_PER_LINE, widths.max())
    colour = plotter.colour(tokens["model"].iloc[0])
    left = 0
    for width, text, hexadecimal in zip(widths, tokens["text"], tokens["hex"], strict=True):
        if left + width > room:
            left = 0
            top += 1
        fill = (colour, 0.2) if text else "none"
        ax.add_patch(Rectangle((left + 0.06, top), width - 0.12, 0.85, facecolor=fill, edgecolor=colour, clip_on=False))
        size = "large" if text else "x-small"
        ax.text(left + width / 2, top + 0.43, text or hexadecimal.upper(), ha="center", va="center", fontsize=size)
        left += width
    ax.set_xlim(0, max(room, ax.get_xlim()[1]))
    return top + 1


def _sentence_finding(table: pd.DataFrame, sentence: str, plotter: Plotter) -> str:
    say = plotter.say
    counts = []
    for model, own in table.groupby("model", sort=False):
        broken = (own["text"] == "").sum()
        key = "sentence_tokens.count" if broken else "sentence_tokens.whole"
        counts.append(say(key, model=plotter.name(str(model)), tokens=len(own), broken=broken))
    return say("sentence_tokens.finding", sentence=sentence, counts=say.clauses(counts))


@chart("tokens", "measured")
def token_counts(result: Result, plotter: Plotter) -> Drawing:
    say = plotter.say
    rows = result.rows.assign(kv_kib_per_character=result.rows["kv_bytes_per_character"] / 1024)
    columns = ["tokens_per_character", "kv_kib_per_character"]
    figure = plotter.bars_by_text(rows, columns, "token_counts")

    density = rows.groupby("data", sort=False)["tokens_per_character"]
    widest = (density.max() / density.min()).idxmax()  # the text on which the tokenizers differ most
    costs = [
        say("token_counts.cost", name=plotter.name(row["model"]), **row)
        for row in rows[rows["data"] == widest].to_dict("records")
    ]
    finding = say("token_counts.finding", data=widest, costs=say.clauses(costs))
    return Drawing(figure, rows[["model", "data", *columns]], finding)
