import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pptx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lxml import html

from experiments.lesson import course_file, outline, slides
from experiments.lesson.slides import deck, lecture, pieces, theme
from experiments.lesson.slides.pieces import Paragraph, Slide
from experiments.lesson.widgets.scene import Box, Line, Scene, Text
from experiments.lesson.widgets.widget import Frame
from experiments.render.excerpts import Excerpt
from experiments.render.tables import Table
from experiments.render.words import LANGUAGES, Words
from tests.experiments.drawing import lesson_of, saved_of
from tests.support import HOSTILE, ROOT

SUFFIXES = pytest.mark.parametrize("suffix", ["", ".zh"])


def squeezed(text):
    return re.sub(r"\s", "", text).replace("−", "-")


def shown(slide):
    return "".join(node.text or "" for node in slide.element.xpath(".//a:t"))


def notes(slide):
    return slide.notes_slide.notes_text_frame.text


@SUFFIXES
def test_the_pages_link_to_a_wide_deck_with_titles_notes_and_nothing_outside(folder, suffix):
    name = f"slides{suffix}.pptx"
    assert f'href="{name}"' in (folder / f"index{suffix}.html").read_text("utf-8")
    assert f"({name})" in (folder / f"index{suffix}.md").read_text("utf-8")
    opened = pptx.Presentation(folder / name)
    assert opened.slide_width * 9 == opened.slide_height * 16 and 30 <= len(opened.slides) <= 45
    assert opened.element.xpath("p:sldMasterIdLst/following-sibling::*[1]/p:notesMasterId")
    for slide in opened.slides:
        title = slide.shapes.title.text
        assert title and notes(slide)
        assert all(shape.text_frame.text for shape in slide.placeholders), title
        ids = slide.element.xpath(".//p:cNvPr/@id")
        assert len(ids) == len(set(ids)), title
        assert all(slide.element.xpath(".//p:pic//p:cNvPr/@descr")), title
        for shape in slide.shapes:
            assert 0 <= shape.left <= shape.left + shape.width <= opened.slide_width, title
            assert 0 <= shape.top <= shape.top + shape.height <= opened.slide_height, title


@SUFFIXES
@pytest.mark.parametrize("is_reference", [False, True])
def test_every_question_and_takeaway_of_the_page_is_whole_on_a_slide_and_every_finding_in_its_notes(
    folder, suffix, is_reference
):
    folder = ROOT / "reports" / "cpu" if is_reference else folder
    page = html.fromstring((folder / f"index{suffix}.html").read_text("utf-8"))
    deck_slides = pptx.Presentation(folder / f"slides{suffix}.pptx").slides
    texts = [squeezed(shown(slide)) for slide in deck_slides]
    spoken = [squeezed(notes(slide)) for slide in deck_slides]
    assert len(texts) <= 45

    def place(box, among):
        text = squeezed(box.find("p").text_content())
        return next((index for index, own in enumerate(among) if text in own), None)

    boxes = [box for kind in ("question", "takeaway", "published") for box in page.find_class(kind)]
    left_out = [box for box in boxes if place(box, texts) is None]
    after = [box.xpath("preceding-sibling::*[@class='place'][1]/@id")[0] for box in left_out]
    assert len(boxes) >= 18 and after == [name.replace("/", "-") for name in outline.EXTRA_SLIDES]
    for question, answer in zip(page.find_class("question"), page.find_class("answer"), strict=True):
        if question not in left_out:
            assert deck_slides[place(question, texts)].slide_layout.name == "question"
            assert place(answer, spoken) == place(question, texts) + 1
    for finding in page.find_class("finding"):
        if label := finding.findtext("strong"):
            text = squeezed(finding.text_content().removeprefix(label))
            (slide,) = [slide for slide, own in zip(deck_slides, spoken, strict=True) if text in own]
            assert slide.element.xpath(".//p:pic")


def planned(reference, tmp_path, language="en", **course):
    course = replace(course_file.default(), **course)
    lesson = lesson_of(saved_of(reference), language, drawn=True, course=course)
    lesson.folder = tmp_path  # for the pictures that it keeps
    return lecture.slides(lesson)


