"""The Chinese walk-through: notes from templates/walkthrough.zh.toml, each beside the source that it names."""

import tomllib
from pathlib import Path
from typing import Any

from experiments.render.excerpts import excerpt


def chapters() -> list[dict[str, Any]]:
    notes = tomllib.loads((Path(__file__).with_name("templates") / "walkthrough.zh.toml").read_text(encoding="utf-8"))
    return [
        {**chapter, "stop": [{**stop, "code": excerpt(stop["code"])} for stop in chapter["stop"]]}
        for chapter in notes["chapter"]
    ]
