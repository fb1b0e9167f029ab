"""The calculator and the head picker, in pages that have no figures and so are quick to write."""

import json
import random
import re
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from common import costs
from experiments import fit
from experiments.cards import estimate, table
from experiments.fit import page as for_page
from experiments.fit.measuring import Predictor
from experiments.harness import specs
from experiments.harness.results import Result
from experiments.lesson import course_file, slides
from experiments.lesson import pages as report
from experiments.lesson.chapters.calculator import calculator_widget as calculator
from experiments.lesson.chapters.insides import heads_widget as heads
from experiments.lesson.saved import SavedResults
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.render.words import Words
from tests.experiments.lesson.conftest import opened
from tests.support import HOSTILE

GIB = 2**30
WINDOWS = "qwen3-0.6b+attention=window,window,gqa+window=4096"
NAMES = ("gpt2", "qwen3-0.6b", "qwen3-8b", "qwen3.5-0.8b", "qwen3-30b-a3b", WINDOWS)
TOKENS = ["a", " b", "</script><b>", " b", "\n"]
EVEN = "100;50 50;33 33 33;25 25 25 25;20 20 20 20 20"
PREVIOUS = "100;100 0;5 90 5;40 20 40 0;0 0 0 95 5"
INDUCTION = "100;100 0;100 0 0;10 3 87 0;20 20 20 20 20"
MAPS = {
    "plain": {(0, 0): EVEN, (0, 1): PREVIOUS, (1, 0): EVEN, (1, 1): INDUCTION},
    HOSTILE: {(layer, head): EVEN for layer in (3, 7, 11) for head in range(3)} | {(11, 2): PREVIOUS},
}


def probed(maps):
    rows = [
        {"model": model, "layer": layer, "head": head, "percent": percent}
        for model, own in maps.items()
        for (layer, head), percent in own.items()
    ]
    tables = {
        "rows": pd.DataFrame({"model": list(maps), "study": "maps"}),
        "maps": pd.DataFrame(rows),
        "tokens": pd.DataFrame([{"model": model, "text": text} for model in maps for text in TOKENS]),
    }
    meta = {"settings": {"models": {}}, "machine": {}, "complete": True}
    return SavedResults({"probe": [Result("probe", meta, tables)]})


def lesson_of(saved, presets=None):
    """All that the two widgets read of a lesson."""
    return SimpleNamespace(saved=saved, plotter=Plotter("en", []), say=Words("en"), presets=presets)


@pytest.fixture(scope="module")
def presets():
    facts = {name: for_page.facts_for_calculator(name) for name in NAMES}
    return facts | {HOSTILE: facts["gpt2"] | {"cache": None}}


@pytest.fixture(scope="module")
def pages(tmp_path_factory, presets):
    out = tmp_path_factory.mktemp("tools")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "save_figure", lambda *_, **__: {})
        patch.setattr(slides, "write", lambda *_: None)
        report.write(out, probed(MAPS), presets, course_file.default())
    return out


def strays(faults, pages):
    """All but the requests for the pages themselves."""
    return [fault for fault in faults if not re.match(rf"{re.escape(pages.as_uri())}/[a-z.]+\.html", str(fault))]


def leave_and_come_back(page):
    page.locator("nav a[href*='walkthrough.']").click()
    page.wait_for_url(re.compile("walkthrough"))
    page.go_back()


def calculate(page, **settings):
    for name, value in settings.items():
        field = page.locator(f"#calculator [name={name}]")
        if name in ("context", "batch"):
            field.fill(str(value))
        elif name in ("first", "second"):
            field.select_option(label=value)
        else:
            field.select_option(str(value))


def row(page, name, what="textContent"):
    return page.eval_on_selector_all(f"[data-row={name}] td", f"cells => cells.map(cell => cell.{what})")


def first_number(text):
    return int(re.search(r"[\d,]+", text)[0].replace(",", ""))