def test_the_clock_runs_without_a_gap(reference, tmp_path, no_layout):
    clocks = [re.findall(r"\d+:\d\d", slide.notes[0]) for slide in planned(reference, tmp_path)]
    assert [start for start, _, _ in clocks] == ["0:00", *(end for _, end, _ in clocks[:-1])]
    assert {total for _, _, total in clocks} == {clocks[-1][1]}
    assert 80 <= int(clocks[-1][1].partition(":")[0]) <= 95


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_lecture_fits_one_slide_to_a_point_and_ends_with_the_five_changes(reference, tmp_path, no_layout, language):
    reference["latency"].meta["machine"]["device_type"] = "cuda"  # which adds a slide
    lecture_slides = planned(reference, tmp_path, language)
    names = [slide.name for slide in lecture_slides]
    assert len(set(names)) == len(names) <= 45
    (table,) = lecture_slides[-1].pieces
    assert [row[0] for row in table.rows] == ["GQA", "RoPE", "RMSNorm", "SwiGLU", "QKNorm"]
    assert not [note for slide in lecture_slides for note in slide.notes if re.search("slider|[Ss]lide |滑块", note)]
    (norms,) = [slide.pieces[0] for slide in lecture_slides if slide.name == "rmsnorm/norms"]
    say = Words(language)
    outcomes = {say("widget_norms.same"): "same", say("widget_norms.changed"): "changed"}
    texts = [shape.text for scene in norms.scenes for shape in scene.shapes if isinstance(shape, Text)]
    assert [outcomes[text] for text in texts if text in outcomes] == ["same", "changed", "same", "same"]


def test_the_opening_and_the_summary_follow_the_chapters(reference, tmp_path, no_layout):
    cover, _, measures, *_, summary = planned(reference, tmp_path, chapters=("cache", "gqa"))
    assert "GQA" in cover.pieces[0].text and "RoPE" not in cover.pieces[0].text
    introduced = " ".join(piece.label + piece.text for piece in measures.pieces)
    assert "perplexity" in introduced and "SmolLM2" in introduced
    table, *key_points = summary.pieces
    assert [row[0] for row in table.rows] == ["GQA"] and len(key_points) == 3


def test_a_course_can_ask_for_an_extra_slide_and_skip_the_summary(reference, tmp_path, no_layout):
    asked = planned(reference, tmp_path, slides=("beyond", "beyond/names", "summary"))
    assert [slide.name for slide in asked] == ["opening", "beyond/memories", "beyond/names", "summary"]
    assert planned(reference, tmp_path, skipped_slides=("summary",))[-1].name == "beyond/memories"


def test_hostile_text_stays_text_in_every_kind_of_shape(tmp_path):
    name = HOSTILE + "&amp;\x1b\x00\uffff"
    scene = Scene(100, [Text(170, 50, name), Box(0, 0, 9, 9), Line(((0, 0), (0, 50)))])
    exhibits = (Table([name], [[name]]), Excerpt(name, name), Frame(name, [scene], name))
    hostile = [Slide(name, name, [exhibit, Paragraph(name)], [name], name) for exhibit in exhibits]
    deck.build(hostile, Words("zh")).save(tmp_path / "deck.pptx")
    opened = pptx.Presentation(tmp_path / "deck.pptx")
    safe = HOSTILE + r"&amp;\x1b\x00" + "\ufffd"
    assert [shown(slide).count(safe) for slide in opened.slides] == [5, 4, 4]
    assert {notes(slide) for slide in opened.slides} == {safe}


LONG_TEXTS = st.builds(
    str.__mul__, st.sampled_from(["A short sentence. ", "缓存很大。", "x", "y = 1\n"]), st.integers(1, 900)
)
LONG_PIECES = st.one_of(
    st.builds(Paragraph, LONG_TEXTS),
    st.builds(Excerpt, st.just(""), LONG_TEXTS),
    st.builds(lambda text, rows: Table(["", ""], [[text[: 3000 // rows], "z"]] * rows), LONG_TEXTS, st.integers(1, 30)),
)


def letters(piece):
    if isinstance(piece, Table):
        return squeezed("".join(cell for row in piece.rows for cell in row))
    return squeezed(piece.text if isinstance(piece, Paragraph) else piece.code)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(LONG_PIECES, min_size=1, max_size=3))
def test_what_is_too_long_for_a_slide_goes_on_to_the_next_and_nothing_is_lost(content):
    pages = pieces.spread(Slide("name", "Title", content))
    assert "".join(letters(piece) for page in pages for piece in page.pieces) == "".join(map(letters, content))
    for page in pages:
        size, picture = pieces.sizes(page.pieces)
        assert size >= 16 and sum(pieces.height(piece, size, picture) for piece in page.pieces) <= theme.BODY.height


def test_without_python_pptx_the_stale_deck_goes_and_a_notice_says_why(tmp_path, monkeypatch, capsys):
    (tmp_path / "slides.pptx").write_bytes(b"old")
    monkeypatch.setitem(sys.modules, "pptx", None)
    assert slides.write(SimpleNamespace(say=Words("en"), folder=tmp_path)) is None
    assert not (tmp_path / "slides.pptx").exists() and "pip install python-pptx" in capsys.readouterr().err
