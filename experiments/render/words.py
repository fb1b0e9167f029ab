"""The report's sentences. TOML files hold each in English and Chinese, side by side, as plain text."""

import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from experiments.harness.terminal import notice

LANGUAGES = ("en", "zh")


@cache
def catalogue() -> dict[str, dict[str, str]]:
    """table.key -> its text by language. A damaged file is named, and stops only the commands that need it."""
    here = Path(__file__).parent
    texts: dict[str, dict[str, str]] = {}
    for path in sorted([*here.glob("[a-z]*.toml"), *here.parent.rglob("words.toml")]):
        try:
            tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            notice(f"{path} can't be read: {error}")
            continue
        for table, keys in tables.items():
            texts |= {f"{table}.{key}": by_language for key, by_language in keys.items()}
    return texts


class Words:
    def __init__(self, language: str) -> None:
        self.language = language

    def __call__(self, key: str, /, **values: Any) -> str:
        return catalogue()[key][self.language].format(**values)

    def term(self, name: str) -> str:
        """A name from the data, translated if it is one of ours."""
        return self(f"term.{name}") if f"term.{name}" in catalogue() else name

    def device(self, name: str) -> str:
        """A result's name for its device, as it stands in a sentence."""
        return self("device.cpu", name=name.removeprefix("CPU ")) if name.startswith("CPU ") else name

    def listing(self, items: Iterable[str]) -> str:
        return self("join.items").join(items) or self("join.nothing")

    def series(self, items: Iterable[str]) -> str:
        """A listing within a sentence: a, b and c."""
        *others, last = items
        return self("join.last", others=self.listing(others), last=last) if others else last

    def subject(self, items: Iterable[str]) -> str:
        """A series that more words follow. Chinese has a space there only after a Latin letter or a digit."""
        series = self.series(items)
        return f"{series} " if self.language == "zh" and series[-1].isascii() else series

    def clauses(self, items: Iterable[str]) -> str:
        return self("join.clauses").join(items) or self("join.nothing")

    def sentences(self, *items: str) -> str:
        return self("join.sentences").join(filter(None, items))


def size(nbytes: float) -> str:
    """Always in powers of 1,024."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = max((power for power in range(len(units)) if abs(nbytes) >= 1024**power), default=0)
    return f"{number(nbytes / 1024**power)} {units[power]}"


def number(value: float) -> str:
    """Three significant digits, and never an exponent for a large one."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def suffix(language: str) -> str:
    return "" if language == "en" else f".{language}"
