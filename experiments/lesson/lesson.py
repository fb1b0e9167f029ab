"""A course's documents in one language, with their facts and pictures. The pages and the slides both show this."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from experiments.catalog.changes import CHANGES
from experiments.five_parts.table import side_by_side
from experiments.lesson import course_file, exhibits, origins, outline, widgets
from experiments.lesson.chapters.claims import verdicts
from experiments.lesson.course_file import Course
from experiments.lesson.document import Block
from experiments.lesson.facts import Code, Facts
from experiments.lesson.saved import NotRun
from experiments.render import prose
from experiments.render.chart import all_charts
from experiments.render.documents import markdown_text
from experiments.render.excerpts import Excerpt
from experiments.render.formulas import Formula
from experiments.render.tables import Table
from experiments.render.words import catalogue

# The reading time is an estimate from these three, for a student who reads with care.
WORDS_PER_MINUTE = 150
CHINESE_CHARACTERS_PER_MINUTE = 260
MINUTES_PER_EXHIBIT = 0.3  # a picture, a listing or a formula, without its text
MARK = "←"  # in a listing's comment, for the line to look at
_CHINESE = "[\u3000-\u9fff\uff00-\uffef]"


@dataclass(frozen=True)
class Item:
    kind: str  # a block's; or `missing`, `method` or `exercise`
    text: str = ""  # Markdown
    value: Any = None  # what it shows beside the text
    anchor: str = ""
    label: str = ""  # how a table's numbers were got, for its slide


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    items: list[Item]
    number: int | None = None  # of a chapter

    @property
    def heading(self) -> str:
        return f"{self.number}. {self.title}" if self.number else self.title

    @property
    def minutes(self) -> int:
        shown = [item.value for item in self.items if item.value is not None and item.kind != "slide"]
        texts = [item.text for item in self.items] + [getattr(value, "reading", "") for value in shown]
        text = re.sub(r"\]\(\S+\)", "", " ".join(texts))
        reading = len(re.findall(_CHINESE, text)) / CHINESE_CHARACTERS_PER_MINUTE
        reading += len(re.findall("[A-Za-z][!-~]*", text)) / WORDS_PER_MINUTE
        return max(1, round(reading + MINUTES_PER_EXHIBIT * len(shown)))

    def text_of(self, kind: str) -> str:
        return next((item.text for item in self.items if item.kind == kind), "")


class Lesson:
    def __init__(
        self, course: Course, facts: Facts, pictures: exhibits.Pictures, folder: Path, presets: dict[str, Any]
    ) -> None:
        """`presets` holds the facts of further models, for the moving pictures."""
        self.course = course
        self.facts = facts
        self.saved = facts.saved
        self.plotter = facts.plotter
        self.say = facts.plotter.say
        self.pictures = pictures
        self.folder = folder
        self.presets = presets
        self.shown_widgets: set[str] = set()  # each appears once, since its script finds its controls by id
        self.documents = {
            name: own for (name, language), own in course.documents.items() if language == self.say.language
        }
        self.chapters = [self._section(name, number) for number, name in enumerate(course.chapters, 1)]
        # The opening quotes the reading time, so a draft of it is timed first. The draft must use up no widget.
        in_chapters = set(self.shown_widgets)
        minutes = sum(section.minutes for section in (self._section(outline.OPENING), *self.chapters))
        self.shown_widgets = in_chapters
        facts.values["lesson"] = {
            "minutes": minutes,
            "command": Code(origins.report_command(folder, course.path)),
            "has_every_change": {change.name.lower() for change in CHANGES} <= set(course.chapters),
            "chapters": self.say.clauses(chapter.title for chapter in self.chapters),
        }
        self.opening = self._section(outline.OPENING)
        self.title = course.titles.get(self.say.language, self.opening.title)
        sections = [self.opening, *self.chapters, *map(self._section, outline.APPENDICES)]
        evidence = [replace(own, items=self._items(own.name, is_evidence=True)) for own in sections]
        drawn = {item.anchor for own in evidence for item in own.items}
        for section, own in zip(sections, evidence, strict=True):
            own.items.extend(item for item in _methods(section) if item.anchor not in drawn)
        self.pages = {  # a page's name -> its sections. The first has the page's title for its heading
            "index": [own for own in sections if own.items or own.number or own.name == outline.OPENING],
            "evidence": [own for own in evidence if _has_content(own) or own.name == outline.OPENING],
        }

    def page_of(self, anchor: str, asking: str) -> str | None:
        """The page that has this anchor, the asking one first. A course may have dropped it."""
        for page in sorted(self.pages, key=lambda page: page != asking):
            for section in self.pages[page]:
                if anchor == f"section-{section.name}" or any(item.anchor == anchor for item in section.items):
                    return page
        return None

    def key_points(self) -> list[Item]:
        """The heading above each `::: key`, with the anchor of its slide."""
        found = []
        for chapter in self.chapters:
            place = Item("heading", chapter.title, anchor=f"section-{chapter.name}")
            for item in chapter.items:
                if item.kind == "slide":
                    place = replace(place, anchor=item.anchor)
                elif item.kind == "heading":
                    place = replace(place, text=item.text)
                elif item.kind == "key":
                    found.append(place)
        return found

    def balance(self) -> Table:
        """What each change buys and costs, in plain text."""
        changes = [chapter for chapter in self.chapters if chapter.name != outline.NOT_A_CHANGE]
        rows = [[re.split("[:：]", own.title)[0], own.text_of("buys"), own.text_of("costs")] for own in changes]
        plain = [[title, *map(prose.one_line, sides)] for title, *sides in rows if any(sides)]
        return Table([self.say(f"page.{column}") for column in ("chapter", "buys", "costs")], plain)

    def glossary(self) -> list[Item]:
        return [item for section in self.pages["index"] for item in section.items if item.kind == "term"]

    def _section(self, name: str, number: int | None = None) -> Section:
        return Section(name, prose.one_line(self.documents[name].title), self._items(name), number)

    def _items(self, chapter: str, is_evidence: bool = False) -> list[Item]:
        blocks = self.documents[chapter].evidence if is_evidence else self.documents[chapter].lesson
        items: list[Item] = []
        for block in blocks:
            if is_evidence and course_file.starts_slide(block):
                items.append(Item("slide", value=block.argument or block.kind))
            try:
                if self.facts.holds(block.condition):
                    items += self._shown(chapter, block)
            except NotRun as lacking:
                (name,) = lacking.args
                title = self.say(f"result.{name}") if f"result.{name}" in catalogue() else name
                missing = Item("missing", self.say("page.missing", title=title), origins.command_for(name, self.folder))
                if missing not in items:
                    items.append(missing)
        return items

    def _shown(self, chapter: str, block: Block) -> Iterator[Item]:
        kind, name = block.kind, block.argument
        if kind == "slide":
            yield Item(kind, value=name, anchor=f"{chapter}-{name}")
        elif kind == "code":
            yield Item(kind, value=Excerpt(name.rpartition("/course/")[2], block.text, (MARK,)))
        elif kind == "math":
            yield Item(kind, value=Formula(block.text))
        elif kind == "image":
            yield Item(kind, value=exhibits.own_image(Path(name), block.text, self.folder))
        elif kind == "figure":
            yield from self._figure(name)
        elif kind == "others":
            yield from (item for name in _unplaced_charts() if self.pictures[name] for item in self._figure(name))
        elif kind == "widget":
            if name not in self.shown_widgets and (widget := widgets.build(name, self)):
                self.shown_widgets.add(name)
                yield Item(kind, value=widget, anchor=f"widget-{name}")
        elif kind == "comparison":
            yield from self._comparison()
        elif kind == "claims":
            for ruling in verdicts.rulings(self.saved, self.say, self.folder):
                yield Item("claim", value=ruling, anchor=f"claim-{ruling.name}")
        elif kind == "glossary":
            for number, line in enumerate(prose.formulas_as_text(block.text).splitlines(), 1):
                term, _, meaning = line.replace("：", ": ", 1).partition(": ")
                yield Item("term", meaning, term, f"term-{number}")
        elif kind == "mistake":
            yield Item(kind, self._filled(block), exhibits.mistake(name, self), f"mistake-{name}")
        elif kind == "runs":
            yield Item(kind, value=origins.runs_and_cautions(self.saved, self.folder, self.say))
        elif kind in ("keys", "route"):
            yield Item(kind)
        elif text := self._filled(block):
            yield Item(kind, text)

    def _filled(self, block: Block) -> str:
        text = self.facts.fill(block.text)
        if block.kind in ("list", "table") or text.startswith(">"):
            return text
        return re.sub(f"(?<={_CHINESE})\n", "", text)  # or a line's end would become a space between two sentences

    def _comparison(self) -> Iterator[Item]:
        pair = self.saved.pair()
        if pair is None:
            raise NotRun("five_parts")
        found = side_by_side(pair, self.saved.five_parts(), self.say)
        if found.method:
            yield Item("note", markdown_text(found.method))
        yield Item(
            "table",
            prose.markdown_table(found.table),
            value=found.on_slide,
            label=self.say("label.times", device=self.say.device(pair.device)),
        )
        if found.findings:
            yield Item("text", markdown_text(self.say.sentences(*found.findings)))
        yield Item("note", markdown_text(found.conditions))

    def _figure(self, name: str) -> Iterator[Item]:
        if figure := exhibits.figure(all_charts()[name], self):
            yield Item("figure", value=figure, anchor=f"figure-{name}")


def _methods(section: Section) -> Iterator[Item]:
    """For the evidence page: how each figure and each mistake of a lesson's section was measured."""
    for item in section.items:
        if item.kind == "figure":
            yield replace(item, kind="method")
        elif item.kind == "mistake":
            yield Item("exercise", item.value.task, item.value, f"exercise-{item.value.exercise}")


def _has_content(section: Section) -> bool:
    """An appendix needs more than its introduction."""
    return any(section.number or item.kind not in ("slide", "text") for item in section.items)


def _unplaced_charts() -> list[str]:
    """Those of no chapter of the lab's, such as a new experiment's."""
    documents = [course_file.labs_own(name, "en") for name in course_file.LABS_OWN]
    placed = {block.argument for found in documents for block in found.blocks if block.kind == "figure"}
    return [name for name in all_charts() if name not in placed and name not in outline.FIGURES_LEFT_OUT]
