"""Charts -> files: each figure as SVG and as PNG, in both languages, beside the CSV that it shows."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox

from experiments.analysis import choice
from experiments.harness import written
from experiments.harness.results import Result, csv_text
from experiments.harness.terminal import notice, printable, show_paragraph
from experiments.render.chart import Chart, charts_of
from experiments.render.plotter import PALE, Drawing, Plotter
from experiments.render.tables import Table, table
from experiments.render.words import LANGUAGES, Words, suffix

FOLDER = "figures"
PNG_DPI = 200  # 1920 x 1080
TITLE_INCHES = 0.35  # the strip at the top of a PNG, which the SVG leaves out
CJK_FONTS = (
    "Noto Sans CJK SC", "Source Han Sans SC", "Noto Sans SC", "Microsoft YaHei", "PingFang SC", "Hiragino Sans GB",
    "Heiti TC", "SimHei", "WenQuanYi Micro Hei", "WenQuanYi Zen Hei", "Noto Sans CJK JP", "Arial Unicode MS",
)  # fmt: skip
STYLE = {
    "font.size": 12,
    "axes.titlesize": 12,
    "legend.fontsize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "text.parse_math": False,  # a $ in a model's name is a $
    "svg.fonttype": "none",  # text stays text, which the browser draws in any script
    "svg.hashsalt": "architecture-lab",  # the same data gives the same file
}


@dataclass
class Picture:
    svg: bytes
    phone_svg: bytes
    finding: str
    csv: bytes
    table: Table


@cache
def cjk_font() -> str | None:
    known = font_manager.fontManager
    if not any(font.name in CJK_FONTS for font in known.ttflist):  # matplotlib's list is from its first run
        known.ttflist = font_manager.FontManager().ttflist
    installed = {font.name for font in known.ttflist}
    return next((name for name in CJK_FONTS if name in installed), None)


@contextmanager
def styled() -> Iterator[None]:
    families = ["DejaVu Sans", "sans-serif"]
    if font := cjk_font():
        families.insert(1, font)
    style: Any = {**STYLE, "font.family": families}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in an SVG, the browser supplies it
        yield


def model_names(results: Iterable[Result]) -> list[str]:
    return [name for result in results for name in result.meta["settings"].get("models", ())]


def save_figure(
    chart: Chart, result: Result | None, models: Sequence[str], out: Path, phones: bool = False
) -> dict[str, Picture]:
    """Write one chart's files, and return it by language. With nothing to show, remove its files from before."""
    pictures = {}
    png = b""
    for language in LANGUAGES:
        with styled():
            drawing = draw(chart, result, Plotter(language, models))
            if drawing is None:
                if phones or not (out / "index.md").exists():  # only a report may take a figure from a report
                    _remove_figure(chart, out)
                return {}
            narrow = draw(chart, result, Plotter(language, models, narrow=True)) if phones else None
            phone_svg = _without_indents(_svg(narrow.figure)) if narrow else b""
            data = csv_text(drawing.data).encode(), table(drawing.data, Words(language), chart.name)
            pictures[language] = Picture(_svg(drawing.figure, TITLE_INCHES), phone_svg, drawing.finding, *data)
            if language == "en" or cjk_font():  # else the English picture stands in: never empty boxes
                png = _png(drawing.figure, Words(language)(f"{chart.name}.title"))
        for kind, content in {"svg": pictures[language].svg, "png": png}.items():
            written.write(out, f"{FOLDER}/{chart.name}{suffix(language)}.{kind}", content)
    written.write(out, f"{FOLDER}/{chart.name}.csv", pictures["en"].csv)
    return pictures


def draw(chart: Chart, result: Result | None, plotter: Plotter) -> Drawing | None:
    if result is None or "rows" not in result.tables:
        return None
    if chart.studies and not choice.studies_of(result) >= set(chart.studies):
        return None
    try:
        return chart.draw(result, plotter)
    except Exception as error:
        error.add_note(f"This is a bug in the figure {chart.name}. Your results are safe: please keep them.")
        raise


def _remove_figure(chart: Chart, out: Path) -> None:
    names = [f"{chart.name}{suffix(language)}.{kind}" for language in LANGUAGES for kind in ("svg", "png")]
    removed = [name for name in (*names, f"{chart.name}.csv") if written.remove(out, f"{FOLDER}/{name}")]
    if removed:
        notice(f"Removed the old figure {chart.name}: the results drawn now have nothing for it.")


def _svg(figure: Figure, spare_inches: float = 0) -> bytes:
    """Lays the figure out, below a spare strip. Left to savefig, that slow step would be repeated for each file."""
    width, height = figure.get_size_inches()
    engine = figure.get_layout_engine()
    if isinstance(engine, ConstrainedLayoutEngine):
        engine.set(rect=(0, 0, 1, 1 - spare_inches / height))
        engine.execute(figure)
        figure.set_layout_engine(None)
    shown = Bbox.from_bounds(0, 0, width, height - spare_inches)
    return svg_of(figure, dpi=PNG_DPI, bbox_inches=shown, metadata={"Date": None, "Creator": None})


def svg_of(figure: Figure, **options: Any) -> bytes:
    """matplotlib writes a label's control characters as they are, which XML forbids."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", **options)
    return printable(buffer.getvalue()).encode()


def _without_indents(svg: bytes) -> bytes:
    """For a picture that is only in the page, to keep the page small."""
    return re.sub(rb">\n *<", b"><", svg)


def _png(figure: Figure, title: str) -> bytes:
    """Of a figure that _svg has laid out."""
    figure.suptitle(title, y=1 - TITLE_INCHES / 2 / figure.get_figheight(), va="center", fontweight="bold")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=PNG_DPI, metadata={"Software": None}, pil_kwargs={"compress_level": 2})
    return buffer.getvalue()


def warn_of_fonts() -> None:
    if not cjk_font():
        notice(
            "No Chinese font was found, so the Chinese PNGs have English labels. The pages and the SVGs are in Chinese."
        )


def save_figures(result: Result, out: Path) -> list[str]:
    """The figures of one command. Returns the names of those that it had something for."""
    return [chart.name for chart in charts_of(result.name) if save_figure(chart, result, model_names([result]), out)]


def write_figures(result: Result, out: Path) -> None:
    say_written(result, out, save_figures(result, out))


def show_where(result: Result) -> None:
    """The last lines under a comparison."""
    out = result.folder
    assert out is not None
    print()
    if (out / FOLDER).is_dir():
        warn_of_fonts()
        show_paragraph(f"Figures: {out / FOLDER}")
    else:
        show_paragraph("Figures: none, since this is too little for a figure")
    show_paragraph(f"Every row: {out / result.name}.csv, or add --rows")
    _say_how_to_redraw(out)


def say_written(result: Result, out: Path, drawn: Sequence[str]) -> None:
    if not drawn:
        notice(f"Wrote {out / result.name}.csv and its .json. These measurements are not enough for any figure.")
        return
    warn_of_fonts()
    notice(f"Wrote {out / result.name}.csv, its .json, and in {out / FOLDER} the figures {', '.join(drawn)}.")
    _say_how_to_redraw(out)


def _say_how_to_redraw(out: Path) -> None:
    if (out / "index.html").exists():
        notice("index.html is as it was. To draw the report again, run report with --redraw.")
