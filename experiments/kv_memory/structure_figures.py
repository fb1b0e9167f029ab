"""What the models are: their diagrams, and where their parameters are."""

import textwrap
from itertools import groupby
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, Rectangle

from experiments.catalog import changes
from experiments.harness.results import Result
from experiments.kv_memory import cache_sizes
from experiments.render.chart import chart
from experiments.render.plotter import GREY, INK, Drawing, Plotter
from experiments.render.words import Words


def pair(result: Result) -> list[str]:
    """The two models that the story compares: the most like GPT-2, and the most like Qwen3."""
    return [name for name in changes.old_and_new(result.settings["models"]) if name is not None]


def differences(result: Result) -> pd.DataFrame:
    """A row for each field or option in which any two models differ."""
    columns = {}
    for name, facts in result.settings["models"].items():
        fields = {**facts["config"], "n_kv_groups": facts["kv_heads"]}
        options = fields.pop("options", {})
        columns[name] = fields | options
    table = pd.DataFrame(columns, dtype=object)
    table.loc["rope_base"] = table.loc["rope_base"].where(table.loc["position"] == "rope", None)
    return table[table.map(str).nunique(axis=1) > 1]


@chart("kv_memory", "config", "common/decoder.py:Block")
def architecture(result: Result, plotter: Plotter) -> Drawing:
    names, models = pair(result), result.meta["settings"]["models"]
    shown = {name: models[name] for name in names}
    figure = _in_rows(shown, plotter) if plotter.on_slide else _in_columns(shown, plotter)
    table = differences(result)
    both_have = table[names].dropna()
    between = both_have[both_have.map(str).nunique(axis=1) > 1].index
    slots = [field for field in between if field in {change.slot for change in changes.CHANGES}]
    finding = plotter.say("architecture.finding", fields=len(between), slots=len(slots)) if len(names) > 1 else ""
    for name in names:
        if (block := models[name]["config"].get("block", "prenorm")) != "prenorm":
            caveat = plotter.say("architecture.own_block", model=plotter.name(name), block=block)
            finding = plotter.say.sentences(finding, caveat)
    table = table.assign(differs=table.index.isin(between), is_part=table.index.isin(slots))
    return Drawing(figure, table.rename_axis("field").reset_index(), finding)


def _in_columns(models: dict[str, Any], plotter: Plotter) -> Figure:
    figure, axes = plotter.panels(len(models), height=5.2)
    for ax, (name, facts) in zip(axes, models.items(), strict=True):
        ax.set_title(plotter.wrap(plotter.name(name), 45), color=plotter.colour(name), fontweight="bold")
        _diagram(ax, _boxes(facts, plotter.say), facts["config"]["n_layers"], plotter.colour(name))
    return figure


def _in_rows(models: dict[str, Any], plotter: Plotter) -> Figure:
    """For a slide: each model from left to right, with the parts' names and no sizes."""
    say = plotter.say
    figure, (ax,) = plotter.panels()
    ax.set(xlim=(0, 12), ylim=(len(models), 0))
    ax.axis("off")
    for row, (name, facts) in enumerate(models.items()):
        cfg, colour, y = facts["config"], plotter.colour(name), row + 0.58
        ax.text(0, row + 0.1, plotter.name(name), color=colour, fontweight="bold", va="center")
        ax.add_patch(Rectangle((1.85, row + 0.24), 8.55, 0.68, fill=False, edgecolor=GREY, linestyle="--"))
        ax.text(10.4, row + 0.13, say("architecture.layers", layers=cfg["n_layers"]), ha="right", va="center")
        ax.annotate("", (10.6, y), (1, y), arrowprops={"arrowstyle": "->", "color": INK})
        norm, attention, ffn = _part_names(cfg, say)
        names = [norm, "\n+ ".join(attention), norm, ffn]
        has_table = cfg["position"] == "learned"
        embedding = say.term("embedding") + (f"\n+ {say('architecture.table')}" if has_table else "")
        for text, x in zip([embedding, *names], (0.85, 2.85, 5.0, 7.15, 9.3), strict=True):
            look = _box_look(colour, is_slot=text != embedding or has_table)
            ax.text(x, y, _in_lines(text), ha="center", va="center", bbox=look, in_layout=False)
        head = plotter.wrap(say.term("head"), 8)
        ax.text(11.25, y, head, ha="center", va="center", bbox=_box_look(colour, False), in_layout=False)
    return figure


def _in_lines(text: str) -> str:
    return "\n".join(textwrap.fill(line, 9, break_long_words=False) for line in text.split("\n"))


