"""The walk-through: each chapter's walkthrough.toml, beside the source that it names.

A stop names its source as FILE:Name, and `marks` the lines to look at. What stands in backticks is quoted from the
chapter's source: a test checks that it is still there.
"""

import tomllib
from typing import Any

from common.io.files import read_text
from experiments.lesson import origins, outline
from experiments.lesson.lesson import Lesson
from experiments.render.excerpts import excerpt
from experiments.render.words import suffix


def content(lesson: Lesson) -> dict[str, Any]:
    """What its template shows."""
    say = lesson.say
    return {
        "say": say,
        "suffix": suffix(say.language),
        "other_suffix": suffix(say("page.other_code")),
        "chapters": [(own, stops(own.name, say.language)) for own in lesson.chapters if has_notes(own.name)],
        "trace": origins.command_for("trace", lesson.folder),
    }


def has_notes(chapter: str) -> bool:
    return (outline.FOLDER / chapter / "walkthrough.toml").is_file()


def stops(chapter: str, language: str) -> list[dict[str, Any]]:
    written = tomllib.loads(read_text(outline.FOLDER / chapter / "walkthrough.toml"))
    return [
        {
            "title": stop["title"][language],
            "notes": stop["notes"][language],
            "code": excerpt(stop["code"], tuple(stop["marks"])),
        }
        for stop in written["stop"]
    ]
