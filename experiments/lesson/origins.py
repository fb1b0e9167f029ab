"""Where a figure's numbers come from: how they were got, the command that gets them again, and the table of runs."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from experiments.ablation import wording
from experiments.analysis import choice
from experiments.catalog.experiments import all_experiments
from experiments.harness import memory, shipped
from experiments.harness.launcher import LAUNCHER, as_typed
from experiments.harness.results import Result
from experiments.harness.terminal import printable, readable
from experiments.latency import summary as latency_summary
from experiments.lesson.saved import SavedResults
from experiments.render.plotter import Plotter
from experiments.render.tables import Table, table
from experiments.render.words import Words, catalogue, number

READERS_FOLDER = Path("results", "mine")  # for the commands on the shipped pages, which are read in a fresh clone
EXTRAS = {"transformers": "peers", "llama.cpp": "llama", "CTranslate2": "ctranslate2"}  # what installs each peer
PERPLEXITIES = ("probe", "surgery", "mistakes")  # the results whose numbers in the lesson depend on a text
_SAVED_COMMAND = re.compile(r"(?:python|torchrun --nproc-per-node (?P<ranks>\d+)) -m experiments\.(?P<rest>.*)", re.S)


def command_for(name: str, folder: Path) -> str:
    """The command that adds this experiment to the report in `folder`."""
    return _command(all_experiments()[name].command.split(), folder)


def report_command(folder: Path, course: Path | None = None) -> str:
    """The command that measures the reader's own machine."""
    return _command(_with_course(["report"], course), folder).rpartition(" --out ")[0]


def command_of(result: Result, folder: Path, course: Path | None = None) -> str:
    """The command that makes this result again, in `folder`."""
    words, ranks = _saved_words(result)
    return _command(_with_course(words, course), folder, ranks)


def _with_course(words: list[str], course: Path | None) -> list[str]:
    """Without its course, `report` would draw the whole lesson over these pages."""
    return [*words, "--course", str(course)] if course and words[0] == "report" else words


def homework_commands(file: str, folder: Path) -> str:
    """One writes the homework, and the other marks this file of it."""
    commands = [_command(words, folder) for words in (["homework"], ["grade", f"homework/{file}"])]
    return "\n".join(command.rpartition(" --out ")[0] for command in commands)


def needs(result: Result, say: Words) -> str:
    """Where to get the text files that this result's command reads, and the engines that it runs."""
    words, _ = _saved_words(result)
    sentences = []
    for file in _values("--data", words):
        key = f"text_source.{Path(file).name}"
        sentences.append(say(key if key in catalogue() else "text_source.own", file=printable(file)))
    if result.name == "peers" and "rows" in result.tables:
        timed = set(result.rows.loc[result.rows["status"] == "ok", "engine"])
        if engines := [engine for engine in EXTRAS if engine in timed]:
            command = f'pip install -e ".[{",".join(EXTRAS[engine] for engine in engines)}]"'
            sentences.append(say("peers.install", engines=say.series(engines), command=command))
    return say.sentences(*sentences)


def _saved_words(result: Result) -> tuple[list[str], str | None]:
    """The command's name and options, without its folder; and its number of ranks under torchrun."""
    try:
        if found := _SAVED_COMMAND.fullmatch(result.meta["command"]):
            name, *options = shlex.split(found["rest"])
            groups = _grouped(options)
            return [name, *(word for group in groups if group[0] != "--out" for word in group)], found["ranks"]
    except ValueError:  # an edited file
        pass
    return all_experiments()[result.name].command.split(), None


def _grouped(words: Sequence[str]) -> list[list[str]]:
    """Each option, with its values."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append(word.split("=", 1))
        else:
            groups[-1].append(word)
    return groups


def _values(option: str, words: Sequence[str]) -> list[str]:
    return [value for group in _grouped(words) if group[0] == option for value in group[1:]]


def _command(words: Sequence[str], folder: Path, ranks: str | None = None) -> str:
    """Started the way that this report was: after lab.py, the reader's own Python has no torch."""
    launcher = os.environ.get(LAUNCHER)
    if folder.resolve() == shipped.FOLDER:
        launcher = "lab.py"
        folder = READERS_FOLDER
    name, *options = words
    module = ["-m", f"experiments.{name}"]
    if ranks:
        start = ["torchrun", "--nproc-per-node", ranks, *module]
    elif launcher:
        start = [name]
    else:
        start = ["python", *module]
    if launcher:
        start = ["python", launcher, *start]
    return printable(readable(as_typed([*start, *options, "--out", str(folder)]))).replace("\n", " ")


