"""What a chapter shows beside its text: a figure, a recorded mistake, or an instructor's own picture."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from experiments.ablation import wording
from experiments.catalog.experiments import all_experiments
from experiments.course import gaps
from experiments.course.exercises import EXERCISES
from experiments.harness import written
from experiments.harness.terminal import printable
from experiments.lesson import origins
from experiments.lesson.saved import NotRun
from experiments.mistakes.columns import CORRECT, EXERCISE_OF
from experiments.render import gallery
from experiments.render.chart import Chart
from experiments.render.excerpts import Excerpt, excerpt
from experiments.render.tables import Table
from experiments.render.words import number, suffix

if TYPE_CHECKING:
    from experiments.lesson.lesson import Lesson

LINE_BREAK = "↵"
Pictures = Mapping[str, Mapping[str, gallery.Picture]]  # by chart and language


@dataclass(frozen=True)
class Figure:
    name: str
    title: str
    caption: str
    picture: gallery.Picture
    label: str  # how and where, in a few words
    basis: str  # the same in full
    code: Excerpt | None
    command: str
    needs: str  # where to get the command's text files

    @property
    def reading(self) -> str:
        return f"{self.caption} {self.picture.finding}"


@dataclass(frozen=True)
class Mistake:
    prompt: str
    outcomes: Table  # a row for the right code and one for the wrong: what the model writes, and its perplexity
    exercise: str
    exercise_title: str
    task: str  # the exercise, as the homework sheet gives it
    start: str  # which file holds it
    homework: str  # the commands that write it and mark it
    explanation: str  # of the outcomes
    label: str
    basis: str
    command: str


@dataclass(frozen=True)
class Image:
    name: str  # its path in the report's folder
    description: str
    content: bytes

    @property
    def media_type(self) -> str:
        return "image/png" if self.content.startswith(b"\x89PNG") else "image/jpeg"


def figure(chart: Chart, lesson: "Lesson") -> Figure | None:
    """None if its result has nothing for it."""
    say, plotter, folder = lesson.say, lesson.plotter, lesson.folder
    if chart.result in all_experiments() and not lesson.saved.find(chart.result):
        raise NotRun(chart.result)
    result = lesson.saved.find(chart.result, *chart.studies)
    if result is None or not lesson.pictures[chart.name]:
        return None
    found = Figure(
        name=chart.name,
        title=say(f"{chart.name}.title"),
        caption=say(f"{chart.name}.caption"),
        picture=lesson.pictures[chart.name][say.language],
        label=origins.label(chart.basis, result, say),
        basis=origins.basis(chart.basis, result, plotter, chart.studies),
        code=excerpt(chart.code) if chart.code else None,
        command=origins.command_of(result, folder, lesson.course.path),
        needs=origins.needs(result, say),
    )
    second = lesson.saved.replication_of(result)
    if chart.name != "forest" or second is None:
        return found
    basis = say("replication.basis", basis=origins.basis(chart.basis, second, plotter))
    command = say("replication.command", command=origins.command_of(second, folder))
    return replace(
        found,
        caption=wording.caption_of_both(result, second, say),
        basis=say.sentences(found.basis, basis, wording.differences(result, second, say)),
        needs=say.sentences(found.needs, origins.needs(second, say), command),
    )


def mistake(name: str, lesson: "Lesson") -> Mistake:
    say = lesson.say
    result = lesson.saved.need("mistakes")
    rows = result.rows.drop_duplicates("mistake").set_index("mistake")
    if not {CORRECT, name} <= set(rows.index):
        raise NotRun("mistakes")
    right, wrong = rows.loc[CORRECT], rows.loc[name]
    model = lesson.plotter.name(right["model"])
    head = [say("mistake.code"), say("mistake.writes", model=model), say("column.perplexity")]
    outcomes = [
        [say(f"mistake.{key}"), _in_one_line(row["text"]), number(row["perplexity"])]
        for key, row in (("right", right), ("wrong", wrong))
    ]
    ratio = {end: number(wrong[end]) for end in ("ratio", "low", "high")}
    sizes = {key: result.settings[key] for key in ("windows", "tokens", "prefilled", "data")}
    has_line_break = any(LINE_BREAK in text for _, text, _ in outcomes)
    basis = [
        say("mistake.basis", model=model, **ratio, **sizes),
        *origins.cautions(result, say),
        origins.needs(result, say),
    ]
    exercise = EXERCISE_OF[name]
    place = [own.name for own in EXERCISES].index(exercise)
    return Mistake(
        prompt=_in_one_line(result.settings["prompt"]),
        outcomes=Table(head, outcomes),
        exercise=exercise,
        exercise_title=say("mistake.exercise", number=place + 1, target=EXERCISES[place].target),
        task=_task(place + 1, say.language),
        start=say("mistake.homework", file=EXERCISES[place].file),
        homework=origins.homework_commands(EXERCISES[place].file, lesson.folder),
        explanation=say.sentences(say("mistake.perplexity"), say("mistake.line_break") if has_line_break else ""),
        label=origins.label("measured", result, say),
        basis=say.sentences(*basis),
        command=origins.command_of(result, lesson.folder),
    )


def _in_one_line(text: str | float) -> str:
    return "" if pd.isna(text) else printable(str(text).replace("\n", LINE_BREAK))


def _task(exercise: int, language: str) -> str:
    sheet = gaps.sheet(f"homework{suffix(language)}.md")
    found = re.search(rf"^### {exercise}\. .*?\n(.*?)^#", sheet, re.M | re.S)
    assert found is not None
    return found[1].strip()


def own_image(file: Path, description: str, folder: Path) -> Image:
    """Copied beside the figures, for the Markdown page."""
    content = file.read_bytes()
    image = Image("", description, content)
    name = f"{gallery.FOLDER}/own-{hashlib.sha256(content).hexdigest()[:12]}.{image.media_type.partition('/')[2]}"
    written.write(folder, name, content)
    return replace(image, name=name)
