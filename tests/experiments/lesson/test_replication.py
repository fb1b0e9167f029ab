"""The ladder beside a second ablation, on made-up losses."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.ablation import figures as training
from experiments.ablation import replication, wording
from experiments.harness import history, shipped
from experiments.harness.results import Result
from experiments.lesson import origins
from experiments.lesson.chapters.claims import verdicts as claims
from experiments.lesson.saved import SavedResults
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.render.words import LANGUAGES, Words
from tests.experiments.drawing import lesson_of, text_of
from tests.experiments.lesson.test_charts import untranslated

SAY = Words("en")
STEPS = ("RMSNorm", "RoPE", "SwiGLU", "GQA", "QKNorm", "no biases", "no dropout")
NOISE = np.array([-0.02, -0.01, 0, 0.01, 0.02])


def made_up(plan, gains=None, complete=True, **settings):
    """`gains` holds what making each change does to the loss. A config is the list of the changes that it has."""
    gains = gains or {}
    if plan == "ladder":
        variants = {"GPT-2": (), **{step: STEPS[: index + 1] for index, step in enumerate(STEPS)}}
        comparisons = [*zip(STEPS, variants, strict=False), (STEPS[-1], "GPT-2")]
    elif plan == "add":
        variants = {"GPT-2": (), **{step: (step,) for step in STEPS}}
        comparisons = [(step, "GPT-2") for step in STEPS]
    else:
        variants = {"Qwen3": STEPS, **{f"undo {step}": tuple(s for s in STEPS if s != step) for step in STEPS}}
        comparisons = [(f"undo {step}", "Qwen3") for step in STEPS]
    baseline = next(iter(variants))
    sizes = dict.fromkeys(("parameters", "non_embedding", "hidden_dim", "kv_bytes"), 1000)
    rows = []
    for name, made in {**variants, "control": variants[baseline]}.items():
        losses = 3 + sum(gains.get(step, 0) + NOISE for step in made) + NOISE * (name == "control")
        for seed, loss in enumerate(losses):
            run = {"variant": name, "seed": seed, "lr": 0.01, "status": "ok", "cell": f"{name} {seed}"}
            rows.append({**run, **sizes, "val_loss": loss, "max_logit": 9.0})
    meta = {
        "format_version": 1,
        "command": f"python -m experiments.ablation --plan {plan}",
        "date": "2026-01-01",
        "machine": {"device": "CPU", "device_type": "cpu"},
        "complete": complete,
        "cells": [row["cell"] for row in rows],
        "settings": {
            "plan": plan,
            "profile": "laptop",
            "shape": {"context_length": 64},
            "tokens": 1000,
            "data": f"{plan}.txt",
            "data_sha256": plan,
            "fixed_rates": [],
            "comparisons": [*map(list, comparisons), ["control", baseline]],
            "variants": {name: {"n_layers": 2, "changes": list(made)} for name, made in variants.items()},
            **settings,
        },
    }
    return Result("ablation", meta, {"rows": pd.DataFrame(rows)})


def together(*ablations, reference=None):
    others = {name: [result] for name, result in (reference or {}).items()}
    return SavedResults({**others, "ablation": list(ablations)})


def pair_of(saved):
    ladder = saved.find("ablation")
    return ladder, saved.replication_of(ladder)


def finding(saved, change="SwiGLU"):
    return replication.findings(*pair_of(saved))[change]


@pytest.mark.parametrize("plan", replication.PLANS)
def test_both_plans_give_what_making_the_change_does(plan):
    second = finding(together(made_up(plan, {"SwiGLU": -0.2}), made_up("ladder"))).second
    low, high = stats.t.interval(1 - 0.05 / 8, 4, -0.2, stats.sem(NOISE))
    assert (second.difference, second.low, second.high) == pytest.approx((-0.2, low, high))
    assert second.verdict == "better"


@pytest.mark.parametrize(
    ("first", "second", "key", "claim", "takeaway"),
    [
        (-0.2, -0.1, "both_better", "condition", "better"),
        (0.2, 0.1, "both_worse", "not shown", "worse"),
        (-0.2, -0.01, "first_only", "not shown", "once_better"),
        (0, -0.2, "second_only", "not shown", "once_better"),
        (0, 0.2, "second_only", "not shown", "once_worse"),
        (-0.2, 0.2, "opposite", "not shown", "opposite"),
        (-0.01, -0.01, "neither", "not shown", "open"),
    ],
)
def test_the_chapter_and_the_claim_follow_both(first, second, key, claim, takeaway):
    saved = together(made_up("remove", {"SwiGLU": second}), made_up("ladder", {"SwiGLU": first}))
    assert finding(saved).agreement == key
    assert claims.swiglu_wins(saved, SAY)[0] == claim
    for language in LANGUAGES:
        say = Words(language)
        assert say(f"replication.{takeaway}") in text_of("swiglu", "takeaway", saved, language)
        assert say(f"agreement.{key}") in claims.swiglu_wins(saved, say)[1]
    told = training.forest.draw(saved.to_draw(training.forest), Plotter("en", [])).finding
    assert ("Only once did SwiGLU lower" in told) == (takeaway == "once_better")
    assert ("Only once did SwiGLU raise" in told) == (takeaway == "once_worse")
    assert ("not confirmed" in told) == takeaway.startswith("once")


def test_the_confirmed_effects_are_told_first_and_the_unresolved_last():
    saved = together(made_up("remove", {"QKNorm": -0.2}), made_up("ladder", {"SwiGLU": -0.2, "QKNorm": -0.2}))
    text = training.forest.draw(saved.to_draw(training.forest), Plotter("en", [])).finding
    assert text.index("QKNorm") < text.index("SwiGLU") < text.index("RMSNorm")


def test_the_other_chapters_and_claims_heed_the_replication(reference):
    ladder = made_up("ladder", {"RoPE": -0.2})
    reference["study_kv_heads"].rows.loc[lambda rows: rows["variant"] == "GQA 2", "val_loss"] /= 8
    reference["latency"].rows.loc[lambda rows: rows["variant"] == "RMSNorm", "seconds"] *= 1e-6
    alone = together(ladder, reference=reference)
    assert [claim(alone, SAY)[0] for claim in (claims.gqa_quality, claims.rmsnorm_is_faster)] == ["condition", "holds"]
    saved = together(made_up("remove", {"RoPE": 0.2, "GQA": 0.2, "RMSNorm": 0.2}), ladder, reference=reference)
    for claim in (claims.gqa_quality, claims.rmsnorm_is_faster):
        verdict, evidence = claim(saved, SAY)
        assert verdict == "not shown" and "raised the loss: +0.200" in evidence
    assert SAY("replication.opposite") in text_of("rope", "takeaway", saved)
    assert SAY("replication.once_worse") in text_of("gqa", "takeaway", saved)


@pytest.mark.parametrize(
    ("options", "column", "value"),
    [
        ({"complete": False}, "lr", 0.01),
        ({"profile": "quick"}, "lr", 0.01),
        ({}, "val_loss", np.nan),
        ({}, "non_embedding", 800),
    ],
)
def test_a_flawed_replication_gives_no_verdict_and_leaves_the_ladders(options, column, value):
    other = made_up("remove", {"SwiGLU": 0.2}, **options)
    other.rows.loc[other.rows["variant"] == "undo SwiGLU", column] = value
    found = finding(together(other, made_up("ladder", {"SwiGLU": -0.2})))
    assert (found.agreement, found.outcome) == ("no_verdict", "better")


@pytest.mark.parametrize(("plan", "shared"), [("add", "RMSNorm"), ("remove", "no dropout")])
def test_the_same_pair_on_the_same_text_confirms_nothing(plan, shared):
    gains = dict.fromkeys(STEPS, -0.2)
    saved = together(made_up(plan, gains, data_sha256="ladder"), made_up("ladder", gains))
    found = {name: own.agreement for name, own in replication.findings(*pair_of(saved)).items()}
    assert found == {**dict.fromkeys(STEPS, "both_better"), shared: "same_runs"}


def test_only_what_differs_is_named():
    ladder = made_up("ladder", passes=1)
    text = wording.differences(ladder, made_up("remove", passes=2, search_seeds=3), SAY)
    assert all(
        words in text for words in ("ladder.txt, and remove.txt", "most 1 and 2", "rate: 1 and 3", "out of Qwen3")
    )
    text = wording.differences(ladder, made_up("add", passes=1, data_sha256="ladder"), SAY)
    assert "same text" in text and not re.search(r"\d and \d", text)


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_forest_shows_both_and_the_lesson_says_where_both_come_from(language):
    saved = together(made_up("remove", {"RoPE": -0.1, "GQA": 0.3}), made_up("ladder", {"RoPE": -0.2, "GQA": -0.2}))
    plotter = Plotter(language, [])
    say = plotter.say
    drawing = gallery.draw(training.forest, saved.to_draw(training.forest), plotter)
    assert list(drawing.data.query("variant == 'RoPE'")["difference"]) == pytest.approx([-0.2, -0.1])
    squares = [line.get_xydata() for line in drawing.figure.axes[0].lines if line.get_marker() == "s"]
    assert squares[STEPS.index("GQA")][0] == pytest.approx([0.3, STEPS.index("GQA")], abs=0.2)
    for name, key in (("RoPE", "both_better"), ("GQA", "opposite")):
        assert say(f"agreement_of.{key}", changes=say.subject([name])) in drawing.finding
    assert list(drawing.data.query("reference == 'GPT-2'")["variant"]) == ["RMSNorm", "all the steps", "control"]
    assert language == "en" or not untranslated(drawing.data, "forest")

    evidence = {section.name: section.items for section in lesson_of(saved, language, drawn=True).pages["evidence"]}
    (figure,) = [item.value for item in evidence["training"] if item.kind == "figure"]
    assert (
        "remove.txt" in figure.basis and say("replication.remove") in figure.basis and "--plan remove" in figure.needs
    )
    assert say("replication.caption_remove") in figure.caption and say("replication.caption_texts") in figure.caption
    for change in ("gqa", "rope", "rmsnorm", "swiglu", "qknorm"):
        assert any(len(re.findall(r"\\\[.*?\\\]", item.text)) == 2 for item in evidence[change])


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """Made-up shipped results, and the reader's empty folder."""
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "cpu")
    monkeypatch.setattr(shipped, "REPLICATION", tmp_path / "cpu" / "replication")
    shipped.REPLICATION.mkdir(parents=True)
    made_up("ladder").save(shipped.FOLDER)
    made_up("remove").save(shipped.REPLICATION)
    (tmp_path / "mine").mkdir()
    return tmp_path / "mine"


