"""An instructor's course.toml and Markdown: what they choose, and how their mistakes are named."""

import re
import shutil

import PIL.Image
import pptx
import pytest
from lxml import html

from common import LabError
from experiments import report
from experiments.lesson import course_file, document
from experiments.render import gallery
from tests.experiments.lesson.test_pages import dead_links
from tests.experiments.lesson.test_slides import shown
from tests.support import ROOT

OWN = """# 我的 <b>GQA</b>

集合 {q, k} 与 `{{原样}}`，缓存是 {{kv.qwen3}}。<script>alert(1)</script> 见 [RoPE](#section-rope)。

## 第一节

- 一条要点

$$ a^2 + b^2 $$

![示意图](图 1.png)

## 第二节

::: figure kv_context
""".replace("(图 1.png)", "(<图 1.png>)")
COURSE = """title = { zh = "我的课 <i>", en = "My course" }
chapters = ["gqa", "cache"]
skip_slides = ["cache/forget"]

[text]
gqa.zh = "own.md"
"""


def write(folder, course=COURSE, own=OWN, **saved_as):
    PIL.Image.new("RGB", (40, 30), "red").save(folder / "图 1.png")
    (folder / "own.md").write_text(own, **{"encoding": "utf-8", **saved_as})
    (folder / "course.toml").write_text(course, **{"encoding": "utf-8", **saved_as})
    return folder / "course.toml"


@pytest.fixture(scope="module")
def taught(folder, tmp_path_factory):
    """The tests' report, drawn again for a course of two chapters. No figure needs a new layout."""
    home = tmp_path_factory.mktemp("course")
    out = shutil.copytree(folder, home / "out")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(gallery, "_svg")
        report.main(["--redraw", "--out", str(out), "--course", str(write(home))])
    return out


@pytest.mark.parametrize(("suffix", "title"), [("", "My course"), (".zh", "我的课 <i>")])
def test_two_chapters_and_a_title_give_pages_and_decks_that_agree(taught, suffix, title):
    page = html.fromstring((taught / f"index{suffix}.html").read_text("utf-8"))
    assert page.findtext(".//h1") == page.findtext(".//title") == title
    names = [section.get("id").removeprefix("section-") for section in page.iter("section")]
    assert names == ["opening", "gqa", "cache", "calculator", "glossary"]
    headings = [heading.text.strip() for heading in page.iter("h2")][:2]
    assert [heading[:3] for heading in headings] == ["1. ", "2. "]
    assert len(page.find_class("route")[0]) == 2
    assert len(re.findall(r"^## \d", (taught / f"index{suffix}.md").read_text("utf-8"), re.M)) == 2
    evidence = (taught / f"evidence{suffix}.html").read_text("utf-8")
    assert 'id="figure-sharing"' in evidence and 'id="section-rope"' not in evidence

    cover, route, _, *others, summary = pptx.Presentation(taught / f"slides{suffix}.pptx").slides
    assert cover.shapes.title.text == title and "RoPE" not in shown(cover) + shown(route) + shown(summary)
    names = [re.search(r"(\w+)/[\w-]+", slide.notes_slide.notes_text_frame.text)[1] for slide in others]
    chapters = [headings[["gqa", "cache"].index(name)] for name in names]
    assert all(any(heading in shown(slide) for slide in others) for heading in headings)
    assert chapters == sorted(chapters) and set(chapters) == set(headings)
    notes = " ".join(slide.notes_slide.notes_text_frame.text for slide in others)
    assert "cache/mask" in notes and "cache/forget" not in notes


def test_no_link_leads_to_a_dropped_chapter(taught):
    assert dead_links(taught) == []


def test_the_instructors_text_stays_text_and_quotes_the_results(taught):
    page = html.fromstring((taught / "index.zh.html").read_text("utf-8"))
    chapter = page.get_element_by_id("section-gqa")
    assert "集合 {q, k} 与 {{原样}}，缓存是 112 KiB。<script>alert(1)</script> 见 RoPE。" in chapter.text_content()
    assert not chapter.xpath(".//script | .//b")
    assert chapter.find_class("formula") and chapter.find_class("own")[0].get("src").startswith("data:image/png")
    twin = (taught / "index.zh.md").read_text("utf-8")
    assert not re.search(r"(?<!\\)<(script|b|i)>", twin)
    assert (taught / re.search(r"!\[示意图\]\((.*?)\)", twin)[1]).is_file()
    titles = [slide.shapes.title.text for slide in pptx.Presentation(taught / "slides.zh.pptx").slides]
    assert titles[3:6] == ["我的 <b>GQA</b>", "第一节", "第二节"]


def test_a_bom_crlf_and_capitals_change_nothing(tmp_path):
    clean = course_file.read(write(tmp_path))
    messy = COURSE.replace('"gqa", "cache"', '"GQA", " Cache"').replace("chapters", "\nChapters")
    assert course_file.read(write(tmp_path, messy, encoding="utf-8-sig", newline="\r\n")) == clean


