"""What a decode step waits for on a card, and how far such estimates are from published measurements."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from experiments.cards.estimate import TERMS
from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import COLOURS, INK, PAGE, Drawing, Plotter
from experiments.render.words import Words

BATCH_CONTEXT = 1024  # at which the batch grows
TERM_COLOURS = ("#BBBBBB", COLOURS[5], COLOURS[4])
COLUMNS = [f"{term}_ms" for term in TERMS]


@chart("cards", "estimated", "experiments/cards/estimate.py:Work.terms")
def card_terms(result: Result, plotter: Plotter) -> Drawing | None:
    if "steps" not in result.tables:
        return None
    say = plotter.say
    steps = with_gains(result)
    bases = {twin: model for model, twin in result.settings["twins"].items()}
    models = list(steps["model"].unique())
    sweeps = {"context": steps[steps["batch"] == 1]}
    if not plotter.on_slide:
        sweeps["batch"] = steps[steps["context"] == BATCH_CONTEXT]
    elif bases:
        models = [model for model in models if model in {*bases, *bases.values()}]
    figure, axes = plotter.panels(len(sweeps) * len(models), height=2.2, per_row=len(models))
    if not (plotter.narrow or plotter.on_slide):
        figure.set_size_inches(PAGE)
    for row, (along, sweep) in enumerate(sweeps.items()):
        for ax, model in zip(axes[row * len(models) :], models, strict=False):
            _stack(ax, sweep[sweep["model"] == model], along)
            title = say("card_terms.twin", model=plotter.name(bases[model])) if model in bases else plotter.name(model)
            ax.set(title=title, xlabel=say(f"card_terms.{along}", tokens=BATCH_CONTEXT), ylabel="ms")
            if len(sweep):
                ax.set_ylim(0, 1.08 * sweep["eager_ms"].max())
                ax.set_xlim(-0.6, sweep[along].nunique() - 0.4)
    keys = {
        say(f"card_terms.{term}"): Line2D([], [], color=c, lw=8) for term, c in zip(TERMS, TERM_COLOURS, strict=True)
    }
    plotter.legend(figure, keys | {say("card_terms.eager"): Line2D([], [], color=INK, ls="--")})
    sentences = [say("card_terms.card", card=result.settings["card"])]
    for model, gains in steps.dropna(subset="tuned_gain").groupby("model", sort=False):
        sentences += _what_sharing_gains(gains, plotter.name(str(model)), say)
    return Drawing(figure, steps, say.sentences(*sentences))


def with_gains(result: Result) -> pd.DataFrame:
    """The steps. Where a model has an MHA twin, also how many times as fast as the twin it is."""
    steps = result.tables["steps"].drop(columns="cell")
    steps["tuned_ms"] = steps[COLUMNS].sum(axis="columns")
    wanted = steps[["context", "batch"]].assign(model=steps["model"].map(result.settings["twins"]).astype(object))
    twins = wanted.merge(steps.astype({"model": object}), how="left")
    return steps.assign(**{f"{way}_gain": twins[f"{way}_ms"] / steps[f"{way}_ms"] for way in ("tuned", "eager")})


def _stack(ax: Axes, steps: pd.DataFrame, along: str) -> None:
    places = range(len(steps))
    for index, colour in enumerate(TERM_COLOURS):
        ax.bar(places, steps[COLUMNS[index]], bottom=steps[COLUMNS[:index]].sum(axis="columns"), color=colour)
    ax.plot(places, steps["eager_ms"], color=INK, ls="--")
    every = 2 if along == "context" else 1
    ax.set_xticks(
        places[::every], [f"{size // 1024}k" if size >= 1024 else str(size) for size in steps[along][::every]]
    )
    ax.grid(axis="x", visible=False)


def _what_sharing_gains(gains: pd.DataFrame, model: str, say: Words) -> list[str]:
    """At batch 1, with the shortest context and the longest."""
    single = gains[gains["batch"] == 1].set_index("context")
    short, long = single.index.min(), single.index.max()
    sentences = [say("card_terms.sharing", model=model)]
    for way in ("tuned", "eager"):
        gain = single[f"{way}_gain"]
        sentences.append(say(f"card_terms.with_{way}", short=short, long=long, low=gain[short], high=gain[long]))
    return sentences
