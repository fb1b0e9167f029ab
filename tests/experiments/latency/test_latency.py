"""What the timings run, the bytes that they count, and the ceilings that bound them."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

import qwen3
from common import costs, fast
from experiments import report
from experiments.catalog.declaration import LOSSY
from experiments.harness import devices, specs, timing
from experiments.latency import ceilings, latency_plan, roofline_figures
from experiments.latency import measuring as latency
from experiments.latency import part_figures as parts
from experiments.latency import summary as latency_summary
from experiments.latency.step_bytes import step_bytes
from experiments.lesson.saved import SavedResults
from experiments.render.plotter import Plotter
from tests.experiments.drawing import said
from tests.support import CPU, MOE, QWEN3, QWEN3_SPEC, perturbed_model

CUDA = torch.device("cuda")
GIB = 2**30
EAGER = list(latency_plan.EAGER)


@pytest.fixture(autouse=True)
def small_ceilings(monkeypatch):
    monkeypatch.setattr(ceilings, "READ_ROWS", 64)
    monkeypatch.setattr(ceilings, "SQUARE_SIZES", (16, 32))


def measured(*studies, **changes):
    sweep = replace(latency.PROFILES["quick"], contexts=(16,), repeats=3, studies=studies, **changes)
    return latency.measure([specs.parse(QWEN3_SPEC)], sweep, torch.float32, CPU)


def finding(chart, result, language="en"):
    return chart.draw(result, Plotter(language, [QWEN3_SPEC])).finding


def test_a_share_is_untouched_by_a_machine_that_slows_down(monkeypatch):
    """Each trial takes a second in the first cell, two in the second, and so on."""
    cells = []

    def interleave(trials, repeats, warm_up=True):
        cells.append(set(trials))
        return {key: [float(len(cells))] * repeats for key in trials}

    monkeypatch.setattr(timing, "interleave", interleave)
    result = measured("ceilings", "decode", "prefill")
    assert len(cells) == 3 and all({"sum", "matvec", "matmul"} <= cell for cell in cells)
    table = latency_summary.latency(result).query("study != 'ceilings'")
    assert set(table["ms"]) == {2000, 3000}
    assert table["bandwidth_share"].tolist() == pytest.approx((table["bytes"] / (64 * 2048 * 4)).tolist())
    assert table["compute_share"].tolist() == pytest.approx((table["flops"] / (2 * 16**3)).tolist())
    assert "apart" not in finding(roofline_figures.roofline, result)

    result.tables["rows"] = result.rows.drop(columns=latency_summary.CEILINGS)  # as the first release saved them
    old = latency_summary.latency(result).query("study != 'ceilings'")
    assert old["bandwidth_share"].tolist() == pytest.approx((1e3 * table["bandwidth_share"] / table["ms"]).tolist())
    assert "measured apart" in finding(roofline_figures.roofline, result)


def test_the_ceilings_ask_for_room_and_the_work_goes_on_without_them(monkeypatch):
    monkeypatch.setattr(ceilings, "READ_ROWS", 2**16)
    monkeypatch.setattr(devices, "free_bytes", lambda device: 2 * GIB if device == CUDA else GIB // 4)
    with pytest.raises(torch.OutOfMemoryError):
        ceilings.Ceilings(CUDA, torch.float16)
    rows = measured("ceilings", "prefill").rows
    assert dict(zip(rows["study"], rows["status"], strict=True)) == {"ceilings": "out_of_memory", "prefill": "ok"}


def matrices(cfg):
    """Rows and columns of a block's Linears."""
    queries, keys = cfg.n_heads * cfg.head_dim, cfg.n_kv_groups * cfg.head_dim
    attention = [(queries, cfg.emb_dim), (keys, cfg.emb_dim), (keys, cfg.emb_dim), (cfg.emb_dim, queries)]
    ffn = [(cfg.hidden_dim, cfg.emb_dim), (cfg.hidden_dim, cfg.emb_dim), (cfg.emb_dim, cfg.hidden_dim)]
    return attention, ffn