def test_a_course_may_add_a_chapter_and_ask_for_a_slide_of_evidence(tmp_path):
    text = 'chapters = ["mine", "gqa"]\nslides = ["mine", "gqa/sharing", "claims/claims"]\n[text]\nmine = "own.md"'
    course = course_file.read(write(tmp_path, text))
    assert course.chapters == ("mine", "gqa") and course.documents["mine", "en"].title == "我的 <b>GQA</b>"
    assert course.keeps_slide("gqa", "sharing", True) and course.keeps_slide("mine", "2", False)
    assert not course.keeps_slide("gqa", "repeat", False) and not course.keeps_slide("gqa", "uptraining", True)


@pytest.mark.parametrize(
    ("course", "line", "cause"),
    [
        ('# chapters = ["gqq"]\nchapters = [\n  "cache",\n  "gqq",\n]', 4, "no chapter 'gqq'.*gqa"),
        ('\ntitel = "x"', 2, "no key 'titel'.*title"),
        ("\ntitle = “课”", 2, "not valid TOML"),
        ('chapters = ["gqa"', 1, "not valid TOML"),
        ('\nchapters = "gqa"', 2, "list of names"),
        ("chapters = []", 1, "one name or more"),
        ('chapters = ["gqa",\n"gqa"]', 2, "listed twice"),
        ("title = 3", 1, "some text"),
        ('title = { fr = "x" }', 1, "zh"),
        (f'title = "{"x" * 101}"', 1, "100 characters"),
        ('chapters = ["gqa"]\nslides = ["gqa/nope"]', 2, "gqa/repeat"),
        ('chapters = ["gqa"]\nslides = ["rope"]', 2, "no slide 'rope'"),
        ('[text]\n\ngqa = "absent.md"', 3, "no file"),
        ('[text]\ngqa = "own.md"\ntitle = "x"', 3, "above"),
        ('chapters = ["cache"]\n[text]\ngqa = "own.md"', 3, "not among"),
    ],
)
def test_a_mistake_in_the_course_file_names_its_line(tmp_path, course, line, cause):
    with pytest.raises(LabError, match=rf"course\.toml, line {line}: .*{cause}"):
        course_file.read(write(tmp_path, course))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("text\n::: figur kv_heads", "no directive 'figur'.*figure"),
        ("text\n::: figure kv_head", "no figure 'kv_head'.*kv_heads"),
        ("text\n::: question Why?", "next line"),
        ("- item\n::: figure kv_heads", "empty line"),
        ("::: note\n{{q, k}}", "no group of facts"),
        ("text\n{{if nothing.here}} more", "no group of facts 'nothing'"),
        ("\n```math\n\\nosuchcommand\n```", "mathtext"),
        ("\n![remote](https://example.org/a.png)", "PNG or JPEG"),
        ("\n![not one](course.toml)", "PNG or JPEG"),
    ],
)
def test_a_mistake_in_a_chapter_names_its_line(tmp_path, text, cause):
    with pytest.raises(LabError, match=rf"own\.md, line 4: .*{cause}"):
        course_file.read(write(tmp_path, own=f"# Title\n\n{text}\n"))


def test_a_file_past_a_limit_is_refused(tmp_path):
    for own, cause in (("x" * (document.MOST_BYTES + 1), "larger than"), ("x\n\n" * 501, "line 1001: .*Split it")):
        with pytest.raises(LabError, match=cause):
            course_file.read(write(tmp_path, own=own))


@pytest.mark.parametrize(
    ("course", "own"), [('chapters = ["gqq"]', OWN), (COURSE, "{{kv.qwen4}}")], ids=["key", "fact"]
)
def test_a_mistake_is_named_before_any_drawing(folder, tmp_path, monkeypatch, course, own):
    out = shutil.copytree(folder, tmp_path / "out", ignore=shutil.ignore_patterns("figures"))
    before = (out / "index.html").read_bytes()
    monkeypatch.delattr(gallery, "draw")
    with pytest.raises(LabError, match="line 1: there is no"):
        report.main(["--redraw", "--out", str(out), "--course", str(write(tmp_path, course, own))])
    assert (out / "index.html").read_bytes() == before


def test_the_manuals_course_file_and_chapter_are_valid(tmp_path):
    assert course_file.read(ROOT / "docs" / "examples" / "course.toml").chapters == ("cache", "gqa")
    for page in ("lesson.md", "lesson.zh.md"):
        manual = (ROOT / "docs" / page).read_text("utf-8")
        course, own = (re.search(rf"````{kind}\n(.*?)````", manual, re.S)[1] for kind in ("toml", "markdown"))
        (tmp_path / "my-gqa.md").write_text(own, encoding="utf-8")
        read = course_file.read(write(tmp_path, course))
        assert "figure" in {block.kind for block in read.documents["gqa", "zh"].lesson}