def default_report(folder):
    saved = SavedResults.read(folder)
    saved.borrow()
    return saved


def test_the_shipped_replication_is_borrowed_once_it_is_finished(lab):
    _, second = pair_of(default_report(lab))
    assert origins.cautions(second, SAY) == [SAY("basis.shipped", device="CPU", date="2026-01-01")]
    assert "reports/cpu/replication/ablation.csv" in origins.runs(default_report(lab).used(), lab, SAY)["file"][1]
    assert not origins.cautions(pair_of(SavedResults.read(shipped.FOLDER))[1], SAY)
    made_up("remove", complete=False).save(shipped.REPLICATION)
    assert pair_of(default_report(lab))[1] is None


@pytest.mark.parametrize("plans", [("ladder", "remove"), ("add", "ladder")])
def test_two_plans_in_one_folder_are_compared_in_either_order(lab, plans):
    made_up(plans[0]).save(lab)
    earlier = history.set_aside(lab, "ablation")
    made_up(plans[1]).save(lab)
    ladder, second = pair_of(default_report(lab))
    assert ladder.settings["plan"] == "ladder" and {ladder.folder, second.folder} == {lab, earlier}


def test_an_own_replication_is_called_passed_over_only_when_it_is(lab):
    made_up("remove").save(lab)
    ladder, second = pair_of(default_report(lab))
    assert second.folder == lab and not ladder.replaces_own_run
    made_up("remove", profile="quick").save(lab)
    ladder, second = pair_of(default_report(lab))
    assert second.folder == shipped.REPLICATION and second.replaces_own_run