def in_8_bits(rows, columns):
    return rows * columns + 4 * rows + 4 * rows  # with a scale and a bias for each row


def in_4_bits(rows, columns):
    return rows * columns // 2 + 2 * rows * columns // 32 + 4 * columns + 4 * rows


def other_bytes(cfg):
    norms = 4 * (cfg.n_layers * 2 * (cfg.emb_dim + cfg.head_dim) + cfg.emb_dim)
    return norms + in_8_bits(cfg.vocab_size, cfg.emb_dim) + costs.kv_bytes(cfg, 20, 1, torch.float32)


@pytest.mark.parametrize(
    ("rungs", "size"),
    [
        (["int8_weights"], in_8_bits),
        (["int8_weights", "fused"], in_8_bits),
        (["int4_weights", "native_linears", "native_step"], in_4_bits),
    ],
)
def test_rounded_weights_count_with_their_scales(rungs, size, compiler):
    cfg = replace(QWEN3, head_dim=16, hidden_dim=64)
    model = fast.climb(perturbed_model(cfg), [*EAGER, *rungs])
    attention, ffn = matrices(cfg)
    assert not model.skipped
    assert step_bytes(model, 20, 1) == cfg.n_layers * sum(size(*shape) for shape in attention + ffn) + other_bytes(cfg)


def test_only_the_active_experts_count():
    attention, ffn = matrices(MOE)
    shapes = [*attention, (MOE.n_experts, MOE.emb_dim), *ffn * MOE.n_active_experts]
    model = fast.climb(perturbed_model(MOE), [*EAGER, "int8_weights"])
    assert step_bytes(model, 20, 1) == MOE.n_layers * sum(in_8_bits(*shape) for shape in shapes) + other_bytes(MOE)


def test_an_8_bit_cache_saves_bytes_only_in_the_native_step(compiler):
    model = perturbed_model(QWEN3)
    weights = 4 * costs.n_multiplied_parameters(QWEN3)
    vectors = 3 * 20 * QWEN3.n_layers * 2 * QWEN3.n_kv_groups
    narrow, wide = vectors * (QWEN3.head_dim + 4), vectors * QWEN3.head_dim * 4
    assert step_bytes(fast.accelerate(model, int8_kv=True), 20, 3) == weights + narrow
    assert step_bytes(fast.climb(model, [*EAGER, "int8_kv"]), 20, 3) == weights + narrow + 2 * wide


def test_the_ladder_ends_with_4_bits(compiler, monkeypatch):
    rungs = latency_plan.ladder_rungs(CPU, all_rungs=True)
    monkeypatch.setattr(latency_plan, "ladder_rungs", lambda *_: {name: rungs[name] for name in list(rungs)[-3:]})
    table = latency_summary.study(measured("ladder"), "ladder")
    assert table["variant"].tolist() == ["int8_weights", "int8_kv", "int4_weights"]
    assert set(table["role"]) == {LOSSY} and table["note"].str.contains("native_step").all()
    assert (table["bytes"].diff().dropna() < 0).all()


@pytest.mark.parametrize(
    ("card_gib", "longest", "most_tokens"),
    [(4, 8192, 8192), (8, 8192, 2**15), (14.7, 8192, 2**16), (79, 32_768, 2**18)],
)
def test_a_cards_default_sizes_follow_its_memory(monkeypatch, card_gib, longest, most_tokens):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(total_memory=card_gib * GIB))
    sweep = latency.sweep_for("quick", specs.parse_all(specs.DEFAULT_MODELS), torch.float16, CUDA)
    assert (sweep.contexts, sweep.most_tokens) == ((128, 1024, longest), most_tokens)
    assert most_tokens * 112 * 1024 + 1.2e9 < 0.7 * card_gib * GIB


def test_the_courses_figures_come_before_any_model_has_all_of_its_own():
    first, later = latency._cells(specs.parse_all(report.FULL_MODELS), latency.PROFILES["full"])
    studies = list(dict.fromkeys(cell.study for cell in first + later))
    assert studies[:6] == ["ceilings", "decode", "prefill", "kv_heads", "sharing", "swaps"]


