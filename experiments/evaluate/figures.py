"""Real checkpoints on real text: how well they predict it, and what fewer bits cost."""

import pandas as pd

from experiments.catalog.declaration import BASELINE
from experiments.harness.results import Result
from experiments.render.chart import chart
from experiments.render.plotter import Drawing, Plotter
from experiments.render.words import number


@chart("evaluate", "measured", "experiments/evaluate/measuring.py:score")
def tokenizers(result: Result, plotter: Plotter) -> Drawing:
    say = plotter.say
    rows = result.rows[result.roles == BASELINE]
    rows = rows.assign(kv_kib_per_character=rows["kv_bytes_per_character"] / 1024)
    figure = plotter.bars_by_text(rows, ["perplexity", "bits_per_byte"], "tokenizers")
    best = rows.sort_values("bits_per_byte").iloc[0]
    finding = say(
        "tokenizers.finding", model=plotter.name(best["model"]), data=best["data"], bits=best["bits_per_byte"]
    )
    partial = say("tokenizers.partial") if result.settings["max_windows"] else ""
    columns = ["tokens_per_character", "kv_kib_per_character", "bits_per_byte", "perplexity", "scored_tokens"]
    return Drawing(figure, rows[["model", "data", *columns]], say.sentences(finding, partial))


@chart("evaluate", "measured", "common/fast/int8.py:quantise", studies=("lossy",))
def lossy(result: Result, plotter: Plotter) -> Drawing:
    say, rows = plotter.say, result.rows[result.rows["data"] == result.rows["data"].iloc[0]]
    exact = rows[result.roles[rows.index] == BASELINE].set_index("model")
    rows = rows.assign(
        perplexity_change=100 * (rows["perplexity"] / rows["model"].map(exact["perplexity"]) - 1),
        speed_up=rows["model"].map(exact["decode_ms"]) / rows["decode_ms"],
    )
    rounded: pd.DataFrame = rows.drop(index=result.rows.index[result.roles == BASELINE], errors="ignore")
    changes = rounded.pivot_table("perplexity_change", "variant", "model", sort=False)
    speed_ups = rounded.pivot_table("speed_up", "variant", "model", sort=False).reindex_like(changes)
    figure, (speed, cost) = plotter.panels(2, height=max(3, 1 + changes.size / 4), share_y=True)
    plotter.legend(figure, plotter.bars_by_model(speed, speed_ups, lambda times: _label(times, number(times))))
    plotter.bars_by_model(cost, changes, lambda change: _label(change, f"{change:+.2f}%"))
    speed.set_xlabel(say("lossy.speed"))
    cost.set_xlabel(say("lossy.cost"))
    columns = ["model", "data", "variant", "perplexity", "perplexity_change", "decode_ms", "speed_up"]
    return Drawing(figure, rows[columns], _lossy_finding(rounded, plotter))


def _lossy_finding(rows: pd.DataFrame, plotter: Plotter) -> str:
    """The largest gain, and then the cost at 8 bits and at 4."""
    say = plotter.say
    fastest = rows.sort_values("speed_up", ascending=False).iloc[0]
    best = {"model": plotter.name(fastest["model"]), "variant": say.term(fastest["variant"])}
    sentences = [say("lossy.finding", **best, times=number(fastest["speed_up"]))]
    worst = rows.groupby("variant")["perplexity_change"].max()
    costs = {
        "int8": worst.filter(like="int8").max(),
        "int4": worst.get("int4_weights"),
        "Q4_0": worst.get("Q4_0"),
    }
    for bits, change in costs.items():
        if pd.notna(change):
            sentences.append(say(f"lossy.{bits}", change=change, data=fastest["data"]))
    return say.sentences(*sentences)


def _label(value: float, text: str) -> str:
    return "–" if pd.isna(value) else text
