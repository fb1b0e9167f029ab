import re
import shutil
import string
from dataclasses import replace
from xml.etree import ElementTree

import pptx
import pytest
import torch
from matplotlib import font_manager
from matplotlib.image import imread

import common
from experiments import kv_memory, latency, report
from experiments.catalog.experiments import all_experiments
from experiments.harness import results, specs
from experiments.latency import ladder_figures
from experiments.latency import measuring as timings
from experiments.latency import summary as latency_summary
from experiments.lesson import outline, walkthrough
from experiments.render import gallery, prose, redrawing, words
from experiments.render.chart import all_charts
from experiments.render.excerpts import excerpt
from experiments.render.plotter import Plotter
from tests.support import CPU, GPT2_SPEC, HOSTILE, QWEN3_SPEC, ROOT, edit_json, pretend_edit


def svg_text(path):
    return "".join(ElementTree.parse(path).getroot().itertext())


def both_pages(folder, kind):
    return "".join((folder / f"{name}.{kind}").read_text("utf-8") for name in ("index", "evidence"))


def copy_results(folder, place):
    return shutil.copytree(folder, place, ignore=shutil.ignore_patterns("figures", "*.html", "*.md", "*.pptx"))


def test_each_figure_has_its_files_in_both_languages(folder):
    names = [path.stem for path in (folder / "figures").glob("*.csv")]
    names = [name for name in names if not all_experiments()[all_charts()[name].result].shipped]
    assert {"architecture", "kv_context", "kv_waterfall", "roofline", "ladder", "kv_heads", "batching"} < set(names)
    for name in names:
        assert re.search("[一-鿿]", svg_text(folder / "figures" / f"{name}.zh.svg")), name
        assert imread(folder / "figures" / f"{name}.png").shape[:2] == (1080, 1920)


def test_a_hostile_name_stays_text(folder):
    assert HOSTILE in svg_text(folder / "figures" / "kv_context.svg")
    assert HOSTILE in set(results.load(folder, "kv_memory").rows["model"])
    for name in ("evidence.md", "evidence.zh.md"):
        text = "\n".join(line for line in (folder / name).read_text("utf-8").splitlines() if line[:4] != "    ")
        assert r"\<b\>\$x\$\|=1" in text and HOSTILE not in text


def test_the_default_report_is_complete_and_labels_what_it_borrows(folder):
    assert "Not run yet" not in both_pages(folder, "html")
    page = (folder / "evidence.html").read_text("utf-8")
    figures = dict(re.findall(r'<article id="figure-(\w+)">(.*?)</article>', page, re.S))
    assert {"forest", "qknorm", "length", "recall", "lossy", "peers", "roofline"} < set(figures)
    for name, html in figures.items():
        assert ("not measured on your machine" in html) == all_experiments()[all_charts()[name].result].shipped, name
    assert "timings are from another machine" in figures["peers"]


def test_the_default_decode_takes_the_native_step_and_says_so(folder, compiler):
    steps = latency_summary.study(results.load(folder, "latency"), "decode").query(
        "status == 'ok' and variant == 'fast'"
    )
    assert steps["model"].nunique() == 2 and steps["note"].str.contains("native_step").all()
    assert "These steps ran with the native step" in both_pages(folder, "md")


