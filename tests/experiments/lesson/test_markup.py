import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from common import LabError
from experiments.lesson import document
from experiments.render import documents, outcome, prose
from experiments.render.formula_text import as_text


@pytest.fixture
def read(tmp_path):
    def chapter(text):
        (tmp_path / "week.md").write_text(text, encoding="utf-8")
        return document.read(tmp_path / "week.md")

    return chapter


def shown(chapter):
    return [(block.kind, block.text) for block in chapter.lesson if block.kind != "slide"]


@pytest.mark.parametrize("gap", ["\n", "\n\n"])
@pytest.mark.parametrize("formula", ["$$\ny\n=\nx\n+ f(x)\n$$", "\\[\ny = x\n\n+ f(x)\n\\]", "$$y = x\n+ f(x)$$"])
def test_no_line_of_a_displayed_formula_is_markup(read, formula, gap):
    chapter = read(gap.join(["So", formula, "holds."]))
    assert shown(chapter) == [("text", "So"), ("math", "y = x + f(x)"), ("text", "holds.")]


@pytest.mark.parametrize("place", ["It is {} long.", "- {}", "> {}", "## {}", "::: key\n{}", "| a |\n|---|\n| {} |"])
@pytest.mark.parametrize("spelling", ["${}$", "\\({}\\)", "$`{}`$"])
def test_a_formula_in_a_sentence_is_whole_in_every_output(read, place, spelling):
    ((_, text),) = shown(read(place.format(spelling.format("2*L*H*{{d}}<n"))))
    page = prose.html(text)
    assert 'aria-label="2*L*H*{{d}}&lt;n"' in page and "<svg" in page
    assert "<em>" not in page and "$" not in page
    assert "<code>2*L*H*{{d}}&lt;n</code>" in MarkdownIt().render(prose.without_html(text))
    assert "2*L*H*d<n" in prose.paragraphs(text)[-1]


def test_a_bar_in_a_formula_ends_no_cell(read):
    ((_, text),) = shown(read("| a | b |\n|---|---|\n| $p(x|y)$ | 1 |"))
    assert prose.table(text).rows == [["p(x| y)", "1"]]


@pytest.mark.parametrize("text", ["From $5 to $10.", "Type `$a*b$` or \\$a\\$.", "See \\[1\\].", "[a](http://b/$c$)"])
def test_prices_code_and_escapes_are_no_formulas(read, text):
    assert shown(read(f"{text}\n\n```sh\necho $$ $a$ $$\n```")) == [("text", text), ("code", "echo $$ $a$ $$")]


def test_a_mistake_after_a_formula_has_its_own_line_number(read):
    with pytest.raises(LabError, match="line 8: there is no directive"):
        read("---\ntitle: A\n---\n$$\nx\n$$\n\n::: nothing\n")


@pytest.mark.parametrize(
    ("tex", "text"),
    [(r"\frac{QK^T}{\sqrt{d_k}}", "(QKᵀ)/√dₖ"), (r"\frac{1}{2}x^{a+b} \le \alpha", "(1/2)x^(a+b) ≤ α")],
)
def test_a_slide_spells_a_formula_with_its_grouping(tex, text):
    assert as_text(tex) == text


def test_chinese_in_a_formula_stays_readable(read):
    ((_, text),) = shown(read("$$\\text{缓存} = 2*L*d$$"))
    assert prose.html(text) == "<p>缓存 = 2*L*d</p>\n"


@pytest.mark.parametrize(("heading", "title"), [("", "Week: five"), ("# Own\n\n", "Own")])
def test_front_matter_is_not_shown(read, heading, title):
    chapter = read(f'---\ntitle: "Week: five"\ntags:\n  - a\n---\n\n{heading}Text.\n')
    assert (chapter.title, shown(chapter)) == (title, [("text", "Text.")])


@pytest.mark.parametrize("text", ["**注意：**缓存", "叫**“缓存”**的", "**注意：**GQA 和**`x`**和**甲**乙"])
def test_bold_needs_no_space_beside_chinese(read, text):
    ((_, found),) = shown(read(text))
    expected = re.sub(r"\*\*(.+?)\*\*", r"<strong>\1</strong>", text).replace("`x`", "<code>x</code>")
    assert prose.html(found) == MarkdownIt().render(found) == f"<p>{expected}</p>\n"


def test_control_characters_are_escaped_in_figures_and_pages(tmp_path):
    label = "a\x07\x1b\uffff"
    figure = Figure()
    figure.suptitle(label)
    assert "a\\x07\\x1b\ufffd" in "".join(ElementTree.fromstring(outcome.picture(figure, "svg")).itertext())
    (tmp_path / "page.html.j2").write_text("{{ label }}", encoding="utf-8")
    assert documents.render(tmp_path / "page.html.j2", {"label": label}) == "a\\x07\\x1b\ufffd"


def test_a_term_is_linked_once_and_no_shorter_term_is_found_inside_it():
    terms = {"权重": ("#parameters", ""), "注意力权重": ("#shares", "")}
    paragraphs = [prose.with_terms(text, terms) for text in ("注意力权重", "又是注意力权重", "模型的权重")]
    assert [re.findall('href="(.*?)"', text) for text in paragraphs] == [["#shares"], [], ["#parameters"]]