def _box_look(colour: str, is_slot: bool) -> dict[str, Any]:
    tint = tuple(0.85 + 0.15 * channel for channel in to_rgba(colour)[:3])
    return {"boxstyle": "round,pad=0.3", "fc": tint if is_slot else "white", "ec": colour if is_slot else GREY}


def _boxes(facts: dict[str, Any], say: Words) -> list[tuple[str, bool]]:
    """From the top down: each box's text, and whether it is one of the five slots."""
    cfg = facts["config"]
    norm, attention, ffn = _part_names(cfg, say)
    heads = say("architecture.heads", **cfg, kv_heads=facts["kv_heads"])
    if not cache_sizes.follows_formula(facts):  # no one number of heads describes it
        heads = say("architecture.cache", cache=cache_sizes.in_words(cache_sizes.terms_of(facts), say))
    embedding = say("architecture.embedding", **cfg)
    return [
        (embedding + "\n" + say("architecture.positions", **cfg), True)
        if cfg["position"] == "learned"
        else (embedding, False),
        (norm, True),
        (" + ".join(attention) + "\n" + heads, True),
        (norm, True),
        (f"{ffn}\n{cfg['emb_dim']:,} → {cfg['hidden_dim']:,} → {cfg['emb_dim']:,}", True),
        (norm, True),
        (say("architecture.tied" if cfg["tie_embeddings"] else "architecture.untied"), False),
    ]


def _part_names(cfg: dict[str, Any], say: Words) -> tuple[str, list[str], str]:
    """The norm, the attention with the parts that work inside it, and the FFN."""
    attention = [_pattern_text(cfg["attention"], say)]
    if cfg["qk_norm"] != "none":
        attention.append("QKNorm")
    if cfg["position"] not in ("learned", "none"):
        attention.append(_pattern_text(cfg["position"], say))
    return _pattern_text(cfg["norm"], say), attention, _pattern_text(cfg["ffn"], say)


def _pattern_text(pattern: str, say: Words) -> str:
    """window,window,gqa -> 2 × window, GQA."""
    runs = [(say.term(name), len(list(run))) for name, run in groupby(pattern.split(","))]
    return say.listing(name if times == 1 else f"{times} × {name}" for name, times in runs)


def _diagram(ax: Axes, boxes: list[tuple[str, bool]], layers: int, colour: str) -> None:
    ax.set(xlim=(0, 10), ylim=(11.6, -0.1))
    ax.axis("off")
    ax.add_patch(FancyBboxPatch((0.7, 1.75), 8.8, 7.3, "round,pad=0.1", fill=False, edgecolor=GREY, linestyle="--"))
    ax.text(0.85, 2.15, f"× {layers}", fontweight="bold", va="center")
    ax.annotate("", (5, 10.5), (5, 0.6), arrowprops={"arrowstyle": "->", "color": INK})
    for branch, join in ((2.0, 5.15), (5.6, 8.75)):  # the residual paths
        ax.plot([5, 9.1, 9.1, 5], [branch, branch, join, join], color=INK, linewidth=1)
        ax.text(5, join, "+", ha="center", va="center", bbox={"boxstyle": "circle,pad=0.08", "fc": "white", "ec": INK})
    for (text, is_slot), y in zip(boxes, (0.7, 2.7, 4.0, 6.3, 7.6, 9.8, 11.0), strict=True):
        look = _box_look(colour, is_slot)
        ax.text(5, y, text, ha="center", va="center", fontsize="small", bbox=look, in_layout=False)


@chart("kv_memory", "formula", "qwen3/model.py:SwiGLU")
def parameters(result: Result, plotter: Plotter) -> Drawing:
    counts = pd.DataFrame({name: facts["parameters"] for name, facts in result.meta["settings"]["models"].items()})
    counts = counts[counts.sum(axis=1) > 0]
    shown = counts[pair(result)] if plotter.on_slide else counts
    figure, (ax,) = plotter.panels(height=2 + counts.size / 5)
    plotter.legend(figure, plotter.bars_by_model(ax, shown / 1e6))
    ax.set_xlabel(plotter.say("parameters.axis"))
    shares = counts / counts.sum()
    data = counts.assign(least_share=shares.min(axis="columns"), most_share=shares.max(axis="columns"))
    parts = shares.reindex(["ffn", "norms"]).fillna(0).T
    finding = plotter.say("parameters.finding", ffn=parts["ffn"].min(), norms=parts["norms"].max())
    return Drawing(figure, data.rename_axis("part").reset_index(), finding)
