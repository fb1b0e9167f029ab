"""Uptraining: how fast each GQA conversion recovers, beside the unconverted model under the same training."""

import pandas as pd
from matplotlib.ticker import StrMethodFormatter

from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import INK, Drawing, Plotter, log_axis
from experiments.render.words import Words, number
from experiments.surgery.figures import LOOKS

CONTROL = "original"
GPT2_PRETRAINING_TOKENS = 10**10  # at least: one pass over its 40 GB of text, at about 4 bytes per token
PUBLISHED_SHARE = 0.05  # of the pre-training, in the GQA paper
_RELEASES_OF_GPT2 = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")


@chart("uptraining", "measured", "experiments/surgery/conversions/sharing.py:mean_pool")
def uptraining(result: Result, plotter: Plotter) -> Drawing | None:
    say, rows = plotter.say, result.rows.drop(columns="cell")
    if (rows["method"] == CONTROL).all():
        return None
    model = plotter.name(rows["model"].iloc[0])
    figure, (absolute, relative) = plotter.panels(2)
    legend = {}
    for method, own in rows.groupby("method", sort=False):
        look = {"color": INK, "marker": "o", "linestyle": "--"} if method == CONTROL else LOOKS[str(method)]
        for ax, value in ((absolute, "perplexity"), (relative, "ratio")):
            (legend[say(f"uptraining.{method}")],) = ax.plot(own["tokens"], own[value], **look)
            ends = own[f"{value}_low"], own[f"{value}_high"]
            ax.fill_between(own["tokens"], *ends, color=look["color"], alpha=0.15, linewidth=0)
    for ax in (absolute, relative):
        log_axis(ax, "y")
        ticks = rows["tokens"].unique()
        ax.set_xticks([ticks.min(), ticks.max()] if plotter.on_slide else ticks)
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        ax.set_xlabel(say("uptraining.tokens"))
    absolute.set_title(say("uptraining.absolute", model=model, keep=result.settings["keep"]))
    absolute.set_ylabel(say("uptraining.perplexity"))
    relative.set(title=say("uptraining.relative"), ylabel=say("uptraining.ratio"))
    plotter.legend(figure, legend)

    budget = say("uptraining.budget")
    if model.lower() in _RELEASES_OF_GPT2:
        rows = rows.assign(recipe_share=rows["tokens"] / (PUBLISHED_SHARE * GPT2_PRETRAINING_TOKENS))
        budget = say("uptraining.budget_gpt2", percent=f"{100 * rows['recipe_share'].max():.1g}")
    return Drawing(figure, rows, say.sentences(_recovery(rows, say), budget))


def _recovery(rows: pd.DataFrame, say: Words) -> str:
    ratios = rows[rows["method"] != CONTROL].sort_values("step").groupby("method", sort=False)["ratio"]
    changes = [
        say(
            "uptraining.change",
            method=say(f"uptraining.by_{method}"),
            before=number(own.iloc[0]),
            after=number(own.iloc[-1]),
        )
        for method, own in ratios
    ]
    return say("uptraining.finding", changes=say.clauses(changes))
