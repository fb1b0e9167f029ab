"""Tables, notices and progress. Whatever a user or a model wrote is shown as text, never obeyed."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Item = TypeVar("Item")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: repr(found.group())[1:-1], text)


def notice(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def format_cell(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if value is None or value is pd.NA or value != value:
        return "–"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def show_table(frame: pd.DataFrame, title: str) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in frame.columns:
        justify = "right" if pd.api.types.is_numeric_dtype(frame[name]) else "left"
        table.add_column(Text(printable(str(name))), justify=justify, overflow="fold")  # type: ignore[arg-type]
    for row in frame.astype(object).itertuples(index=False):
        table.add_row(*(Text(printable(format_cell(value))) for value in row))
    print(f"\n{printable(title)}")
    Console(width=None if sys.stdout.isatty() else 220).print(table)


def progress(items: Sequence[Item], what: str) -> Iterator[Item]:
    """A line for each item, and no live bar: a thread that redraws would disturb the timings."""
    start = time.monotonic()
    for index, item in enumerate(items, 1):
        notice(f"[{what} {index}/{len(items)}, {duration(time.monotonic() - start)}] {item}")
        yield item


def duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"