def label(kind: str, result: Result, say: Words) -> str:
    """`basis` in a few words, for the lesson and the slides."""
    key = f"label.{kind}" if f"label.{kind}" in catalogue() else "label.measured"
    sentences = [say(key, device=printable(say.device(str(result.meta["machine"].get("device")))))]
    if result.name in PERPLEXITIES:
        sentences.append(say("label.text", text=text_of(result, say)))
    if isinstance(result, shipped.Shipped) and kind not in ("estimated", "published"):
        sentences.append(say("label.shipped"))
    return say.sentences(*sentences, "" if result.meta["complete"] else say("label.unfinished"))


def text_of(result: Result, say: Words) -> str:
    """A reader's own file may have the name of one of our texts."""
    name = str(result.settings["data"])
    if _is_in_the_reference(result) and f"text_name.{name}" in catalogue():
        return say(f"text_name.{name}")
    return printable(say.term(name))


def _is_in_the_reference(result: Result) -> bool:
    return result.folder is not None and result.folder.resolve().is_relative_to(shipped.FOLDER)


def _meter_of(result: Result) -> str:
    device_type = result.meta["machine"]["device_type"]
    is_traced = device_type == "mps" or memory.TRACED in result.meta.get("basis", {}).values()
    return "traced" if is_traced else device_type


def basis(kind: str, result: Result, plotter: Plotter, studies: Sequence[str] = ()) -> str:
    """`kind` is a key in the [basis] table of the text, and `studies` are those that the figure shows."""
    say = plotter.say
    machine = result.meta["machine"]
    meter = say(f"basis.meter_{_meter_of(result)}") if kind == "meter" else ""
    sentences = [say(f"basis.{kind}", device=say.device(str(machine.get("device"))), meter=meter)]
    if kind == "trained":
        sentences.append(wording.scale_of(result, say))
    elif kind in ("both", "meter", "timed"):
        if "dtype" in result.settings:
            sentences.append(say("basis.dtype", dtype=result.settings["dtype"]))
        models = result.settings.get("models", {})
        if random := [plotter.name(name) for name in models if models[name]["weights"] == "random"]:
            sentences.append(say("basis.random", models=say.listing(random)))
    if "prefill" in studies and _has_single_prefill(result):
        sentences.append(say("basis.once"))
    return say.sentences(*sentences, *cautions(result, say))


def _has_single_prefill(result: Result) -> bool:
    repeats = latency_summary.timed_rows(result, "prefill").groupby(["model", "variant", "context", "batch"]).size()
    return bool((repeats == 1).any())


def cautions(result: Result, say: Words) -> list[str]:
    found = []
    if isinstance(result, shipped.Shipped):
        found.append(say("basis.shipped", device=result.meta["machine"]["device"], date=result.meta["date"]))
        if result.replaces_own_run:
            found.append(say("basis.passed_over"))
    if not result.meta["complete"]:
        found.append(say("basis.unfinished"))
    return found


def drift(result: Result, say: Words) -> str:
    """Advice is only for a run that the reader can repeat."""
    times = latency_summary.drift(result) if result.name == "latency" else None
    if not times:
        return ""
    caution = say("basis.drift", quickest=number(times[0]), slowest=number(times[1]))
    if _is_in_the_reference(result):
        return caution
    return say.sentences(caution, say("basis.drift_advice"))


def runs_and_cautions(saved: SavedResults, folder: Path, say: Words) -> tuple[Table, list[str]]:
    used = saved.used()
    return table(runs(used, folder, say), say), [caution for result in used if (caution := drift(result, say))]


def runs(used: Sequence[Result], folder: Path, say: Words) -> pd.DataFrame:
    fields = ("device", "threads", "system", "python", "torch", "commit")
    rows = []
    for result in used:
        if result.folder is None:
            continue
        if isinstance(result, shipped.Shipped):
            place = Path("reports/cpu", result.folder.relative_to(shipped.FOLDER), f"{result.name}.csv")
            file = say("runs.shipped", file=place.as_posix())
        else:
            file = (result.folder.resolve() / f"{result.name}.csv").relative_to(folder.resolve()).as_posix()
        state = "current" if choice.is_current(result) else "edited"
        code = say(f"runs.{state}" if "source" in result.meta else "runs.unrecorded")
        rows.append([file, result.meta.get("date"), *(result.meta["machine"].get(key) for key in fields), code])
    return pd.DataFrame(rows, columns=[say(f"runs.{key}") for key in ("file", "date", *fields, "code")])
