"""All that a slide shows is large enough, inside the slide, and clear of the rest."""

import io
import shutil
import subprocess
from itertools import combinations

import pptx
import pytest
from lxml import etree
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from PIL import Image

from experiments.lesson import course_file, outline
from experiments.lesson.slides import theme
from experiments.render import gallery, slide_picture
from experiments.render.chart import all_charts
from experiments.render.words import LANGUAGES
from tests.experiments.lesson.test_charts import REFERENCE, drawn, saved  # noqa: F401  (a fixture)

SMALLEST = 16
IN_THE_LESSON = [
    block.argument
    for name in outline.CHAPTERS
    for block in course_file.labs_own(name, "en").lesson
    if block.kind == "figure"
]
# A course may ask for a slide of the evidence page's figures too.
OF_THE_EVIDENCE = [name for name in all_charts() if name not in (*IN_THE_LESSON, *outline.FIGURES_LEFT_OUT)]
each_deck = pytest.mark.parametrize("deck", ["slides.pptx", "slides.zh.pptx"])


@pytest.fixture(params=["default", "reference"])
def either(request):
    return request.getfixturevalue("folder") if request.param == "default" else REFERENCE


def drawn_texts(figure):
    """Each text that reaches the picture, with its size and its box. A figure also holds ticks that it never draws."""
    found = {}
    draw = Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            found[text] = text.get_text(), text.get_fontsize(), Text.get_window_extent(text, renderer).frozen()

    with pytest.MonkeyPatch.context() as patch:
        figure.draw_without_rendering()  # lays it out
        patch.setattr(Text, "draw", record)
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    return list(found.values())


def collisions(boxes):
    """Boxes that only graze each other don't count."""
    shrunk = [(text, box.expanded(0.95, 0.6)) for text, box in boxes]
    return [(first, second) for (first, one), (second, other) in combinations(shrunk, 2) if one.overlaps(other)]


@pytest.mark.parametrize("language", LANGUAGES)
@pytest.mark.parametrize(
    "name", [*IN_THE_LESSON, *(pytest.param(name, marks=pytest.mark.slow) for name in OF_THE_EVIDENCE)]
)
def test_a_charts_text_is_large_inside_its_picture_and_clear_of_other_text(saved, name, language):  # noqa: F811
    if language == "zh" and not gallery.cjk_font():
        pytest.skip("needs a Chinese font")
    chart = all_charts()[name]
    result = saved.to_draw(chart)
    figure = slide_picture.draw(chart, result, language, gallery.model_names([result, *saved.compared])).figure
    with slide_picture.styled():
        texts = drawn_texts(figure)
    assert figure.get_figwidth() * 72 == pytest.approx(theme.BODY.width)
    assert min(size for _, size, _ in texts) >= SMALLEST
    inside = figure.bbox.padded(1)
    assert [text for text, _, box in texts if not (inside.contains(*box.min) and inside.contains(*box.max))] == []
    assert collisions([(text, box) for text, _, box in texts]) == []


@each_deck
def test_no_text_of_a_deck_is_small_and_no_chart_is_shrunk(either, deck):
    charts = 0
    for slide in pptx.Presentation(either / deck).slides:
        title = slide.shapes.title.text
        sizes = [int(size) / 100 for size in slide.element.xpath(".//a:rPr/@sz")]
        assert min(sizes, default=SMALLEST) >= SMALLEST, title
        # Outside a placeholder, text with no size would take the program's own.
        assert not slide.element.xpath(".//p:sp[not(.//p:ph)]//a:r[not(a:rPr/@sz)]"), title
        for shape in slide.shapes:
            if shape.shape_type.name == "PICTURE":
                picture = Image.open(io.BytesIO(shape.image.blob))
                if round(picture.info.get("dpi", [0])[0]) == slide_picture.DPI:
                    charts += 1
                    assert shape.width.inches == pytest.approx(picture.width / slide_picture.DPI, rel=0.005), title
    assert charts == len(IN_THE_LESSON) - 1  # the ladder is for a report from a card


def box_of(node):
    """Less the point by which pdftohtml rounds."""
    return Bbox.from_bounds(*(float(node.get(name)) for name in ("left", "top", "width", "height"))).padded(-1)


@pytest.mark.slow
@each_deck
def test_nothing_overflows_in_a_rendered_deck(either, deck, tmp_path):
    if not (shutil.which("soffice") and shutil.which("pdftohtml") and gallery.cjk_font()):
        pytest.skip("needs LibreOffice, poppler's pdftohtml and a Chinese font")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    subprocess.run(["soffice", profile, "--headless", "--convert-to", "pdf", either / deck], cwd=tmp_path, check=True)
    (pdf,) = tmp_path.glob("*.pdf")
    subprocess.run(["pdftohtml", "-xml", "-zoom", "1", "-q", pdf, "deck"], cwd=tmp_path, check=True)
    rendered = etree.parse(tmp_path / "deck.xml")
    assert len(rendered.findall("page")) == len(pptx.Presentation(either / deck).slides)
    assert min(int(font.get("size")) for font in rendered.iter("fontspec")) >= SMALLEST
    faults = []
    for page in rendered.iter("page"):
        texts = [("".join(node.itertext()), box_of(node)) for node in page.iter("text")]
        texts = [(text, box) for text, box in texts if text.strip()]
        pictures = [("a picture", box_of(node).expanded(1, 1.6)) for node in page.iter("image")]
        outside = [text for text, box in texts if box.x0 < 30 or box.x1 > theme.WIDTH - 10 or box.y1 > theme.HEIGHT]
        in_the_footer = [text for text, box in texts if box.y0 < theme.FOOTER.area.y - 2 < box.y1 - 8]
        # A symbol from another font is listed apart from its line, and would seem to lie on top of it.
        words = [(text, box) for text, box in texts if any(map(str.isalnum, text))]
        faults += [(page.get("number"), fault) for fault in [*outside, *in_the_footer, *collisions(words + pictures)]]
    assert faults == []


@pytest.mark.parametrize("name", ["batching", "prefill_decode", "step_time", "kv_context"])
def test_on_a_phone_no_two_contexts_run_into_each_other(saved, name):  # noqa: F811
    chart = all_charts()[name]
    figure = drawn(chart, saved.to_draw(chart), saved, narrow=True).figure
    with gallery.styled():
        numbers = [(text, box.expanded(1.1, 1)) for text, _, box in drawn_texts(figure) if text[0].isdigit()]
    assert len(numbers) > 6 and collisions(numbers) == []
