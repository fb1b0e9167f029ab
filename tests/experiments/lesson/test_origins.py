"""Whose result a figure shows, and the command that makes it again."""

import importlib
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

import lab
from experiments import homework
from experiments.catalog.experiments import all_experiments
from experiments.harness import cli, history, provenance, results, shipped
from experiments.lesson import origins
from experiments.lesson.saved import SavedResults
from experiments.render.words import Words
from tests.support import ROOT, edit_json, pretend_edit

SAY = Words("en")
OUT = Path("my results", "T4 班")


def with_own(tmp_path, name, change=lambda meta: None):
    for path in results.files(shipped.FOLDER, name):
        shutil.copy(path, tmp_path)
    meta = results.load_meta(tmp_path, name)
    change(meta)
    edit_json(tmp_path / f"{name}.json", **meta)
    return borrowing(tmp_path)


def borrowing(folder):
    saved = SavedResults.read(folder)
    saved.borrow()
    return saved


def test_this_machines_times_and_memory_are_never_borrowed(tmp_path):
    saved = borrowing(tmp_path)
    assert saved.find("latency") is None and saved.find("kv_memory") is None
    (label,) = origins.cautions(saved.find("ablation"), SAY)
    meta = results.load_meta(shipped.FOLDER, "ablation")
    assert meta["date"] in label and meta["machine"]["device"] in label


def test_a_finished_run_replaces_the_shipped_one_even_after_a_quick_one(tmp_path):
    assert with_own(tmp_path, "ablation").find("ablation").folder == tmp_path
    place = history.set_aside(tmp_path, "ablation")
    saved = with_own(tmp_path, "ablation", lambda meta: meta["settings"].update(profile="quick"))
    assert saved.find("ablation").folder == place


@pytest.mark.parametrize(
    "change", [lambda meta: meta.update(complete=False), lambda meta: meta["settings"].update(profile="quick")]
)
def test_a_run_that_concludes_nothing_leaves_the_shipped_one_and_is_mentioned(tmp_path, change):
    found = with_own(tmp_path, "ablation", change).find("ablation")
    assert found.folder == shipped.FOLDER and "--own" in origins.cautions(found, SAY)[-1]


def test_an_outdated_result_is_marked_whether_or_not_it_is_shipped(tmp_path, monkeypatch):
    today = {"source": provenance.source("study_recall"), "source_format": provenance.SOURCE_FORMAT}
    saved = with_own(tmp_path, "study_recall", lambda meta: meta.update(today, complete=True))
    used = [saved.find("study_recall"), saved.borrowed["study_recall"]]
    assert origins.runs(used, tmp_path, SAY)[SAY("runs.code")][0] == SAY("runs.current")
    pretend_edit(monkeypatch, "qwen3/model.py")
    assert list(origins.runs(used, tmp_path, SAY)[SAY("runs.code")]) == [SAY("runs.edited")] * 2


def test_a_result_that_recorded_no_source_is_not_called_current(reference):
    del reference["latency"].meta["source"]
    assert list(origins.runs([reference["latency"]], shipped.FOLDER, SAY)[SAY("runs.code")]) == [SAY("runs.unrecorded")]


def test_drift_is_noticed_and_only_the_readers_own_run_gets_advice(reference, tmp_path):
    latency = reference["latency"]
    latency.rows["seconds"] = 0.06
    assert not origins.drift(latency, SAY)
    latency.rows.loc[latency.rows["study"] == "ladder", "seconds"] = 0.133
    assert "60 ms at one time and 133 ms at another" in origins.drift(latency, SAY)
    assert SAY("basis.drift_advice") not in origins.drift(latency, SAY)
    latency.folder = tmp_path
    assert SAY("basis.drift_advice") in origins.drift(latency, SAY)


class Parsed(Exception):
    pass


