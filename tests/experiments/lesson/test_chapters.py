"""The lab's own chapters: what they say follows the data, and what they quote is true."""

import re

import pandas as pd
import pytest

import qwen3
from common import costs
from experiments.cards.launches import eager_launches
from experiments.lesson import course_file, facts, outline, walkthrough
from experiments.lesson.saved import NotRun, SavedResults
from experiments.render import prose
from experiments.render.excerpts import excerpt
from experiments.render.plotter import Plotter
from experiments.render.words import LANGUAGES
from tests.experiments.drawing import lesson_of, put, saved_of, text_of
from tests.support import ROOT

CHANGES = ("gqa", "rope", "rmsnorm", "swiglu", "qknorm")
each_document = pytest.mark.parametrize("name", course_file.LABS_OWN)


def blocks(name, kind, language="en"):
    return [block for block in course_file.labs_own(name, language).blocks if block.kind == kind]


@pytest.mark.parametrize(
    ("chapter", "result", "where", "column", "factor", "part"),
    [
        ("cache", "latency", "variant == 'no_cache'", "seconds", 1e-3, "takeaway"),
        ("cache", "latency", "variant == 'prefill'", "seconds", 1e3, "answer"),
        ("gqa", "numerics", "study == 'kv_bytes' and variant == 'gpt2'", "value", 10, "answer"),
        ("gqa", "ablation", "variant == 'GQA'", "val_loss", 1.5, "takeaway"),
        ("rope", "probe", "study == 'shift' and position > 0", "value", 100, "answer"),
        ("rmsnorm", "surgery", "method == 'rmsnorm'", "perplexity", 2, "answer"),
        ("swiglu", "ablation", "variant == 'SwiGLU'", "val_loss", 1.5, "takeaway"),
        ("qknorm", "probe", "quantity == 'logit'", "value", 1e-3, "answer"),
        ("qknorm", "study_qknorm", "variant == 'QKNorm'", "max_logit", 1e6, "takeaway"),
    ],
)
def test_other_data_changes_the_words_and_not_only_the_numbers(reference, chapter, result, where, column, factor, part):
    def words():
        return re.sub(r"[^a-zA-Z ]", "", text_of(chapter, part, saved_of(reference)))

    before = words()
    rows = reference[result].rows
    rows.loc[rows.eval(where).fillna(False).astype(bool), column] *= factor
    assert words() != before


def test_the_t4s_rates_are_the_published_ones_and_the_estimate_is_called_one(reference):
    def rates():
        return prose.table(text_of("gpu", "table", saved_of(reference))).rows

    put(reference["cards"], "model == 'gpt2'", "launches_ms", 1, "steps")
    put(reference["cards"], "model == 'gpt2'", "bytes_ms", 2, "steps")
    put(reference["cards"], "model == 'gpt2'", "arithmetic_ms", 1, "steps")
    gpt2_eager, qwen3_eager, qwen3_tuned = (
        f"{1000 / ms:.3g}" for ms in (9.216, 37.2, 6.9)
    )  # as their sources give them
    assert rates() == [["GPT-2", gpt2_eager, "none found; we estimate 250"], ["Qwen3-0.6B", qwen3_eager, qwen3_tuned]]
    reference["cards"].settings["card"] = "H20"
    assert rates()[0] == ["GPT-2", gpt2_eager, "none found"]


def test_a_cards_result_of_an_earlier_release_gives_the_command_in_place_of_what_it_lacks(reference):
    cards = reference["cards"]
    del cards.tables["attention"]
    cards.tables["rows"] = cards.rows.query("card == 'H20'").drop(columns=["batch", "dtype"])
    (chapter,) = [chapter for chapter in lesson_of(saved_of(reference)).chapters if chapter.name == "gpu"]
    assert ["cards" in item.value for item in chapter.items if item.kind == "missing"] == [True]
    assert chapter.text_of("takeaway")


def test_with_no_results_no_fact_is_made_up_and_each_gap_names_its_command():
    for name, group in facts.all_groups().items():
        if name != "machine":
            with pytest.raises(NotRun):
                group(SavedResults(), Plotter("en", []))
    lesson = lesson_of(SavedResults())
    commands = [item.value for chapter in lesson.chapters for item in chapter.items if item.kind == "missing"]
    assert {command.split()[2] for command in commands} >= {"latency", "mistakes"}
    assert not [item for chapter in lesson.chapters for item in chapter.items if "{{" in item.text]


@each_document
def test_both_languages_have_the_same_blocks_and_facts(name):
    def outline_of(language):
        own = course_file.labs_own(name, language).blocks
        return [(block.kind, block.argument, {fact for _, fact in block.facts()}) for block in own]

    assert outline_of("en") == outline_of("zh")


