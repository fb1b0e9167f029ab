"""TeX -> a picture, by matplotlib's own typesetter. The page then needs no script and no font to show a formula."""

import io
import re
import unicodedata
from dataclasses import dataclass
from functools import cache

import matplotlib
import numpy as np
import PIL.Image
from markupsafe import Markup, escape
from matplotlib import mathtext
from matplotlib.font_manager import FontProperties

from experiments.render.formula_text import as_text

PAGE_POINTS = 16
IN_LINE_SCALE = 1.1  # TeX's letters are smaller than the page's
SLIDE_POINTS, SLIDE_DPI = 24, 216
STYLE = {"mathtext.fontset": "cm", "text.parse_math": True, "svg.fonttype": "path", "savefig.transparent": True}
_SPELLINGS = {r"\le": r"\leq", r"\ge": r"\geq", r"\lt": "<", r"\gt": ">", r"\tfrac": r"\frac", r"\bm": r"\boldsymbol"}
_IN_LINE = Markup(
    '<span class="in-line" role="img" aria-label="{}" style="height: {:.3f}em; vertical-align: {:.3f}em">{}</span>'
)


@dataclass(frozen=True)
class Formula:
    tex: str

    def svg(self) -> Markup:
        """To stand inside a page, where it takes the colour of the text."""
        return _svg(self.tex)[0]

    def in_line(self) -> Markup:
        """On the baseline of a sentence, and at its size. What can't be drawn is spelt in plain characters."""
        if needs_text(self.tex) or why_not_drawn(self.tex):
            return escape(as_text(self.tex))
        picture, depth = _svg(self.tex)
        height = float(re.findall(r'height="([\d.]+)pt"', picture)[0])
        em = PAGE_POINTS / IN_LINE_SCALE
        return _IN_LINE.format(self.tex, height / em, -depth / em, picture)


def needs_text(tex: str) -> bool:
    """The typesetter's fonts have no Chinese."""
    return any(unicodedata.east_asian_width(letter) in ("W", "F") for letter in tex)


def why_not_drawn(tex: str) -> str:
    try:
        typeset(tex)
    except (ValueError, RecursionError) as error:
        return f"matplotlib's mathtext can't draw this formula. {str(error).strip().splitlines()[-1]:.120}"
    return ""


def _for_mathtext(tex: str) -> str:
    return "$" + re.sub(r"\\[A-Za-z]+", lambda found: _SPELLINGS.get(found[0], found[0]), tex) + "$"


@cache  # once for both languages
def _svg(tex: str) -> tuple[Markup, float]:
    """And how many points of it lie below the baseline."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({**STYLE, "svg.hashsalt": tex}):  # type: ignore[dict-item]
        depth = mathtext.math_to_image(_for_mathtext(tex), buffer, FontProperties(size=PAGE_POINTS), 72, "svg")
    text = re.sub(r"<!--.*?-->|<(metadata|style)\b.*?</\1>", "", buffer.getvalue().decode(), flags=re.S)
    text = re.sub(r' clip-path="[^"]*"', "", text)  # the last italic letter leans out of its box
    return Markup(text[text.index("<svg") :]), depth


@cache
def typeset(tex: str) -> PIL.Image.Image:
    """For a slide: black, with the ink as opacity. TeX that can't be drawn raises ValueError."""
    font = FontProperties(size=SLIDE_POINTS, math_fontfamily="cm")
    ink = np.asarray(mathtext.MathTextParser("agg").parse(_for_mathtext(tex), SLIDE_DPI, font).image)
    return PIL.Image.fromarray(np.dstack([np.zeros_like(ink), ink]))
