"""How much text a box holds. A deck is drawn later, in fonts that we can't see, so the estimates are generous."""

import math
import re
import unicodedata
from dataclasses import dataclass

SCRIPT_GAP = 0.5  # in ems, which LibreOffice adds around a Latin word in Chinese text
_UNBREAKABLE = re.compile(r"[!-~]+ ?|.[，。；：？！、）”]*", re.S)


@dataclass(frozen=True)
class Area:
    """In points."""

    x: float
    y: float
    width: float
    height: float


def ems(text: str) -> float:
    return sum(map(_letter_width, text))


def _letter_width(letter: str) -> float:
    if not letter.isascii():
        return 1.0 if unicodedata.east_asian_width(letter) in "WFA" else 0.7
    if letter in " .,:;'!()[]fijlt":
        return 0.3
    if letter in "mwMW%@":
        return 0.9
    return 0.72 if letter.isupper() else 0.56


def height(text: str, width: float, size: float) -> float:
    chinese = any(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return size * _line_count(text, width / size, chinese) * (1.45 if chinese else 1.2)


def _line_count(paragraph: str, width: float, chinese: bool) -> int:
    lines = 1
    used = 0.0
    for word in _UNBREAKABLE.findall(paragraph):
        length = ems(word) + (SCRIPT_GAP if chinese and word.strip() and word.isascii() else 0)
        if used and used + length > width:
            lines += 1
            used = 0
        broken = math.ceil(length / width) - 1  # a word that is longer than a line
        lines += broken
        used += length - broken * width
    return lines


def fits(text: str, area: Area, size: int) -> bool:
    return height(text, area.width, size) <= area.height


def largest_size(text: str, area: Area, most: int) -> int:
    return next((size for size in range(most, 1, -1) if fits(text, area, size)), 1)


def shortened(text: str, area: Area, size: int) -> str:
    while len(text) > 1 and not fits(text, area, size):
        text = text[: len(text) * 9 // 10 - 1] + "…"
    return text