def test_two_models_take_turns_and_what_does_not_fit_together_runs_apart(monkeypatch):
    groups = []
    interleave = timing.interleave
    monkeypatch.setattr(timing, "interleave", lambda trials, *rest: groups.append(trials) or interleave(trials, *rest))
    models = specs.parse_all([QWEN3_SPEC, f"{QWEN3_SPEC}+bias=true"])
    sweep = replace(latency.PROFILES["quick"], contexts=(16,), repeats=1, studies=("prefill",))
    for room, expected in ((GIB, [4]), (200_000, [2, 2])):
        groups.clear()
        monkeypatch.setattr(devices, "free_bytes", lambda device, room=room: room)
        rows = latency.measure(models, sweep, torch.float32, CPU).rows
        assert [sum(isinstance(key, int) for key in group) for group in groups] == expected
        assert set(rows["status"]) == {"ok"}


@pytest.mark.parametrize(
    ("device", "card_gib", "dtype", "context", "batch"),
    [
        (CUDA, 14.5, torch.float16, 1024, 16),  # the default report on a T4
        (CUDA, 14.5, torch.float32, 2048, 4),  # the lab sheet on a T4
        (CUDA, 78, torch.bfloat16, 1024, 64),
        (CPU, 78, torch.float32, 1024, 1),
    ],
)
def test_on_cuda_the_cache_is_most_of_a_step_and_fits(monkeypatch, device, card_gib, dtype, context, batch):
    weights = 663e6 * dtype.itemsize  # of the twin with 16 KV heads
    free = card_gib * GIB - 1.2 * weights
    monkeypatch.setattr(devices, "free_bytes", lambda device: free)
    assert latency_plan.heads_batch(qwen3.QWEN3_06B, context, 1, dtype, device) == batch
    bytes_per_head = 2 * 28 * 128 * context * batch * dtype.itemsize
    assert (16 + 8 + 4 + 2 + 1) * bytes_per_head < free
    assert (16 * bytes_per_head > weights) == (device == CUDA)


def test_each_kind_of_cache_is_timed_in_the_native_step(compiler):
    result = measured("kinds")
    rows = result.rows
    assert rows["note"].str.contains("native_step").all()
    moved = rows.pivot_table("bytes", "variant", "context")
    growth = moved[64] - moved[16]
    assert growth["full"] == 48 * 2 * 2 * 2 * 16 * 4 and growth["state"] == 0 and 0 < growth["latent"] < growth["full"]
    rows["seconds"] = rows["variant"].map({"full": 0.04, "window": 0.04, "latent": 0.06, "state": 0.01})
    rows["bytes"] = rows["variant"].map({"full": 100, "latent": 60})
    rows["flops"] = rows["variant"].map({"full": 100, "latent": 250})
    found = said(parts.kinds_time, result)
    kinds = {own["variant"]: own for own in found["kinds_time.kind"]}
    assert (kinds["latent"]["reading_share"], kinds["latent"]["times_flops"]) == (0.6, 2.5)
    assert [kinds[name]["time_share"] for name in ("window", "latent", "state")] == pytest.approx([1, 1.5, 0.25])
    assert "path.native_step" in found


@pytest.mark.parametrize(("profile", "expected"), [("quick", False), ("laptop", True), ("full", True)])
def test_only_the_longer_reports_time_the_kinds(profile, expected, tmp_path):
    wanted = report.wanted_by_options([specs.parse(QWEN3_SPEC)], profile, torch.float32, 0, CPU)
    assert ("kinds" in report.lacking(SavedResults.read(tmp_path), wanted, profile)["latency"]) == expected


def test_only_a_long_prefill_is_timed_once():
    limit = costs.forward_flops(specs.parse(QWEN3_SPEC).cfg, 20)
    sweep = replace(latency.PROFILES["quick"], contexts=(16, 32), studies=("prefill",), longest_repeated=limit)
    rows = latency.measure([specs.parse(QWEN3_SPEC)], sweep, torch.float32, CPU).rows
    assert rows.query("variant == 'prefill'")["context"].tolist() == [16, 16, 32]
