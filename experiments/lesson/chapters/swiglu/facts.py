"""SwiGLU in place of GELU, at equal size. The chapter also has the figure of all the changes."""

from experiments.catalog import changes
from experiments.lesson import swaps
from experiments.lesson.facts import Values
from experiments.lesson.saved import SavedResults
from experiments.render.plotter import Plotter


def biases(saved: SavedResults, plotter: Plotter) -> Values:
    return {"help": swaps.finding(saved, "no biases").outcome == "worse"}


GROUPS = {"biases": biases, **swaps.groups(changes.SWIGLU)}
