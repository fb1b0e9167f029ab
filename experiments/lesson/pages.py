"""Saved results -> the lesson and its evidence, as HTML and Markdown. Nothing is measured, and no model is built."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.analysis import choice
from experiments.harness import shipped, written
from experiments.harness.shipped import Shipped
from experiments.harness.terminal import notice
from experiments.lesson import slides, walkthrough
from experiments.lesson.course_file import Course
from experiments.lesson.facts import Facts
from experiments.lesson.lesson import Lesson
from experiments.lesson.saved import SavedResults
from experiments.lesson.widgets import stills
from experiments.render import documents, gallery, prose, redrawing
from experiments.render.chart import all_charts
from experiments.render.plotter import Plotter
from experiments.render.words import LANGUAGES, suffix


@dataclass(frozen=True)
class Page:
    """One file, and the addresses that lead from it."""

    lesson: Lesson
    name: str  # index or evidence
    kind: str  # html or md

    def file(self, name: str = "", language: str = "") -> str:
        return f"{name or self.name}{suffix(language or self.lesson.say.language)}.{self.kind}"

    def address(self, anchor: str) -> str | None:
        """`evidence` alone is the top of that page."""
        if anchor in self.lesson.pages:
            return self.file(anchor)
        page = self.lesson.page_of(anchor, self.name)
        if page is None:
            return None
        return f"#{anchor}" if page == self.name else f"{self.file(page)}#{anchor}"

    def linked(self, text: str) -> str:
        """A link to #anchor finds its page, or becomes plain text if the course has dropped its target."""

        def link(found: re.Match[str]) -> str:
            address = self.address(found[2])
            return f"[{found[1]}]({address})" if address else found[1]

        return re.sub(r"\[([^\[\]]+)\]\(#([\w-]+)\)", link, text)

    def terms(self) -> prose.Terms:
        """Without what stands in brackets after a term."""
        glossary = self.lesson.glossary()
        return {re.split("[（(]", own.value)[0].strip(): (self.address(own.anchor) or "", own.text) for own in glossary}


def write(folder: Path, saved: SavedResults, presets: dict[str, Any], course: Course) -> None:
    """`presets` holds the facts of further models for the page's calculator."""
    used = saved.used()
    own = [result for result in used if not isinstance(result, Shipped)]
    models = gallery.model_names([*own, *saved.compared, *used])  # the reader's models get the first colours
    facts = {language: Facts(saved, Plotter(language, models)) for language in LANGUAGES}
    for (_, language), document in course.documents.items():
        for block in document.blocks:
            facts[language].require_known(block)
    pictures = {
        name: redrawing.save_figure(chart, saved.to_draw(chart), models, folder) for name, chart in all_charts().items()
    }
    for language in LANGUAGES:
        lesson = Lesson(course, facts[language], pictures, folder, presets)
        _write_lesson(lesson)
        _save(folder / f"walkthrough{suffix(language)}.html", "walkthrough.html.j2", walkthrough.content(lesson))
    gallery.warn_of_fonts()
    for result in own:
        if result.folder not in (None, folder, shipped.REPLICATION):
            notice(f"Drawn from {result.folder}, which fits the report better than the latest {result.name}.")
    if outdated := sorted({result.name for result in own if not choice.is_current(result)}):
        notice(f"The code was edited after these were measured: {', '.join(outdated)}. The table of runs says so.")
    for file, problem in saved.problems.items():
        notice(f"Left out of the report, {file}: {problem}")


def _write_lesson(lesson: Lesson) -> None:
    language = lesson.say.language
    content = {
        "lesson": lesson,
        "say": lesson.say,
        "prose": prose,
        "suffix": suffix(language),
        "slides": slides.write(lesson),
        "has_notes": walkthrough.has_notes,
        "font_notice": language != "en" and not gallery.cjk_font(),
    }
    for name, sections in lesson.pages.items():
        for widget in (item.value for section in sections for item in section.items if item.kind == "widget"):
            stills.save(widget, lesson.folder / gallery.FOLDER, language)
        for page in (Page(lesson, name, "html"), Page(lesson, name, "md")):
            _save(lesson.folder / page.file(), f"page.{page.kind}.j2", content | {"page": page})


def _save(path: Path, template: str, content: dict[str, Any]) -> None:
    text = documents.render(Path(__file__).with_name("templates") / template, content)
    written.write(path.parent, path.name, text.encode())