@pytest.mark.parametrize("language", LANGUAGES)
def test_every_listing_is_in_its_source_and_is_commented_in_the_pages_language(language):
    listings = [block for name in outline.CHAPTERS for block in blocks(name, "code", language)]
    assert len(listings) >= 8
    for block in listings:
        source = iter(line.partition("  # ")[0].strip() for line in excerpt(block.argument).code.splitlines())
        assert all(line.partition("  # ")[0].strip() in source for line in block.text.splitlines()), block.text
        assert bool(re.search("[一-鿿]", block.text)) == (language == "zh")


def test_each_change_has_a_published_result_with_its_source():
    for name in CHANGES:
        for language in LANGUAGES:
            (published,) = [block for block in course_file.labs_own(name, language).lesson if block.kind == "published"]
            assert "](https://" in published.text


def test_the_published_rates_and_the_count_of_kernels_are_right():
    published = pd.read_csv(ROOT / "experiments" / "cards" / "published.csv")
    published = published.query("device == 'H20' and dtype == '16 bits' and prompt_tokens == 1")
    rates = published.pivot_table("published_speed", "model", "engine")[["transformers 4.51", "SGLang 0.4.6"]]
    for language in LANGUAGES:
        for model, *quoted in prose.table(blocks("gpu", "table", language)[1].text).rows:
            assert quoted == [f"{rate:.3g}" for rate in rates.loc[model.lower()]]
        assert "1,800" in blocks("gpu", "list", language)[0].text
    assert eager_launches(qwen3.QWEN3_06B, 0) == pytest.approx(1800, rel=0.03)


def test_the_steps_that_transformers_took_with_copies_are_the_published_ones():
    published = pd.read_csv(ROOT / "experiments" / "cards" / "published.csv").query("source == 'optimum'")
    for model, batch in (("llama-2-7b", 32), ("mistral-7b", 16)):
        (run,) = published.query(f"model == {model!r} and batch == {batch} and new_tokens > 0").itertuples()
        assert batch * (run.prompt_tokens + run.new_tokens / 2) == pytest.approx(16_000, rel=0.03)
        for language in LANGUAGES:
            assert f" {1000 * batch / run.published_speed:.0f} " in blocks("gpu", "published", language)[-1].text


def test_a_report_from_a_card_shows_its_own_figure_in_the_chapter_on_gpus(reference):
    def figures():
        lesson = lesson_of(saved_of(reference), drawn=True)
        (chapter,) = [chapter for chapter in lesson.chapters if chapter.name == "gpu"]
        return [item.value.name for item in chapter.items if item.kind == "figure"]

    assert figures() == ["card_attention"]
    reference["latency"].meta["machine"]["device_type"] = "cuda"
    assert figures() == ["card_attention", "ladder"]


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_walkthrough_quotes_only_what_the_source_has(language):
    for name in filter(walkthrough.has_notes, outline.CHAPTERS):
        stops = walkthrough.stops(name, language)
        source = "\n".join(stop["code"].code for stop in stops)
        for stop in stops:
            quoted = re.findall("`(.*?)`", " ".join(stop["notes"]))
            assert [piece for piece in quoted if piece not in source] == [], stop["title"]
            assert [mark for mark in stop["code"].marks if mark not in stop["code"].code] == [], stop["title"]


def test_the_walkthrough_has_the_code_of_every_key_point():
    for name in ("cache", "gqa"):
        places = [excerpt(block.argument).place for block in blocks(name, "code")]
        assert set(places) <= {stop["code"].place for stop in walkthrough.stops(name, "en")}


def test_the_lesson_says_that_biases_helped_only_if_they_did(reference):
    for loss, helped in ((9.0, True), (0.1, False)):
        put(reference["ablation"], "variant == 'no biases'", "val_loss", loss)
        reference["ablation"].rows["unigram_loss"] = 99
        assert ("raised the loss" in text_of("swiglu", "note", saved_of(reference))) == helped


def test_the_opening_quotes_qwen3s_size():
    assert costs.n_non_embedding_parameters(qwen3.QWEN3_06B) == pytest.approx(440e6, rel=0.005)
    for language, size in (("en", "440 million"), ("zh", "4.4 亿")):
        assert any(size in block.text for block in blocks("opening", "text", language))


def test_an_instructors_opening_keeps_its_moving_picture(reference, tmp_path):
    (tmp_path / "opening.md").write_text("# Mine\n\n::: widget mask\n", encoding="utf-8")
    (tmp_path / "course.toml").write_text('chapters = ["gqa"]\n[text]\nopening = "opening.md"\n', encoding="utf-8")
    lesson = lesson_of(saved_of(reference), course=course_file.read(tmp_path / "course.toml"))
    assert [item.anchor for item in lesson.opening.items if item.kind == "widget"] == ["widget-mask"]
