"""Findings follow the data: each test puts values of its own into the reference run, and expects them back."""

import re

import pytest

from experiments.ablation import figures as training
from experiments.ablation import study_figures
from experiments.ablation import summary as ablation_summary
from experiments.kv_memory.figures import kv_context
from experiments.kv_memory.peak_figures import peak_memory
from experiments.kv_memory.structure_figures import parameters
from experiments.latency import ladder_figures
from experiments.latency import summary as latency_summary
from experiments.probe import inside_figures as insides
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.render.words import catalogue
from experiments.surgery.figures import surgery_cache
from experiments.train_memory.figures import train_memory
from tests.experiments.drawing import put, said


@pytest.mark.parametrize(
    ("memory", "compute", "bound"),
    [(0.8, 0.1, "memory"), (0.1, 0.7, "compute"), (0.2, 0.2, "overhead"), (2, 0.1, "above ceiling")],
)
def test_a_step_is_labelled_by_what_explains_its_time(reference, memory, compute, bound):
    result = reference["latency"]
    (bandwidth, rate), rows = latency_summary.ceilings(result), result.rows
    rows.loc[rows["study"] == "decode", ["seconds", "bytes", "flops"]] = 1.0, memory * bandwidth, compute * rate
    rows[latency_summary.CEILINGS] = bandwidth, rate
    assert set(latency_summary.study(result, "decode")["bound"]) == {bound}


def test_the_quick_profile_concludes_nothing(reference):
    reference["ablation"].meta["settings"]["profile"] = "quick"
    assert set(ablation_summary.effects(reference["ablation"])["verdict"]) == {"too small"}


def test_the_chinese_keeps_to_one_set_of_terms():
    avoided = re.compile("损失的变差|位追踪|形状使|最慢的一对|头维度个数|无法判定|改造|续训|注意力汇(?!点)|留出集")
    assert not [key for key, texts in catalogue().items() if avoided.search(texts["zh"])]


def with_losses(result, losses):
    """Every variant has a loss of 3, but for those that are given."""
    result.rows["val_loss"] = result.rows["variant"].map(losses).fillna(3.0)
    return result


@pytest.mark.parametrize("factor", [1, 2])
def test_the_cache_counts_the_measurements_that_match(reference, factor):
    result = reference["kv_memory"]
    for table in result.tables.values():
        table["kv_bytes_measured"] = factor * table["kv_bytes_formula"]
    (found,) = said(kv_context, result)["kv_context.finding"]
    assert found["cells"] > 0 and found["equal"] == (found["cells"] if factor == 1 else 0)


def test_the_peak_is_told_of_the_model_whose_cache_has_the_largest_share(reference):
    put(reference["kv_memory"], "model == 'openai-community/gpt2'", "kv_bytes_measured", 1e15)
    (found,) = said(peak_memory, reference["kv_memory"])["peak_memory.model"]
    assert (found["model"], found["share"]) == ("gpt2", pytest.approx(1, abs=0.001))


def test_the_shares_of_the_parameters_hold_for_every_model(reference):
    for place, facts in enumerate(reference["kv_memory"].settings["models"].values()):
        facts["parameters"] = {"ffn": 60, "norms": 2, "attention": 38} if place else {"ffn": 30, "attention": 70}
    assert said(parameters, reference["kv_memory"])["parameters.finding"] == [{"ffn": 0.3, "norms": 0.02}]


@pytest.mark.parametrize(("seconds", "is_above"), [(1e3, False), (1e-6, True)])
def test_a_rung_above_the_bandwidth_is_marked(reference, seconds, is_above):
    put(reference["latency"], "study in ['ladder', 'prefill']", "seconds", seconds)
    assert ("ladder.above" in said(ladder_figures.ladder, reference["latency"])) == is_above


def test_the_forest_names_a_rise_and_a_control_that_differs(reference):
    assert not {"forest.worse", "forest.false_alarm"} & set(
        said(training.forest, with_losses(reference["ablation"], {}))
    )
    found = said(training.forest, with_losses(reference["ablation"], {"QKNorm": 4, "control": 4}))
    assert found["forest.worse"][0]["variants"] == "QKNorm" and "forest.false_alarm" in found


def test_fewer_kv_heads_are_told_with_their_effect(reference):
    found = said(study_figures.kv_quality, with_losses(reference["study_kv_heads"], {"MQA": 2.5}))
    effects = {own["variant"]: own["effect"] for own in found["kv_quality.finding"]}
    assert effects["MQA"].startswith("-0.500") and effects["GQA 2"].startswith("+0.000")


