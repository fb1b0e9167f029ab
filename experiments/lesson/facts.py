"""What a chapter quotes from the results, as {{group.name}}. Each group is a function in some chapter's facts.py."""

import importlib
import re
from collections.abc import Callable, Mapping
from functools import cache

from experiments.lesson import outline
from experiments.lesson.document import CONDITION, FACT, Block, unknown
from experiments.lesson.saved import NotRun, SavedResults
from experiments.render.documents import markdown_text
from experiments.render.plotter import Plotter

Values = Mapping[str, object]  # text to quote, or a bool for a condition
Group = Callable[[SavedResults, Plotter], Values]  # it gives all its values, or raises NotRun
# The group `lesson`, which no result gives.
ABOUT_THE_LESSON = {"minutes": 0, "command": "", "has_every_change": True, "chapters": ""}


class Code(str):
    """A value to quote as code."""


@cache
def all_groups() -> dict[str, Group]:
    folders = sorted(path.parent.name for path in outline.FOLDER.glob("*/facts.py"))
    modules = [importlib.import_module(f"{__package__}.chapters.{folder}.facts") for folder in folders]
    return {name: group for module in modules for name, group in module.GROUPS.items()}


def require_known_groups(block: Block) -> None:
    known = [*all_groups(), "lesson"]
    for lines_down, name in block.facts():
        if name.partition(".")[0] not in known:
            advice = "To show two braces as they are, put them in `backticks`."
            block.refuse(f"{unknown('group of facts', name.partition('.')[0], known)}\n{advice}", lines_down)


class Facts:
    def __init__(self, saved: SavedResults, plotter: Plotter) -> None:
        self.saved = saved
        self.plotter = plotter
        self.values: dict[str, Values] = {"lesson": ABOUT_THE_LESSON}

    def group(self, name: str) -> Values:
        if name not in self.values:
            self.values[name] = all_groups()[name](self.saved, self.plotter)
        return self.values[name]

    def __getitem__(self, name: str) -> object:
        group, _, member = name.partition(".")
        return self.group(group)[member]

    def require_known(self, block: Block) -> None:
        for lines_down, name in block.facts():
            group = name.partition(".")[0]
            try:
                known = [f"{group}.{member}" for member in self.group(group)]
            except NotRun:
                continue
            if name not in known:
                block.refuse(unknown("fact", name, known), lines_down)

    def holds(self, line: str) -> bool:
        condition = CONDITION.match(line)
        return not condition or bool(self[condition["name"]]) != bool(condition["negated"])

    def fill(self, text: str) -> str:
        """The lines whose conditions hold, with their facts."""
        lines = [CONDITION.sub("", line, 1) for line in text.split("\n") if self.holds(line)]
        return FACT.sub(self._quote, "\n".join(lines)).strip()

    def _quote(self, found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        value = self[found["name"]]
        return "`{}`".format(value.replace("`", "'")) if isinstance(value, Code) else markdown_text(value)
