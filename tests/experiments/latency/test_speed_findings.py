"""The findings on speed follow their data, and credit nothing to noise."""

import copy

import pandas as pd
import pytest

from experiments.harness.results import Result
from experiments.latency import batch_figures, ladder_figures, roofline_figures
from experiments.latency import device_figures as devices
from experiments.latency import figures as speed
from experiments.lesson import origins
from experiments.peers import figures as peer_figures
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.render.words import Words
from tests.experiments.drawing import said

GPT2 = "openai-community/gpt2"


@pytest.fixture
def latency(reference):
    """With no noise: a prompt takes 1 ms per token, and every decode step 50 ms."""
    result = reference["latency"]
    rows = result.rows
    timed = rows["seconds"].notna() & (rows["study"] != "ceilings")
    rows.loc[timed, "seconds"] = ((rows["context"] - 1) / 1e3).where(rows["study"] == "prefill", 0.05)
    return result


def scale(result, where, factor):
    result.rows.loc[result.rows.eval(where), "seconds"] *= factor


def drawn(chart, result):
    return chart.draw(result, Plotter("en", gallery.model_names([result])))


def compared(**runs):
    """The figure's data, and its finding."""
    rows = pd.concat([devices.speeds(folder, run) for folder, run in runs.items()], ignore_index=True)
    result = Result("devices", {}, {"rows": rows})
    models = gallery.model_names(runs.values())
    return devices.devices.draw(result, Plotter("en", models)).data, said(devices.devices, result, models)


def test_prefill_is_compared_with_decode_per_token(latency):
    found = said(speed.prefill_decode, latency)
    assert [found["prefill_decode.model"][0][phase] for phase in ("prefill", "decode")] == ["1", "50"]
    assert found["prefill_decode.slower"] == [{"times": "50"}]
    scale(latency, "study == 'decode'", 0.02)
    assert "prefill_decode.alike" in said(speed.prefill_decode, latency)


def test_a_rung_that_changes_nothing_gets_no_credit(latency):
    scale(latency, "study == 'ladder' and variant == 'grouped'", 1 / 2.3)
    found = said(ladder_figures.ladder, latency)
    assert found["ladder.no_gain"] == [{"model": "gpt2"}]
    assert {own["model"]: own["times"] for own in found["ladder.gain"]}["qwen3-0.6b"] == "2.3"
    labels = drawn(ladder_figures.ladder, latency).figure.axes[0].texts
    assert Words("en")("ladder.no_change") in [label.get_text() for label in labels]


def test_the_roofline_names_what_bounds_decode(latency):
    rows = latency.rows
    rows["bandwidth"] = rows["bytes"] / rows["seconds"] / (rows["variant"] == "eager").map({True: 0.1, False: 0.8})
    rows["flop_rate"] = 1e15
    found = said(roofline_figures.roofline, latency)
    assert found["roofline.memory"][0]["phase"] == "Decode" and "roofline.unaccelerated" not in found
    latency.tables["rows"] = rows.query("variant != 'fast'")
    found = said(roofline_figures.roofline, latency)
    assert found["roofline.overhead"][0]["phase"] == "Decode" and {"path.eager", "roofline.unaccelerated"} <= set(found)


def test_the_batch_says_its_path_and_its_gain_at_each_context(latency):
    latency.tables["rows"] = latency.rows.query("batch <= 4").copy()
    scale(latency, "study == 'decode' and batch == 4 and context > 64", 2)
    found = said(batch_figures.batching, latency)
    shortest, *longer = (own["times"] for own in found["batching.gain"])
    assert (shortest, set(longer)) == ("4", {"2"}) and "path.native_step" in found


def test_each_peer_is_named_with_its_dtype(reference):
    labels = [
        label.get_text() for label in drawn(peer_figures.peers, reference["peers"]).figure.axes[0].get_yticklabels()
    ]
    assert [label for label in labels if label.startswith("int8 / transformers") and "float" in label]


def test_a_preset_and_its_hub_id_are_one_model(latency):
    other = copy.deepcopy(latency)
    other.rows["model"] = other.rows["model"].replace(GPT2, "gpt2")
    scale(other, "model == 'gpt2'", 0.5)
    data, found = compared(slow=latency, quick=other)
    ratios = {(own["model"], own["times"]) for own in found["devices.finding"]}
    assert {("gpt2", "2"), ("qwen3-0.6b", "1")} <= ratios and found["devices.finding"][0]["best"] == "quick"
    assert data["model"].nunique() == latency.rows.query("study == 'decode'")["model"].nunique()
    assert "devices.differs" not in found


def test_a_comparison_names_what_differs_and_no_winner_within_the_noise(latency):
    noisy, short = copy.deepcopy(latency), copy.deepcopy(latency)
    noisy.meta["machine"] |= {"commit": "abc1234", "threads": 64}
    scale(noisy, "repeat > 0", 0.5)
    scale(noisy, "repeat == 0", 1.5)
    short.tables["rows"] = short.rows.query("context == 64 or study == 'ceilings'")
    short.meta["complete"] = False
    data, found = compared(first=latency, noisy=noisy, short=short)
    assert all(float(own["low"]) < 1 < float(own["high"]) for own in found["devices.finding"])
    assert {own["value"] for own in found["devices.value"] if own["folder"] == "noisy"} == {"abc1234", 64}
    assert found["devices.unfinished"] == [{"folders": "short"}]
    assert data.groupby("folder")["context"].min().to_dict() == {"first": 1024, "noisy": 1024, "short": 64}


def test_a_figure_says_when_a_prompt_was_timed_only_once(latency):
    def basis(*studies):
        return origins.basis("timed", latency, Plotter("en", [GPT2]), studies)

    once = Words("en")("basis.once")
    assert once not in basis("prefill")
    latency.tables["rows"] = latency.rows.query("study != 'prefill' or context < 1024 or repeat == 0")
    assert once in basis("prefill", "decode")
    assert once not in basis("decode")


@pytest.mark.parametrize(("share", "is_named"), [(0.25, True), (0.9, False)])
def test_overhead_is_named_as_a_cause_of_decodes_gap(latency, share, is_named):
    latency.rows["bandwidth"] = latency.rows["bytes"] / latency.rows["seconds"] / share
    latency.rows["flop_rate"] = 1e15
    expected = [{"bandwidth": pytest.approx(share)}] if is_named else None
    assert said(speed.prefill_decode, latency).get("prefill_decode.overhead") == expected


def test_the_roofline_says_when_a_batch_waits_for_arithmetic(latency):
    rows = latency.rows
    rows["bandwidth"] = rows["bytes"] / rows["seconds"] / 0.6
    rows["flop_rate"] = 1e15
    assert "roofline.batches" not in said(roofline_figures.roofline, latency)
    rows.loc[rows["batch"] == 16, "flop_rate"] = rows["flops"] / rows["seconds"] / 0.9
    (found,) = said(roofline_figures.roofline, latency)["roofline.batches"]
    assert found["batch"] == 16
