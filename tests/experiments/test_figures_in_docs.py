"""The ratios that the docs quote: right on known numbers, and equal to what the committed CSVs give."""

import re

import pandas as pd
import pytest

from experiments.five_parts.table import side_by_side
from experiments.harness import results
from experiments.harness.results import Result
from experiments.lesson.saved import SavedResults
from experiments.numerics import summary as numerics_summary
from experiments.peers import summary as peers_summary
from experiments.render.words import Words
from tests.support import ROOT

REFERENCE = ROOT / "reports" / "cpu"


def read(name):
    return (ROOT / name).read_text("utf-8")


def test_a_speed_up_is_against_the_peers_fastest_fair_mode_round_by_round():
    seconds = {
        ("ours", "bfloat16", "native_step"): [1, 2, 4],
        ("transformers", "float32", "eager"): [9, 18, 36],
        ("transformers", "bfloat16", "compiled"): [3, 8, 20],
        ("llama.cpp", "F16", "plain"): [2, 4, 8],
        ("llama.cpp", "F16", "flash"): [1.5, 3, 6],
        ("llama.cpp", "Q8_0", "plain"): [0.1, 0.1, 0.1],
    }
    rows = pd.DataFrame(
        {"engine": engine, "weights": weights, "mode": mode, "repeat": repeat, "seconds": value}
        for (engine, weights, mode), values in seconds.items()
        for repeat, value in enumerate(values)
    ).assign(model="m", phase="decode", context=128, status="ok")
    found = peers_summary.speed_ups(Result("peers", {"settings": {}}, {"rows": rows}))
    assert found[["peer", "mid", "low", "high"]].to_numpy().tolist() == [
        ["transformers bfloat16", 4, 3, 5],
        ["llama.cpp F16", 1.5, 1.5, 1.5],
    ]


@pytest.mark.parametrize("page", ["README.md", "README.zh.md"])
def test_the_headlines_follow_from_the_reference_run(page):
    kv = numerics_summary.values(results.load(REFERENCE, "numerics"), "kv_bytes")
    assert (kv["gpt2"], kv["qwen3-0.6b"]) == (2 * 12 * 12 * 64 * 2, 2 * 28 * 8 * 128 * 2)
    speeds = peers_summary.speed_ups(results.load(REFERENCE, "peers"))
    speeds = speeds.query("ours == 'bfloat16' and context == 128 and batch == 1")
    quoted = [f"{kv['qwen3-0.6b'] / kv['gpt2']:.2f}", *(f"{ratio:.1f}" for ratio in speeds["mid"])]
    assert len(quoted) == 3 and set(quoted) <= set(re.findall(r"\d+\.\d+", read(page)))


def test_the_tables_of_speed_ups_are_the_saved_ones():
    def cells(summary):
        table = summary(results.load(REFERENCE, "peers"))
        return table.assign(text=[f"{row.mid:.2f} [{row.low:.2f}, {row.high:.2f}]" for row in table.itertuples()])

    peers = cells(peers_summary.speed_ups)
    by_row = peers.groupby(["ours", peers["peer"].str.split().str[0]], sort=False)["text"]
    expected = [text for _, texts in by_row for text in texts]
    expected += list(cells(peers_summary.own_speed_ups)["text"])
    assert re.findall(r"[\d.]+ \[[\d.]+, [\d.]+\]", read("docs/performance.md")) == expected


def test_the_table_of_lossy_rungs_is_the_saved_one():
    rows = (
        results.load(REFERENCE, "evaluate").rows.query("data == 'wikitext2-test.txt'").set_index(["variant", "model"])
    )
    for variant in ("int8_weights", "int8_kv", "int8_both", "int8_inputs", "int4_weights", "Q4_0"):
        speed = rows.loc["exact", "decode_ms"] / rows.loc[variant, "decode_ms"]
        cost = rows.loc[variant, "perplexity"] / rows.loc["exact", "perplexity"] - 1
        cells = " | ".join(f"{speed[model]:.2f} × | {cost[model]:+.2%}" for model in speed.index)
        assert cells.replace("nan ×", "not timed") in read("docs/performance.md")


@pytest.mark.parametrize(("page", "language"), [("README.md", "en"), ("README.zh.md", "zh")])
def test_the_readme_opens_with_the_saved_comparison(page, language):
    pair = SavedResults.read(REFERENCE, ["kv_memory", "latency"]).pair()
    table = side_by_side(pair, None, Words(language)).table
    opening = read(page).partition("\n## ")[0]
    lines = [line for line in opening.splitlines() if line.startswith("| ")]
    head, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    assert head == table.head
    assert rows == [row for row in table.rows if "16" not in row[0]]  # one row for the cache is enough
    assert pair.memory_context == pair.time_context
    for condition in (pair.device.removeprefix("CPU "), pair.dtype, f"{pair.time_context:,}"):
        assert condition in opening