def test_with_no_compiler_no_step_is_called_accelerated(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    sweep = replace(timings.PROFILES["quick"], contexts=(16,), repeats=1, studies=("decode", "ladder", "swaps"))
    result = timings.measure([specs.parse(GPT2_SPEC)], sweep, torch.float32, CPU)
    (not_fast,) = result.rows.query("variant == 'fast'").itertuples()
    assert not_fast.status == "skipped" and "C++ compiler" in not_fast.note
    assert set(latency_summary.latency(result).query("study != 'ladder' and status == 'ok'")["path"]) == {"eager"}
    assert "需要 C++ 编译器" in ladder_figures.ladder.draw(result, Plotter("zh", [GPT2_SPEC])).finding


def test_a_cell_past_the_context_is_a_row_and_is_mentioned(folder):
    decode = latency_summary.study(results.load(folder, "latency"), "decode")
    assert set(decode.query("model == @HOSTILE and context == 200")["status"]) == {"past_context"}
    assert "context is shorter than 200" in both_pages(folder, "md")


@pytest.mark.usefixtures("tiny_report")
def test_a_redraw_of_own_results_runs_no_model_and_names_what_is_bad_or_lacking(folder, tmp_path, monkeypatch):
    own, other = (copy_results(folder, tmp_path / name) for name in ("laptop", "T4 班"))
    edit_json(own / "latency.json", format_version=99)
    (own / "kv_memory.csv").write_text("model\n", encoding="utf-8")
    monkeypatch.delattr(common.Decoder, "run")
    report.main(["--out", str(own), "--own", "--compare", str(other), str(folder), "--device", "cpu"])
    page = both_pages(own, "html")
    assert "newer release" in page and "kv_memory.csv lacks the column" in page
    assert 'id="figure-wavelengths"' in page and "T4 班" in svg_text(own / "figures" / "devices.svg")
    assert f"python -m experiments.ablation --profile laptop --study qknorm --out {own}" in page
    assert "comes with the lab" not in page


def test_a_font_installed_after_matplotlibs_first_run_is_used(monkeypatch):
    font = gallery.cjk_font()
    if font is None:
        pytest.skip("needs a Chinese font")
    before = [entry for entry in font_manager.fontManager.ttflist if entry.name not in gallery.CJK_FONTS]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", before)
    assert gallery.cjk_font.__wrapped__() == font


def test_without_a_chinese_font_the_slides_are_english_and_say_so(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gallery, "cjk_font", lambda: None)
    gallery.write_figures(results.load(folder, "numerics"), tmp_path)
    figures = tmp_path / "figures"
    assert (figures / "norm_error.zh.png").read_bytes() == (figures / "norm_error.png").read_bytes()
    assert "相对误差" in svg_text(figures / "norm_error.zh.svg") and "No Chinese font" in capsys.readouterr().err


def test_both_languages_have_every_sentence_with_the_same_values():
    for key, texts in words.catalogue().items():
        en, zh = ({part[1] for part in string.Formatter().parse(texts[side]) if part[1]} for side in words.LANGUAGES)
        assert en == zh, key


def test_every_excerpt_is_still_in_the_source():
    found = [excerpt(chart.code) for chart in all_charts().values() if chart.code]
    found += [
        stop["code"]
        for name in filter(walkthrough.has_notes, outline.CHAPTERS)
        for stop in walkthrough.stops(name, "en")
    ]
    assert len(found) > 30 and not [piece.place for piece in found if "no longer defines" in piece.code]


def test_a_model_keeps_its_colour_whatever_else_is_drawn():
    first, second = (
        Plotter("en", ["gpt2", "qwen3-0.6b"]),
        Plotter("zh", ["other", "Qwen/Qwen3-0.6B", "openai-community/gpt2"]),
    )
    assert first.colour("gpt2") == second.colour("openai-community/gpt2") != first.colour("qwen3-0.6b")
    assert first.colour("qwen3-0.6b") == second.colour("Qwen/Qwen3-0.6B") != second.colour("other")


@pytest.mark.slow
def test_the_committed_results_redraw_whole_to_the_committed_findings(tmp_path):
    committed = ROOT / "reports" / "cpu"
    copy = copy_results(committed, tmp_path / "cpu")
    report.main(["--redraw", "--out", str(copy)])
    before, after = (both_pages(home, "md") for home in (committed, copy))
    assert all(page.stat().st_size < 5_000_000 for page in copy.glob("*.html"))
    assert "These files were left out" not in after and "Not run yet" not in after
    assert re.findall("^> .*", after, re.M) == re.findall("^> .*", before, re.M)


@pytest.mark.slow
def test_other_runs_in_the_folder_cost_the_report_nothing(tmp_path, monkeypatch, capsys):
    drawn = []

    def note_sources(folder, saved, calculator, course):
        found = (saved.find(chart.result, *chart.studies) for chart in all_charts().values())
        drawn.append([result and result.rows.to_csv() for result in found])

    monkeypatch.setattr("experiments.lesson.pages.write", note_sources)
    monkeypatch.setattr(gallery, "write_figures", lambda result, out: None)
    monkeypatch.setattr(timings.Bench, "run", lambda self, cell: [{"variant": "eager", "seconds": 1.0}])
    monkeypatch.setitem(timings.PROFILES, "quick", replace(timings.PROFILES["quick"], contexts=(16, 32)))
    place = ["--device", "cpu", "--out", str(tmp_path)]
    both = ["--models", GPT2_SPEC, QWEN3_SPEC, *place]

    latency.main([*both, "--study", "ladder"])
    report.main(both)
    assert "ladder" not in results.load(tmp_path, "latency").settings["studies"]  # it measured only what it lacked
    kv_memory.main([*both, "--context", "16", "--dtype", "bfloat16"])
    latency.main(["--models", GPT2_SPEC, *place, "--study", "prefill", "decode"])
    latency.main([*both, "--context", "16", "--study", "kv_heads"])
    capsys.readouterr()
    report.main(place)
    assert drawn[0] == drawn[1] and "[latency" not in capsys.readouterr().err

    latency.main([*both, "--study", "kv_heads", "--repeats", "9"])
    report.main(place)
    assert [name for name, old, new in zip(all_charts(), *drawn[1:], strict=True) if old != new] == ["kv_heads"]
    pretend_edit(monkeypatch, "qwen3/model.py")
    report.main(both)
    assert results.load(tmp_path, "latency").settings["studies"] == list(timings.QUICK_STUDIES)


def test_a_comparison_is_remembered_until_it_is_given_again(folder, tmp_path, monkeypatch):
    compared = []
    monkeypatch.setattr("experiments.lesson.pages.write", lambda out, saved, *_: compared.append(len(saved.compared)))
    own = copy_results(folder, tmp_path / "own")
    for options in (["--compare", str(folder)], [], ["--compare"], []):
        report.main(["--redraw", "--out", str(own), *options])
    assert compared == [2, 2, 0, 0]


def test_a_result_with_nothing_for_a_figure_removes_the_old_one(folder, tmp_path, no_layout):
    shutil.copytree(folder / "figures", tmp_path / "figures")
    result = results.load(folder, "latency")
    result.tables["rows"] = result.rows.query("study == 'ceilings'")
    gallery.write_figures(result, tmp_path)
    assert not list(tmp_path.glob("figures/ladder.*")) and (tmp_path / "figures" / "kv_context.svg").exists()


def test_a_figure_is_drawn_again_only_if_its_data_or_its_files_changed(reference, tmp_path, no_layout, monkeypatch):
    result = reference["numerics"]
    drawings = []
    draw = gallery.draw
    monkeypatch.setattr(gallery, "draw", lambda *arguments: drawings.append(1) or draw(*arguments))

    def redrawn():
        drawings.clear()
        return redrawing.save_figure(all_charts()["wavelengths"], result, [], tmp_path), bool(drawings)

    first, _ = redrawn()
    assert redrawn() == (first, False)
    for name in ("wavelengths.zh.png", ".drawn/wavelengths"):
        (tmp_path / "figures" / name).write_bytes(b"edited")
        assert redrawn() == (first, True)
    result.rows["value"] *= 2
    assert redrawn()[0]["en"].finding != first["en"].finding


def test_the_lesson_its_slide_and_the_evidence_show_one_table(folder):
    def table(name):
        return re.search(r"^\|  \|.*?\n\n", (folder / name).read_text("utf-8"), re.M | re.S)[0]

    assert table("index.md") == table("evidence.md")
    shown = prose.table(table("index.md"))
    assert shown.head == ["", HOSTILE, "qwen3-tiny", "ratio", "of size", "of parts"]
    assert {"parameters", "weights", "cache per token", "peak memory", "time to the first token", "time per token"} <= {
        row[0] for row in shown.rows
    }
    early = list(pptx.Presentation(folder / "slides.pptx").slides)[:5]
    tables = [shape.table for slide in early for shape in slide.shapes if shape.has_table]
    main_rows = [row for row in shown.rows if row[0] in ("parameters", "cache per token", "time per token")]
    assert [shown.head, *main_rows] in [[[cell.text for cell in row.cells] for row in own.rows] for own in tables]
    assert results.load(folder, "latency").meta["machine"]["device"] in (folder / "index.md").read_text("utf-8")
