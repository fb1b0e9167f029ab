"""One vector is shifted and then scaled. LayerNorm ignores both, and RMSNorm ignores only the scale."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from experiments.lesson.widgets.scene import Scene, Text
from experiments.lesson.widgets.sketch import Plot, decimal, title
from experiments.lesson.widgets.widget import Frame, Widget
from experiments.render.words import Words

if TYPE_CHECKING:
    from experiments.lesson.lesson import Lesson

VECTOR = np.array([1.5, -1.0, 0.5, -2.0, 2.0, -1.0])  # its mean is 0
SHIFTS = (0.5, 1.0, 1.5, 2.0)
SCALES = (1.5, 2.0, 2.5)
HEIGHT = 250
HEADING = 28


def rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))


def rms_norm(x: np.ndarray) -> np.ndarray:
    return x / rms(x)


def layer_norm(x: np.ndarray) -> np.ndarray:
    return rms_norm(x - x.mean())


def widget(lesson: "Lesson") -> Widget:
    say = lesson.say
    shifted = VECTOR + SHIFTS[-1]
    frames = [_frame("start", VECTOR, VECTOR, say)]
    frames += [_frame("shift", VECTOR + shift, VECTOR, say, shift=shift) for shift in SHIFTS]
    frames += [_frame("scale", shifted * scale, shifted, say, shift=SHIFTS[-1], scale=scale) for scale in SCALES]
    scenes = [
        _outputs(shifted, VECTOR, say, say("widget_norms.shifted", shift=SHIFTS[-1])),
        _outputs(shifted * SCALES[-1], shifted, say, say("widget_norms.scaled", scale=SCALES[-1])),
    ]
    both = Frame("", scenes, say("widget_norms.both"))
    return replace(Widget.worded("norms", say, frames, stills=(len(SHIFTS), len(frames) - 1)), slide_frame=both)


def _frame(stage: str, x: np.ndarray, before: np.ndarray, say: Words, **amounts: float) -> Frame:
    """`before` is the input at the start of this stage. It and its outputs are drawn as outlines."""
    setting = say(f"widget_norms.{stage}", **amounts)
    sizes = {"mean": decimal(x.mean()), "deviation": decimal(x.std()), "rms": decimal(rms(x))}
    plot = Plot(10, 62, 320, 180, y_range=(-2, 10))
    inputs = Scene(HEIGHT, [title(say("widget_norms.input", setting=setting))])
    inputs.add(Text(170, 31, say("widget_norms.sizes", **sizes), "soft", 12))
    inputs.add(*plot.bars(x.tolist(), "soft"), *plot.boxes(before.tolist(), "ink", 0))
    return Frame(setting, [inputs, _outputs(x, before, say)], say(f"widget_norms.{stage}_reading", **sizes, **amounts))


def _outputs(x: np.ndarray, before: np.ndarray, say: Words, heading: str = "") -> Scene:
    first = HEADING if heading else 0
    scene = Scene(first + HEIGHT, [Text(170, 11, heading, size=16)] if heading else [])
    for top, norm, colour in ((first, layer_norm, "old"), (first + 128, rms_norm, "new")):
        plot = Plot(10, top + 40, 320, 76, y_range=(-1.5, 1.7))
        scene.add(Text(10, top + 11, say(f"widget_norms.{norm.__name__}"), colour, anchor="start"))
        scene.add(*plot.bars(norm(x).tolist(), colour), *plot.boxes(norm(before).tolist(), "ink", 0))
        if not np.array_equal(x, before):
            outcome = "same" if np.allclose(norm(x), norm(before)) else "changed"
            scene.add(Text(326, top + 11, say(f"widget_norms.{outcome}"), size=14, anchor="end"))
    return scene
