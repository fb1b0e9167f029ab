"""What the tests of figures and of chapters share."""

from collections import defaultdict
from functools import cache

from experiments.harness import shipped, specs
from experiments.lesson import course_file
from experiments.lesson.facts import Facts
from experiments.lesson.lesson import Lesson
from experiments.lesson.saved import SavedResults
from experiments.render import gallery
from experiments.render.plotter import Plotter
from experiments.render.tables import Table
from experiments.render.words import LANGUAGES, Words


class RecordedWords(Words):
    def __init__(self):
        super().__init__("en")
        self.calls = []

    def __call__(self, key, /, **values):
        text = super().__call__(key, **values)
        self.calls.append((key, values, text))
        return text


def said(chart, result, models=None):
    """A chart's finding without its wording: each template's key, and its values each time that it is used."""
    plotter = Plotter("en", models or gallery.model_names([result]))
    plotter.say = RecordedWords()
    with gallery.styled():
        drawing = chart.draw(result, plotter)
    found = {}
    for key, values, text in plotter.say.calls:
        if drawing and text in drawing.finding:
            found.setdefault(key, []).append(values)
    return found


def put(result, where, column, value, table="rows"):
    """Replace measured values, so that a test doesn't depend on what the committed run found."""
    rows = result.tables[table]
    rows[column] = rows[column].astype(float).mask(rows.eval(where), value)


def saved_of(found):
    return SavedResults({name: [result] for name, result in found.items()})


@cache
def qwen3_preset():
    return {"qwen3-0.6b": specs.parse("qwen3-0.6b").facts()}


def lesson_of(saved, language="en", drawn=False, course=None):
    """With no figures, or with an empty picture for each."""
    blank = dict.fromkeys(LANGUAGES, gallery.Picture(b"", b"", "", b"", Table([], []))) if drawn else {}
    facts = Facts(saved, Plotter(language, []))
    return Lesson(course or course_file.default(), facts, defaultdict(lambda: blank), shipped.FOLDER, qwen3_preset())


def text_of(chapter, kind, saved, language="en"):
    """A chapter's first block of that kind, with its facts."""
    block = next(block for block in course_file.labs_own(chapter, language).blocks if block.kind == kind)
    return Facts(saved, Plotter(language, [])).fill(block.text)