@pytest.mark.parametrize(("loss", "key"), [(4, "qknorm.no_gain"), (2, "qknorm.better")])
def test_qk_norm_gets_credit_only_for_a_lower_loss(reference, loss, key):
    assert key in said(study_figures.qknorm, with_losses(reference["study_qknorm"], {"QKNorm": loss}))


def test_a_rate_at_which_only_the_model_without_qk_norm_learns_nothing_is_named(reference):
    result = with_losses(reference["study_qknorm"], {})
    assert "qknorm.lost" not in said(study_figures.qknorm, result)
    put(result, "variant == 'no QKNorm' and lr == 0.3", "val_loss", 9)
    assert said(study_figures.qknorm, result)["qknorm.lost"] == [{"rates": "0.3"}]


def test_the_technique_that_saves_most_is_named(reference):
    put(reference["train_memory"], "variant != 'DDP'", "peak_bytes", 1000)
    put(reference["train_memory"], "variant == 'DDP'", "peak_bytes", 250)
    assert said(train_memory, reference["train_memory"])["train_memory.saves"] == [{"variant": "DDP", "saving": 0.75}]


def test_positions_break_down_where_the_loss_first_rises(reference):
    result = reference["study_length"]
    put(result, "position > 0", "loss", 3, "positions")
    put(result, "variant == 'RoPE 1e4' and position >= 128", "loss", 4, "positions")
    put(result, "variant == 'RoPE 1e6'", "loss", 5, "positions")
    found = said(study_figures.length, result)
    assert found["length.at"] == [{"variant": "RoPE 1e4", "position": 128}]
    assert found["length.worst"] == [{"variant": "RoPE 1e6"}] and "RoPE 1e6" in found["length.holding"][0]["variants"]


@pytest.mark.parametrize(("plan", "sign"), [("ladder", "+ "), ("add", "")])
def test_the_early_and_the_late_leader_are_named_as_their_plan_made_them(reference, plan, sign):
    result = reference["ablation"]
    result.settings["plan"] = plan
    put(result, "tokens >= 0", "loss", 3, "curves")
    put(result, "variant == 'RoPE'", "loss", 2, "curves")
    put(result, "variant == 'GQA' and tokens == tokens.max()", "loss", 1, "curves")
    (found,) = said(training.curves, result)["curves.finding"]
    assert [found[key] for key in ("early", "late", "first", "last")] == [f"{sign}RoPE", f"{sign}GQA", 1, 2]


def test_the_largest_scores_say_which_models_have_qk_norm(reference):
    models = reference["probe"].settings["models"]
    for facts in models.values():
        facts["config"]["qk_norm"] = "none"
    assert "largest_numbers.none" in said(insides.largest_numbers, reference["probe"])
    models["HuggingFaceTB/SmolLM2-135M"]["config"]["qk_norm"] = "rmsnorm"
    assert said(insides.largest_numbers, reference["probe"])["largest_numbers.normed"] == [{"names": "SmolLM2-135M"}]


def test_each_way_to_shrink_a_cache_is_told_with_its_damage(reference):
    for method, ratio in {"mean_pool": 9, "fitted_gqa": 2, "latent": 1}.items():
        put(reference["surgery"], f"method == '{method}'", "ratio", ratio)
    found = said(surgery_cache, reference["surgery"])
    assert [own["times"] for own in found["surgery_cache.times"]] == ["9", "2"]
    assert len(found["surgery_cache.same"]) == 1 and "surgery_cache.limit" in found


def test_a_figures_data_holds_the_whiskers_the_dots_and_the_histogram_that_it_draws(reference):
    def drawing_of(chart):
        result = reference[chart.result]
        return chart.draw(result, Plotter("en", gallery.model_names([result])))

    drawing = drawing_of(surgery_cache)
    segments = [ends[:, 1] for ax in drawing.figure.axes for lines in ax.collections for ends in lines.get_segments()]
    saved = drawing.data[["perplexity_low", "perplexity_high"]].dropna()
    assert sorted(map(tuple, segments)) == sorted(map(tuple, saved.to_numpy()))
    for chart, marker, column in ((study_figures.kv_quality, ".", "run_loss"), (insides.gates, "None", "value")):
        drawing = drawing_of(chart)
        lines = [line for line in drawing.figure.axes[0].lines if line.get_marker() == marker]
        heights = {height for line in lines for height in line.get_ydata()}
        assert len(heights) > 8 and heights <= set(drawing.data[column])
