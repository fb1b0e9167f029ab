"""What a slide holds, from top to bottom, and how pieces that are too tall for one go on to the next."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from experiments.lesson.slides import fitting, scenes
from experiments.lesson.slides.theme import BODY, BULLET_INDENT
from experiments.lesson.widgets.widget import Frame
from experiments.render.excerpts import Excerpt
from experiments.render.formulas import SLIDE_DPI, Formula, typeset
from experiments.render.plotter import SLIDE_POINTS as CHART_SIZE
from experiments.render.slide_picture import SMALLEST_TEXT
from experiments.render.tables import Table

SIZES = (24, 22, 20, 18, SMALLEST_TEXT)  # of text, in points
GAP = 10  # between two pieces
PICTURE_HEIGHTS = (215, 335)  # of an instructor's picture: the least, and what it gets before any text grows
LARGEST_IN_TABLE = 22  # narrow cells wrap too often
CODE_SIZE, CODE_LINE, CODE_PADDING, CODE_COLUMNS = 16, 21, 5, 86
CELL_MARGIN = 10  # left and right; half of it above and below
BOLD_WIDTH = 1.1


@dataclass(frozen=True)
class Paragraph:
    text: str
    label: str = ""  # in bold, before the text
    is_bullet: bool = False


@dataclass(frozen=True)
class Image:
    content: bytes
    description: str
    is_chart: bool = False  # which is drawn at its size on the slide, and never shrinks


Piece = Paragraph | Image | Frame | Formula | Excerpt | Table


@dataclass(frozen=True)
class Slide:
    name: str  # as a course file spells it
    title: str
    pieces: list[Piece] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    footer: str = ""
    layout: str = "content"  # one of theme.DESIGNS


def height(piece: Piece, size: int, picture: float) -> float:
    """With text of `size` points, and `picture` points for each of an instructor's pictures."""
    if isinstance(piece, Paragraph):
        return fitting.height(piece.label + piece.text, BODY.width - BULLET_INDENT * piece.is_bullet, size)
    if isinstance(piece, Table):
        return sum(row_heights(piece, size))
    if isinstance(piece, Formula):
        return min(typeset(piece.tex).height * 72 / SLIDE_DPI, PICTURE_HEIGHTS[0]) + GAP
    if isinstance(piece, Excerpt):
        return CODE_LINE * sum(map(_code_rows, piece.code.split("\n"))) + 2 * CODE_PADDING
    if isinstance(piece, Frame):
        return scenes.height(piece)
    return CHART_SIZE[1] if piece.is_chart else picture


def _spare(pieces: Sequence[Piece], size: int, picture: float) -> float:
    return BODY.height - sum(height(piece, size, picture) for piece in pieces) - GAP * (len(pieces) - 1)


def _fits(pieces: Sequence[Piece]) -> bool:
    return _spare(pieces, SIZES[-1], PICTURE_HEIGHTS[0]) >= 0


def sizes(pieces: Sequence[Piece]) -> tuple[int, float]:
    """The size of the text, and the height of each picture."""
    has_table = any(isinstance(piece, Table) for piece in pieces)
    allowed = [size for size in SIZES if size <= LARGEST_IN_TABLE or not has_table]
    size = next((size for size in allowed if _spare(pieces, size, PICTURE_HEIGHTS[1]) >= 0), SIZES[-1])
    pictures = sum(isinstance(piece, Image) and not piece.is_chart for piece in pieces)
    return size, _spare(pieces, size, 0) / max(pictures, 1)


def spread(slide: Slide) -> list[Slide]:
    """As many slides as its pieces need. Nothing is left out."""
    pages: list[list[Piece]] = [[]]
    for piece in (part for whole in slide.pieces for part in _halved(whole)):
        if not _fits([*pages[-1], piece]):
            pages.append([])
        pages[-1].append(piece)
    return [replace(slide, pieces=page, notes=[] if index else slide.notes) for index, page in enumerate(pages)]


def _halved(piece: Piece) -> Iterator[Piece]:
    """Again and again, until each part fits a slide by itself."""
    halves: Sequence[Piece] = []
    if _fits([piece]):
        yield piece
    elif isinstance(piece, Table) and len(piece.rows) > 1:
        middle = len(piece.rows) // 2
        halves = [Table(piece.head, piece.rows[:middle]), Table(piece.head, piece.rows[middle:])]
    elif isinstance(piece, Table):
        halves = [Paragraph(cell) for row in (piece.head, *piece.rows) for cell in row]
    elif isinstance(piece, Excerpt):
        halves = [replace(piece, code=half.strip("\n")) for half in _cut(piece.code, "\n")]
    elif isinstance(piece, Paragraph):
        first, second = _cut(piece.text, "。" if "。" in piece.text else " ")
        halves = [replace(piece, text=first), Paragraph(second)]
    for half in halves:
        yield from _halved(half)


def _cut(text: str, after: str) -> tuple[str, str]:
    middle = len(text) // 2
    place = text.rfind(after, middle // 2, middle) + 1 or middle
    return text[:place], text[place:]


def _code_rows(line: str) -> int:
    """A Chinese character takes two columns. A row that goes on is indented."""
    widened = "".join(letter if letter.isascii() else "xx" for letter in line)
    return len(textwrap.wrap(widened, CODE_COLUMNS, subsequent_indent=" " * 8)) or 1


def column_widths(table: Table, size: int) -> list[float]:
    """A short column takes what it needs for one line, and the long ones share the rest equally."""
    longest = [max(map(fitting.ems, column)) for column in zip(table.head, *table.rows, strict=True)]
    needs = [ems * size * BOLD_WIDTH + 2 * CELL_MARGIN + 1 for ems in longest]
    if sum(needs) <= BODY.width:
        return [need * BODY.width / sum(needs) for need in needs]
    short = [need for need in needs if need < BODY.width / len(needs)]
    share = (BODY.width - sum(short)) / (len(needs) - len(short))
    return [need if need in short else share for need in needs]


def row_heights(table: Table, size: int) -> list[float]:
    widths = [width - 2 * CELL_MARGIN for width in column_widths(table, size)]
    if min(widths) <= 0:  # too many columns
        return [math.inf]
    rows = (zip(row, widths, strict=True) for row in (table.head, *table.rows))
    return [max(fitting.height(text, width, size) for text, width in row) + CELL_MARGIN for row in rows]
