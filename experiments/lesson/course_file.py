"""An instructor's course.toml: the title, the chapters and their text, and the slides."""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from common import LabError
from experiments.lesson import document, facts, outline, widgets
from experiments.lesson.document import Block, Document
from experiments.mistakes.columns import EXERCISE_OF
from experiments.render.chart import all_charts
from experiments.render.words import LANGUAGES

KEYS = ("title", "chapters", "slides", "skip_slides", "text")
LABS_OWN = (outline.OPENING, *outline.CHAPTERS, *outline.APPENDICES)


@dataclass(frozen=True)
class Course:
    chapters: tuple[str, ...]
    documents: dict[tuple[str, str], Document]  # by name and language
    titles: dict[str, str]  # by language; without one, the opening's
    slides: tuple[str, ...] | None = None  # CHAPTER/SLIDE, or CHAPTER for those of its lesson; None is every chapter
    skipped_slides: tuple[str, ...] = ()
    path: Path | None = None  # of its file

    def keeps_slide(self, chapter: str, slide: str, is_evidence: bool) -> bool:
        name = f"{chapter}/{slide}"
        is_extra = is_evidence or name in outline.EXTRA_SLIDES
        names = {name} if is_extra else {name, chapter}
        is_chosen = not is_extra if self.slides is None else bool(names & set(self.slides))
        return is_chosen and not names & set(self.skipped_slides)


@cache
def labs_own(name: str, language: str) -> Document:
    return _checked(document.read(outline.FOLDER / name / f"{language}.md"))


def _checked(found: Document) -> Document:
    named: dict[str, Collection[str]] = {"figure": all_charts(), "widget": widgets.names(), "mistake": EXERCISE_OF}
    for block in found.blocks:
        if block.kind in named and block.argument not in named[block.kind]:
            block.refuse(document.unknown(block.kind, block.argument, named[block.kind]))
        if block.kind == "slide" and not re.fullmatch(r"[\w-]+", block.argument):
            block.refuse("a slide's name is one word, as in '::: slide mask'.")
        facts.require_known_groups(block)
    return found


def default() -> Course:
    documents = {(name, language): labs_own(name, language) for name in LABS_OWN for language in LANGUAGES}
    return Course(outline.CHAPTERS, documents, {})


def read(path: Path) -> Course:
    file = _File(path.expanduser())
    for key in file.settings:
        if key not in KEYS:
            file.refuse(document.unknown("key", key, KEYS), key)
    own = file.own_documents()
    added = [name for name in dict.fromkeys(name for name, _ in own) if name not in LABS_OWN]
    chapters = file.names("chapters", "chapter", [*outline.CHAPTERS, *added])
    if chapters == ():
        file.refuse("chapters needs one name or more.", "chapters")
    chapters = chapters or (*outline.CHAPTERS, *added)
    for name in {name for name, _ in own} - {outline.OPENING, *chapters, *outline.APPENDICES}:
        file.refuse(f"{name} has a text, but is not among the chapters.", "text", name)
    shown = (outline.OPENING, *chapters, *outline.APPENDICES)
    documents = {(name, language): _document(name, language, own) for name in shown for language in LANGUAGES}
    names = [name for (chapter, _), found in documents.items() for name in _slide_names(chapter, found)]
    slides = dict.fromkeys([*names, outline.SUMMARY])
    kept, skipped = (file.names(key, "slide", slides) for key in ("slides", "skip_slides"))
    return Course(chapters, documents, file.titles(), kept, skipped or (), path)


def _document(name: str, language: str, own: dict[tuple[str, str], Document]) -> Document:
    """What the instructor's text lacks comes from the lab's: a title, the evidence, or the other language."""
    if name not in LABS_OWN:
        found = own.get((name, language)) or next(found for key, found in own.items() if key[0] == name)
        return replace(found, title=found.title or name)
    ours = labs_own(name, language)
    found = own.get((name, language), ours)
    return replace(found, title=found.title or ours.title, evidence=found.evidence or ours.evidence)


def _slide_names(chapter: str, found: Document) -> list[str]:
    breaks = [block for block in found.blocks if block.kind == "slide"] + list(filter(starts_slide, found.evidence))
    return [chapter, *(f"{chapter}/{block.argument or block.kind}" for block in breaks)]


def starts_slide(block: Block) -> bool:
    """On the evidence page, where each figure is a slide that a course may ask for."""
    return block.kind in ("figure", "claims")


class _File:
    """tomllib gives values without their places, so a refusal looks for the line in the text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.source = document.read_small(path)
        try:
            self.settings = {key.lower(): value for key, value in tomllib.loads(self.source).items()}
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            line = re.search(r"at line (\d+)", str(error))
            place = line[1] if line else self.source.rstrip().count("\n") + 1
            hint = 'Text needs straight quotes ("), and a path needs / in place of \\.'
            raise LabError(f"{path}, line {place}: this is not valid TOML. {error}.\n{hint}") from None

    def refuse(self, problem: str, *words: str) -> NoReturn:
        """The line is that of the last of `words`, each of which is looked for after the one before."""
        code = re.sub(r"(?m)^\s*#.*|\s#[^\"'\n]*$", lambda found: "\n" * found[0].count("\n"), self.source)
        place = 0
        for word in words:
            found = re.compile(rf"(?<![\w/]){re.escape(word)}(?![\w/])", re.I).search(code, place)
            place = found.end() if found else place
        line = code.count("\n", 0, place) + 1
        raise LabError(f"{self.path}, line {line}: {problem}")

    def names(self, key: str, what: str, known: Collection[str]) -> tuple[str, ...] | None:
        if key not in self.settings:
            return None
        given = self.settings[key]
        if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
            self.refuse(f'{key} must be a list of names, such as ["cache", "gqa"].', key)
        names = tuple(name.strip().lower() for name in given)
        for name in names:
            if name not in known:
                alike = [other for other in known if other.startswith(f"{name.partition('/')[0]}/")]
                self.refuse(document.unknown(what, name, alike or known), key, name)
            if names.count(name) > 1:
                self.refuse(f"{name} is listed twice.", key, name, name)
        return names

    def by_language(self, value: Any, *place: str) -> dict[str, str]:
        texts = value if isinstance(value, dict) else dict.fromkeys(LANGUAGES, value)
        texts = {language.lower(): text for language, text in texts.items()}
        if not set(texts) <= set(LANGUAGES) or not all(isinstance(t, str) and t.strip() for t in texts.values()):
            self.refuse(f'{place[-1]} must be "some text", or {{ zh = "…", en = "…" }}.', *place)
        return texts

    def titles(self) -> dict[str, str]:
        titles = self.by_language(self.settings.get("title", {}), "title")
        if any(len(title) > document.LONGEST_TITLE for title in titles.values()):
            self.refuse(f"a title can have {document.LONGEST_TITLE} characters at most.", "title")
        return titles

    def own_documents(self) -> dict[tuple[str, str], Document]:
        table = self.settings.get("text", {})
        if not isinstance(table, dict):
            self.refuse('text must be a table: a line [text], and then lines such as gqa = "my-gqa.md".', "text")
        found = {}
        for name, files in table.items():
            if name.lower() in KEYS:
                self.refuse(f"{name} must stand above [text].", "text", name)
            if not re.fullmatch(r"[\w-]+", name):
                self.refuse("a chapter's name is one word.", "text", name)
            for language, file in self.by_language(files, "text", name).items():
                path = self.path.parent / Path(file.replace("\\", "/")).expanduser()
                if not path.is_file():
                    self.refuse(f"there is no file {path}.", "text", name)
                found[name.lower(), language] = _checked(document.read(path))
        return found
