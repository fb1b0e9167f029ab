"""The lesson -> its slides. Each shows a stretch of a chapter, and has its prose in the speaker's notes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from experiments.lesson import outline
from experiments.lesson.lesson import Item, Lesson, Section
from experiments.lesson.slides import fitting, theme
from experiments.lesson.slides.pieces import Image, Paragraph, Piece, Slide, spread
from experiments.render import prose, redrawing
from experiments.render.chart import all_charts

MINUTES = 2  # for each slide: 45 of them fill a lecture of 90
PICTURES = ("figure", "widget", "mistake", "image", "route")  # beside one of these, plain paragraphs are spoken
LABELLED = ("question", "published", "takeaway")
NOT_ON_SLIDES = ("buys", "costs", "term", "runs", "method", "exercise")
_BOLD_LEAD = re.compile(r"\*\*([^*]+)\*\* (.+)", re.S)
SPOKEN = ("text", "note", "key", "answer", "mistake")


def slides(lesson: Lesson) -> list[Slide]:
    opening: list[Piece] = [Paragraph(text) for text in prose.paragraphs(lesson.opening.text_of("text"))[:1]]
    planned = [Slide(outline.OPENING, lesson.title, opening, layout="cover")]
    for name in (outline.OPENING, *lesson.course.chapters, *outline.APPENDICES):
        for shown_on, sections in lesson.pages.items():
            for section in (section for section in sections if section.name == name):
                planned += _kept(lesson, section, shown_on == "evidence")
    planned += _summary(lesson)
    pages = [page for slide in planned for page in spread(slide)]
    timed = []
    for index, page in enumerate(pages):
        clock = {"start": _clock(index), "end": _clock(index + 1), "total": _clock(len(pages))}
        timed.append(replace(page, notes=[lesson.say("slides.clock", **clock, name=page.name), *page.notes]))
    return timed


def _clock(slides: int) -> str:
    return "{}:{:02}".format(*divmod(round(slides * MINUTES * 60), 60))


def _kept(lesson: Lesson, section: Section, is_evidence: bool) -> Iterator[Slide]:
    """What stands before the first `::: slide` is for the page alone."""
    stretches: list[list[Item]] = [[]]
    for item in section.items:
        if item.kind == "slide":
            stretches.append([])
        if item.kind not in NOT_ON_SLIDES:
            stretches[-1].append(item)
    for start, *items in stretches[1:]:
        if lesson.course.keeps_slide(section.name, start.value, is_evidence):
            slide = _slide(lesson, section, f"{section.name}/{start.value}", items)
            if slide.pieces:
                yield slide


def _summary(lesson: Lesson) -> Iterator[Slide]:
    """What each change buys and costs. A course with few changes has room for its key points too."""
    balance = lesson.balance()
    pieces: list[Piece] = [balance] if balance.rows else []
    if len(balance.rows) <= 2:
        pieces += _key_points(lesson)
    if pieces and lesson.course.keeps_slide(outline.SUMMARY, "", is_evidence=False):
        notes = [text for chapter in lesson.chapters for text in prose.paragraphs(chapter.text_of("takeaway"))]
        yield Slide(outline.SUMMARY, lesson.say("slides.summary"), pieces, notes, lesson.title)


def _key_points(lesson: Lesson) -> list[Piece]:
    return [Paragraph(prose.one_line(point.text), is_bullet=True) for point in lesson.key_points()]


def _slide(lesson: Lesson, section: Section, name: str, items: list[Item]) -> Slide:
    say = lesson.say
    kinds = {item.kind for item in items}
    notes = [text for item in items for text in _notes(item) if text]
    labels = [item.value.label for item in items if item.kind in ("figure", "mistake")]
    labels += [item.label for item in items if item.label]
    footer = _footer(lesson.title if section.name == outline.OPENING else section.heading, *labels[:1])
    if kinds == {"question"}:
        question = " ".join(text for item in items for text in prose.paragraphs(item.text))
        return Slide(name, say("page.question"), [Paragraph(question)], notes, footer, layout="question")
    unseen = {"heading"}
    if kinds.intersection(PICTURES):
        unseen |= {"text", "note", "key"}
    elif "table" in kinds:
        unseen.add("note")
    if "figure" in kinds:
        unseen.add("answer")  # the finding gives it
    if kinds == {"heading", "published", "takeaway"}:  # the point first, and then its support
        items = sorted(items, key=lambda item: item.kind == "published")
    is_explained = bool(kinds & {"takeaway", "code", "list"})
    pieces = [piece for item in items if item.kind not in unseen for piece in _pieces(lesson, item, is_explained)]
    titles = [prose.one_line(item.text) for item in items if item.kind == "heading"]
    titles += [item.value.title for item in items if item.kind in ("figure", "widget")]
    if "keys" in kinds:
        titles.append(say("slides.route"))
    return Slide(name, titles[0] if titles else section.title, pieces, notes, footer)


def _footer(chapter: str, label: str = "") -> str:
    """If both don't fit, how the numbers were got matters more."""
    both = f"{chapter} · {label}" if label else chapter
    return both if not label or fitting.fits(both, theme.FOOTER.area, theme.FOOTER.size) else label


def _notes(item: Item) -> list[str]:
    if item.kind == "figure":
        return [item.value.picture.finding, item.value.caption, item.value.basis]
    if item.kind == "widget":
        return [item.value.caption, item.value.on_slide.reading if item.value.frames else ""]
    spoken = prose.paragraphs(item.text) if item.kind in SPOKEN else []
    return [*spoken, item.value.basis] if item.kind == "mistake" else spoken


def _pieces(lesson: Lesson, item: Item, is_explained: bool) -> Iterator[Piece]:
    """A picture brings its own sentence, unless other text on the slide explains it."""
    say = lesson.say
    value = item.value
    if item.kind == "figure":
        chart = all_charts()[value.name]
        result = lesson.saved.to_draw(chart)
        if picture := redrawing.for_slide(chart, result, say.language, lesson.plotter.models, lesson.folder):
            yield Image(picture.png, value.caption, is_chart=True)
            if picture.point and not is_explained:
                yield Paragraph(picture.point)
    elif item.kind == "widget":
        if value.frames:
            yield value.on_slide
            if not is_explained:
                yield Paragraph(value.on_slide.reading)
    elif item.kind == "image":
        yield Image(value.content, value.description)
    elif item.kind in ("code", "math"):
        yield value
    elif item.kind == "table":
        yield value or prose.table(item.text)
    elif item.kind == "route":
        if not lesson.key_points():
            yield from (Paragraph(chapter.title, is_bullet=True) for chapter in lesson.chapters)
    elif item.kind == "keys":
        yield from _key_points(lesson)
    elif item.kind == "claim":
        yield Paragraph(value.evidence, say.sentences(value.claim, say.term(value.verdict)) + say("join.colon"))
    elif item.kind == "mistake":
        yield Paragraph(prose.one_line(item.text), say("mistake.title") + say("join.colon"))
        yield Paragraph(value.prompt, say("mistake.prompt"))
        yield value.outcomes
        yield Paragraph(value.explanation)
    elif item.kind == "missing":
        yield from (Paragraph(item.text), Paragraph(value))
    elif item.kind == "text" and (lead := _BOLD_LEAD.fullmatch(item.text)):
        yield Paragraph(" " + prose.one_line(lead[2]), prose.one_line(lead[1]))
    else:
        label = say(f"page.{item.kind}") + say("join.colon") if item.kind in LABELLED else ""
        yield from (Paragraph(text, label, item.kind == "list") for text in prose.paragraphs(item.text))