@pytest.mark.parametrize("name", ["index.html", pytest.param("index.zh.html", marks=pytest.mark.slow)])
def test_the_calculator_and_the_command_agree_that_activations_count(browser, pages, name):
    page, faults = opened(browser, pages / name)
    calculate(page, first="gpt2", context=1024, batch=350, card="T4")
    answer = fit.run(["gpt2"], card="T4", context=[1024], batch=[350]).rows.iloc[0]
    assert answer.weight_bytes + answer.kv_bytes < table.find("T4").memory
    assert row(page, "verdict", "dataset.verdict")[0] == "too_large" and answer.status == "out_of_memory"
    assert first_number(row(page, "longest")[0]) == answer.longest_context
    shown = [int(row(page, part, "dataset.bytes")[0]) for part in ("weights", "kv", "other", "total")]
    assert shown == [answer.weight_bytes, answer.kv_bytes, answer.other_bytes, answer.peak_bytes]
    assert not faults


def test_the_calculator_and_fit_agree_at_random_settings_and_at_the_edge(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    draw = random.Random(0)
    seen = set()
    for model in [name for name in NAMES if name != WINDOWS] * 3:
        cfg, card = specs.parse(model).cfg, draw.choice(table.all_cards())
        dtype = draw.choice([torch.float16, torch.bfloat16, torch.float32])
        batch = draw.choice([1, 2, 3, round(2 ** draw.uniform(2, 13)), round(2 ** draw.uniform(2, 13))])
        predictor = Predictor(cfg, dtype, None)
        calculate(page, first=model, batch=batch, dtype=dtype.itemsize, card=card.name)
        longest = first_number(row(page, "longest")[0])
        for context in (max(longest, 1), longest + 1, round(cfg.context_length ** draw.random())):
            calculate(page, context=context)
            verdict = row(page, "verdict", "dataset.verdict")[0]
            seen.add(verdict)
            assert (verdict == "past_context") == (context > cfg.context_length)
            assert (verdict == "fits") == (context <= longest)
            if verdict != "past_context":
                peak = predictor.predict(context, batch)["peak_bytes"]
                assert int(row(page, "total", "dataset.bytes")[0]) == peak
                assert (verdict == "fits") == (peak <= card.memory)
    assert len(seen) == 3 and not faults


def test_without_the_activations_the_calculator_gives_bounds_and_is_never_green(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    calculate(page, first=WINDOWS, context=24_000, batch=2, card="RTX 3060 Laptop")
    assert row(page, "verdict", "dataset.verdict")[0] == "unknown" and "experiments.fit" in row(page, "verdict")[0]
    assert row(page, "total")[0].startswith("more than") and row(page, "longest")[0].startswith("at most")
    assert int(row(page, "kv", "dataset.bytes")[0]) == costs.kv_bytes(specs.parse(WINDOWS).cfg, 24_000, 2)
    calculate(page, batch=20)
    assert row(page, "verdict", "dataset.verdict")[0] == "too_large"
    assert not faults


def test_the_calculators_speeds_are_those_of_fit(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    for name, context, batch, card, dtype in (
        ("gpt2", 1, 1, "T4", torch.float16),
        ("gpt2", 1000, 64, "T4", torch.float32),
        ("qwen3-0.6b", 8000, 4, "T4", torch.float16),
        ("qwen3-30b-a3b", 3000, 16, "H20", torch.float16),
        ("qwen3-30b-a3b", 10, 3, "H20", torch.float16),
        ("qwen3.5-0.8b", 9000, 2, "M4", torch.float32),
        (WINDOWS, 6000, 3, "RTX 4090", torch.float16),
    ):
        calculate(page, first=name, context=context, batch=batch, card=card, dtype=dtype.itemsize)
        model, request = estimate.Model(specs.parse(name).cfg, dtype=dtype), (table.find(card), context, batch)
        speeds = model.speeds(*request) | model.eager_speeds(*request)
        for shown, columns in {"speed": "estimate low high", "eager": "eager eager_low eager_high"}.items():
            expected = [speeds[f"decode_{column}"] for column in columns.split()]
            assert json.loads(row(page, shown, "dataset.rates")[0]) == pytest.approx(expected, rel=1e-3)
    assert not faults


def test_a_published_speed_comes_first_and_a_missing_estimate_has_its_reason(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    order = page.eval_on_selector_all("#calculator-answer tr", "rows => rows.map(row => row.dataset.row)")
    assert order[-3:] == ["published", "speed", "eager"]
    calculate(page, first="gpt2", second="qwen3-0.6b")
    assert "1,024" in row(page, "speed")[0] and "smaller" in row(page, "eager")[1]
    calculate(page, context=1024, batch=16)
    # published.csv has 108.51 for GPT-2. For a batch of 16 of Qwen3, it has 314.34 in vLLM and 405.06 eager.
    assert page.locator("[data-row=published] strong").all_inner_texts() == ["109", "19.6", "25.3"]
    assert "transformers, 16 bits, batch 1" in row(page, "published")[0] and "llm-perf" in row(page, "published")[0]
    assert "far from your settings" in row(page, "published")[0]
    calculate(page, context=128, batch=1)
    assert "far from your settings" not in row(page, "published")[0]
    calculate(page, context=1024, batch=16, dtype=4)
    assert row(page, "published")[0].startswith("143 transformers, float32")
    calculate(page, card="H20", second=HOSTILE)
    assert "none" in row(page, "published")[0] and "float32" in row(page, "speed")[0]
    assert "experiments.fit" in row(page, "speed")[1]
    assert not faults


@pytest.mark.slow
def test_the_calculator_says_what_it_cannot_answer(browser, pages):
    page, faults = opened(browser, pages / "index.html", 390)
    calculate(page, first="gpt2", second=HOSTILE, context=1025)
    assert row(page, "verdict", "dataset.verdict") == ["past_context", "past_context"]
    assert "1,024" in row(page, "verdict")[0] and row(page, "total")[1] == row(page, "longest")[1] == "–"
    calculate(page, context=1024)
    assert row(page, "verdict", "dataset.verdict") == ["fits", "irregular"]
    assert HOSTILE in page.inner_text("[data-row=name]") and not page.locator("b").count()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    for context in ("", 0, -5, 1.5, 10**30, "32 tokens", "3,2"):
        calculate(page, context=context)
        assert page.is_visible("#calculator-invalid") and page.is_hidden("#calculator-answer")
    calculate(page, context=1)
    page.keyboard.press("Enter")
    assert page.is_hidden("#calculator-invalid") and row(page, "kv")[0] == "288 KiB"
    assert not faults


def test_the_calculator_reads_32k_and_keeps_its_settings_in_the_address(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    kv = [str(costs.kv_bytes(specs.parse(name).cfg, 32_768, 3)) for name in ("qwen3-8b", WINDOWS)]
    for context in ("32k", "32,768", " ３２Ｋ "):
        calculate(page, first="qwen3-8b", second=WINDOWS, context=context, batch=3, card="RTX 3060 Laptop")
        assert row(page, "kv", "dataset.bytes") == kv
    verdicts = row(page, "verdict", "dataset.verdict")
    page.click("nav a[data-follows=place]")
    page.wait_for_url(re.compile("index.zh.html"))
    page.reload()
    assert row(page, "kv", "dataset.bytes") == kv and row(page, "verdict", "dataset.verdict") == verdicts
    calculate(page, first="gpt2", context="1m")
    assert row(page, "verdict", "dataset.verdict")[0] == "past_context" and "1,024" in row(page, "verdict")[0]
    assert not strays(faults, pages)


def test_a_measured_model_replaces_the_preset_of_its_name_and_is_traced_if_it_can_be_rebuilt(reference, monkeypatch):
    result = reference["kv_memory"]
    measured = dict(result.settings["models"])
    small = measured["HuggingFaceTB/SmolLM2-135M"]
    measured["own"] = small | {"config": small["config"] | {"ffn": "my_parts.py:Ffn"}}
    measured["qwen3-0.6b"] = small
    monkeypatch.setitem(result.settings, "models", measured)
    monkeypatch.setattr(specs, "PRESETS", {name: specs.PRESETS[name] for name in ("gpt2", "qwen3-0.6b")})
    lesson = lesson_of(SavedResults({"kv_memory": [result]}), for_page.models(measured))
    models = calculator.widget(lesson).data["models"]
    assert [model["name"] for model in models if model["name"].endswith("gpt2")] == ["gpt2"]
    assert {model["name"] for model in models if not model["activations"]} == {"own", "qwen3-0.6b"}
    assert next(model for model in models if model["name"] == "SmolLM2-135M")["step"]


def shown_map(page):
    percents = "[...row.querySelectorAll('td')].map(cell => parseInt(cell.title)).join(' ')"
    return page.eval_on_selector_all("#heads-map tr", f"rows => rows.slice(1).map(row => {percents}).join(';')")


def test_every_head_can_be_reached_by_keyboard_and_shows_its_saved_map(browser, pages):
    page, faults = opened(browser, pages / "evidence.html")
    assert shown_map(page) == INDUCTION and "layer 1, head 1" in page.inner_text("#heads-reading")
    assert "87%" in page.inner_text("#heads-reading") and "“b” to “</script><b>”" in page.inner_text("#heads-reading")
    assert page.locator("#heads-map th[scope=row]").all_inner_texts() == ["a", "b", "</script><b>", "b", "_"]
    for index, own in enumerate(MAPS.values()):
        page.select_option("#heads select", index=index)
        page.press("[name=layer]", "Home")
        for layer in sorted({layer for layer, _ in own}):
            page.press("[name=head]", "Home")
            for head in sorted({head for _, head in own}):
                assert shown_map(page) == own[layer, head]
                assert f"layer {layer}, head {head}." in page.inner_text("#heads-reading")
                page.press("[name=head]", "ArrowRight")
            page.press("[name=layer]", "ArrowRight")
    assert not faults and not page.locator("b").count()


@pytest.mark.slow
def test_heads_can_be_picked_by_touch(browser, pages):
    page, faults = opened(browser, pages / "evidence.zh.html", 390, has_touch=True)
    page.tap("#heads [value=previous]")
    assert shown_map(page) == PREVIOUS and "75%" in page.inner_text("#heads-reading")  # of 90, 40 and 95
    page.tap("[name=head]", position={"x": 2, "y": 20})
    assert shown_map(page) == EVEN and "%" not in page.inner_text("#heads-reading")
    page.select_option("#heads select", index=1)
    assert page.is_disabled("#heads [value=induction]")
    assert not faults and page.evaluate("document.documentElement.scrollWidth") <= 390


def test_after_back_both_tools_answer_for_the_settings_that_they_show(browser, pages):
    page, faults = opened(browser, pages / "index.html")
    calculate(page, first="qwen3-8b", context=32_768, batch=4, card="RTX 4090")
    leave_and_come_back(page)
    page.wait_for_selector("[data-row=kv] td:has-text('18 GiB')")
    assert row(page, "verdict", "dataset.verdict")[0] == "too_large"
    page.goto((pages / "evidence.html").as_uri())
    page.select_option("#heads select", index=1)
    page.click("#heads [value=previous]")  # past the first model's last layer and last head
    leave_and_come_back(page)
    page.wait_for_selector("#heads-reading:has-text('layer 11, head 2')")
    assert shown_map(page) == PREVIOUS
    assert not strays(faults, pages)


def test_the_picker_needs_maps_and_keeps_its_examples_when_it_thins_them(monkeypatch):
    assert heads.widget(lesson_of(SavedResults())) is None
    dull = heads.widget(lesson_of(probed({"dull": {(0, 0): EVEN}})))
    assert dull.data["start"] == (0, 0) and not dull.data["models"][0]["examples"]
    monkeypatch.setattr(heads, "MOST_BYTES", 1000)
    deep = {(layer, 0): EVEN for layer in range(40)} | {(13, 0): INDUCTION}
    widget = heads.widget(lesson_of(probed({"deep": deep})))
    layers = widget.data["models"][0]["layers"]
    assert layers == sorted([*range(0, 40, 3), 13])  # the maps take about 3,000 bytes
    assert layers[widget.data["start"][0]] == 13 and "only some layers" in widget.caption
