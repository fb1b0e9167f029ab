"""Figures take most of a report's drawing, so one is drawn again only if its data or the code has changed."""

import base64
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

import matplotlib

from common import LabError
from common.io.files import read_json, write_json
from experiments.harness.results import Result
from experiments.render import gallery, slide_picture
from experiments.render.chart import Chart
from experiments.render.gallery import Picture
from experiments.render.slide_picture import SlidePicture
from experiments.render.tables import Table
from experiments.render.words import suffix

RECORDS = ".drawn"  # in the folder of figures: what a page needs of each, and its files don't hold


def save_figure(chart: Chart, result: Result | None, models: Sequence[str], out: Path) -> dict[str, Picture]:
    """As gallery.save_figure, with the pictures for phones."""
    folder = out / gallery.FOLDER
    path = folder / RECORDS / chart.name
    # A missing or damaged record only costs a drawing.
    with suppress(LabError, OSError, KeyError, TypeError, AttributeError):
        record = read_json(path)
        if record["key"] == _key(chart, result, models, folder):
            return {language: _picture(chart, language, kept, folder) for language, kept in record["pictures"].items()}
    pictures = gallery.save_figure(chart, result, models, out, phones=True)
    if pictures:
        kept = {
            language: {"phone_svg": own.phone_svg.decode(), "finding": own.finding, "table": asdict(own.table)}
            for language, own in pictures.items()
        }
        path.parent.mkdir(exist_ok=True)
        write_json(path, {"key": _key(chart, result, models, folder), "pictures": kept})
    return pictures


def for_slide(
    chart: Chart, result: Result | None, language: str, models: Sequence[str], out: Path
) -> SlidePicture | None:
    """As slide_picture.of. Only a deck holds the picture, so it has no file among the figures."""
    folder = out / gallery.FOLDER
    path = folder / RECORDS / f"{chart.name}-slide-{language}"
    key = _key(chart, result, models, folder)
    with suppress(LabError, OSError, KeyError, TypeError, ValueError):
        record = read_json(path)
        if record["key"] == key:
            return SlidePicture(base64.b64decode(record["png"]), record["point"])
    picture = slide_picture.of(chart, result, language, models)
    if picture:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"key": key, "png": base64.b64encode(picture.png).decode(), "point": picture.point})
    return picture


def _picture(chart: Chart, language: str, kept: dict, folder: Path) -> Picture:
    svg = (folder / f"{chart.name}{suffix(language)}.svg").read_bytes()
    csv = (folder / f"{chart.name}.csv").read_bytes()
    return Picture(svg, kept["phone_svg"].encode(), kept["finding"], csv, Table(**kept["table"]))


def _key(chart: Chart, result: Result | None, models: Sequence[str], folder: Path) -> str:
    """Of all that a figure is drawn from, and of its files, which a user may have edited."""
    digest = hashlib.sha256(ascii([_code_hash(), matplotlib.__version__, gallery.cjk_font(), list(models)]).encode())
    if result:
        tables = [table.to_csv() for table in result.tables.values()]
        digest.update(json.dumps([type(result).__name__, result.meta, tables], default=str).encode())
    for path in sorted(folder.glob(f"{chart.name}.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _code_hash() -> str:
    root = Path(__file__).parents[1]
    paths = sorted(path for path in root.glob("*/[a-z]*") if path.suffix in (".py", ".toml"))
    paths = [path for path in paths if path.parent.name != "lesson"]  # it shows figures, and draws none
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