def parsed(command, monkeypatch):
    """Follow a command through lab.py and torchrun, as far as its own parser."""
    from torch.distributed.run import get_args_parser

    def stop_after_parsing(parser, argv):
        raise Parsed(super(cli.Parser, parser).parse_args(argv))

    def started(words, **_):
        launched[:] = words[1:]
        return subprocess.CompletedProcess(words, 0)

    program, *launched = shlex.split(command)
    with monkeypatch.context() as patch:
        patch.setattr(cli.Parser, "parse_args", stop_after_parsing)
        patch.setattr(lab, "set_up", lambda extra: None)
        patch.setattr(subprocess, "run", started)
        patch.setenv(origins.LAUNCHER, "")
        if launched[0] == "lab.py":
            assert lab.main(launched[1:]) == 0
        if program == "torchrun":
            launched = ["-m", "torch.distributed.run", *launched]
        flag, module, *options = launched
        assert flag == "-m"
        if module == "torch.distributed.run":
            ranks = get_args_parser().parse_args(options)
            module, options = ranks.training_script, ranks.training_script_args
        with pytest.raises(Parsed) as found:
            importlib.import_module(module).main(options)
    return found.value.args[0]


@pytest.mark.parametrize("launcher", ["lab.py", ""])
def test_every_command_parses_writes_to_the_reports_folder_and_names_its_texts(reference, monkeypatch, launcher):
    monkeypatch.setenv(origins.LAUNCHER, launcher)
    saved = SavedResults()
    saved.compare([shipped.FOLDER, shipped.FOLDER])
    commands = {origins.command_for(name, OUT): None for name in all_experiments() if name != "train"}
    commands |= {origins.command_of(result, OUT): result for result in [*reference.values(), saved.devices]}
    assert any("torchrun" in command for command in commands)
    for command, result in commands.items():
        assert command.startswith("python lab.py ") == bool(launcher) and command.count("--out") == 1
        args = parsed(command, monkeypatch)
        assert args.out == OUT
        files = getattr(args, "data", None) or []
        for file in files if isinstance(files, list) else [files]:
            assert result is None or f"Save as {file} " in origins.needs(result, SAY)


def test_the_shipped_pages_commands_start_from_a_clone_and_spare_the_shipped_results(reference):
    assert origins.command_of(reference["peers"], shipped.FOLDER) == "python lab.py peers --out results/mine"


def test_the_launcher_tells_the_report_how_it_was_started(monkeypatch):
    monkeypatch.setenv(origins.LAUNCHER, "")
    monkeypatch.setattr("sys.argv", ["../lab.py"])
    monkeypatch.setattr(lab, "set_up", lambda extra: None)
    monkeypatch.setattr(subprocess, "run", lambda words, **_: subprocess.CompletedProcess(words, 0))
    lab.main(["report"])
    assert origins.command_for("latency", Path("out")) == "python ../lab.py latency --out out"


def test_the_peers_command_comes_with_what_installs_every_engine_of_its_result(reference):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert set(origins.EXTRAS.values()) <= set(extras)
    assert set(reference["peers"].rows["engine"]) == {"ours", *origins.EXTRAS}
    assert '".[peers,llama,ctranslate2]"' in origins.needs(reference["peers"], SAY)


def test_a_courses_report_commands_keep_the_course(monkeypatch):
    saved = SavedResults()
    saved.compare([shipped.FOLDER, shipped.FOLDER])
    course = Path("my course.toml")
    for command in (origins.report_command(OUT, course), origins.command_of(saved.devices, OUT, course)):
        assert parsed(command, monkeypatch).course == course


def test_an_exercises_commands_write_the_file_that_they_then_mark(monkeypatch, tmp_path):
    write, mark = origins.homework_commands("qwen3_from_scratch.py", OUT).splitlines()
    monkeypatch.chdir(tmp_path)
    assert parsed(write, monkeypatch).out is None
    homework.main([])
    assert Path(shlex.split(mark)[-1]).is_file() and parsed(mark, monkeypatch)


def test_the_shipped_pages_mark_no_result_as_edited():
    pages = [(shipped.FOLDER / name).read_text("utf-8") for name in ("evidence.md", "evidence.zh.md")]
    assert not [
        language for language, page in zip(("en", "zh"), pages, strict=True) if Words(language)("runs.edited") in page
    ]
