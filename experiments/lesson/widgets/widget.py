"""A picture that moves. Python draws every frame, so the page's script only chooses which one to show."""

from dataclasses import dataclass, field
from typing import Any

from experiments.lesson.widgets.scene import Scene
from experiments.render.words import Words


@dataclass(frozen=True)
class Frame:
    setting: str  # where the control stands, in words
    scenes: list[Scene]  # one or two, side by side
    reading: str  # what this frame shows, with its numbers


@dataclass(frozen=True)
class Widget:
    name: str
    title: str
    caption: str  # what it shows
    control: str  # the slider's label
    frames: list[Frame]
    stills: tuple[int, ...]  # the frames for print and Markdown
    start: int = 0
    data: dict[str, Any] = field(default_factory=dict)  # in place of frames, for one with a script of its own
    hint: str = ""  # what to try with the slider, which only the page has
    slide_frame: Frame | None = None  # if no one frame makes the point

    @property
    def on_slide(self) -> Frame:
        """The first still shows where things start, so the second is taken if there is one."""
        return self.slide_frame or self.frames[self.stills[:2][-1]]

    @property
    def reading(self) -> str:
        return f"{self.caption} {self.hint} {self.frames[self.start].reading if self.frames else ''}"

    @classmethod
    def worded(
        cls, name: str, say: Words, frames: list[Frame], stills: tuple[int, ...], start: int = 0, **values: Any
    ) -> "Widget":
        """With the words of the TOML table widget_NAME. `values` fill the caption."""
        keys = ("title", "caption", "control", "hint")
        title, caption, control, hint = (say(f"widget_{name}.{key}", **values) for key in keys)
        return cls(name, title, caption, control, frames, stills, start, hint=hint)
