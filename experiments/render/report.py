"""Saved results -> index.html, index.zh.html and their Markdown twins. Nothing is measured, and no model is built."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from common.files import replacing
from experiments.harness.results import Result
from experiments.harness.terminal import format_cell, notice, printable
from experiments.render import claims, gallery, summaries, walkthrough
from experiments.render.excerpts import excerpt
from experiments.render.exhibits import structure, training
from experiments.render.outline import COMMANDS, SECTIONS, Exhibit
from experiments.render.pen import Pen
from experiments.render.shelf import Shelf
from experiments.render.words import LANGUAGES, Words, suffix

CHANGES = ("RMSNorm", "RoPE", "SwiGLU", "GQA", "QKNorm")
_FOLDER_OPTION = re.compile(r" --out(=| )('[^']*'|\S+)")


def write(folder: Path, others: Sequence[Path] = (), calculator: dict[str, Any] | None = None) -> Shelf:
    """`calculator` holds the facts of further models for the page's calculator."""
    shelf, pictures = Shelf(folder, others), {}
    for exhibit in (exhibit for section in SECTIONS.values() for exhibit in section if exhibit.result in shelf.results):
        with shelf.reading(exhibit.result):
            pictures[exhibit] = gallery.hang(exhibit, shelf.results[exhibit.result], shelf.models, folder, phones=True)
    for language in LANGUAGES:
        page = Page(shelf, language).content(pictures, calculator or {})
        for kind in ("html", "md"):
            _save(folder / f"index{suffix(language)}.{kind}", f"report.{kind}.j2", page)
    _save(folder / "walkthrough.zh.html", "walkthrough.html.j2", {"chapters": walkthrough.chapters()})
    gallery.warn_of_fonts()
    for file, problem in shelf.problems.items():
        notice(f"Left out of the report, {file}: {problem}")
    return shelf


def markdown_text(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&#~!])", r"\\\1", printable(str(value)).replace("\n", " "))


def _save(path: Path, template: str, content: dict[str, Any]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]), trim_blocks=True, lstrip_blocks=True,
    )  # fmt: skip
    environment.filters["md"] = markdown_text
    environment.filters["data_uri"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    with replacing(path) as partial:
        partial.write_text(environment.get_template(template).render(content), encoding="utf-8", newline="\n")


def _table(frame: pd.DataFrame) -> dict[str, Any]:
    rows = [[format_cell(value) for value in row] for row in frame.astype(object).itertuples(index=False)]
    return {"head": [str(column) for column in frame], "rows": rows}


class Page:
    """One language's content, as plain text and tables, for both templates."""

    def __init__(self, shelf: Shelf, language: str) -> None:
        self.shelf, self.results, self.say, self.pen = (
            shelf,
            shelf.results,
            Words(language),
            Pen(language, shelf.models),
        )

    def content(self, pictures: dict[Exhibit, dict[str, gallery.Picture]], presets: dict[str, Any]) -> dict[str, Any]:
        sections = []
        for name, exhibits in SECTIONS.items():
            figures = []
            for exhibit in filter(pictures.get, exhibits):
                with self.shelf.reading(exhibit.result):
                    figures.append(self.figure(exhibit, pictures[exhibit][self.say.language]))
            lacking = {
                e.result: e.name for e in reversed(exhibits) if e.result in COMMANDS and e.result not in self.results
            }
            missing = [
                {"title": self.say(f"result.{result}"), "command": self.command(result)} for result in reversed(lacking)
            ]
            if figures or missing:
                sections.append({"name": name, "figures": figures, "missing": missing})
        return {
            "say": self.say,
            "suffix": suffix(self.say.language),
            "sections": sections,
            "changes": self.changes(),
            "differences": self.differences(),
            "claims": self.claims(),
            "calculator": self.calculator(presets),
            "runs": self.runs(),
            "problems": self.shelf.problems,
            "font_notice": self.say.language != "en" and not gallery.cjk_font(),
        }

    def command(self, name: str) -> str:
        saved = self.results[name].meta.get("command", "") if name in self.results else ""
        if not str(saved).startswith(("python", "torchrun")):
            saved = f"python -m experiments.{COMMANDS.get(name, 'report --redraw --compare FOLDER ...')}"
        return printable(_FOLDER_OPTION.sub("", saved)).replace("\n", " ")

    def figure(self, exhibit: Exhibit, picture: gallery.Picture) -> dict[str, Any]:
        return {
            "name": exhibit.name,
            "picture": picture,
            "basis": self.basis(exhibit, self.results[exhibit.result]),
            "table": _table(picture.data),
            "code": exhibit.code and excerpt(exhibit.code),
            "command": self.command(exhibit.result),
        }

    def basis(self, exhibit: Exhibit, result: Result) -> str:
        say, settings, machine = self.say, result.meta["settings"], result.meta.get("machine", {})
        meter = say(f"basis.meter_{machine['device_type']}") if exhibit.basis == "meter" else ""
        sentences = [say(f"basis.{exhibit.basis}", device=machine.get("device"), meter=meter)]
        if exhibit.basis == "trained":
            sentences.append(training.scale_of(result, say))
        elif exhibit.basis in ("both", "meter", "timed"):
            sentences += [say("basis.dtype", dtype=settings["dtype"])] if "dtype" in settings else []
            random = [self.pen.name(name) for name, m in settings.get("models", {}).items() if m["weights"] == "random"]
            sentences += [say("basis.random", models=say.listing(random))] * bool(random)
        return say.sentences(*sentences, say("basis.unfinished") * (not result.meta["complete"]))

    def changes(self) -> list[dict[str, str]]:
        say, costs, times, effects = self.say, {}, {}, {}
        with self.shelf.reading("numerics"):
            if "numerics" in self.results:
                shares = summaries.values(self.results["numerics"], "swap_costs")
                costs = {
                    c: say("changes.cost", parameters=shares[f"{c} parameters"], kv=shares[f"{c} kv_bytes"])
                    for c in CHANGES
                }
        with self.shelf.reading("latency"):
            for t in summaries.swap_ratios(self.results["latency"]).itertuples() if "latency" in self.results else ():
                verdict = "faster" if t.high < 1 else "slower" if t.low > 1 else "not resolved"
                change = f"{t.mid - 1:+.1%} [{t.low - 1:+.1%}, {t.high - 1:+.1%}]"
                times[t.variant] = say("training.effect", change=change, verdict=say.term(verdict))
        with self.shelf.reading("ablation"):
            for t in summaries.effects(self.results["ablation"]).itertuples() if "ablation" in self.results else ():
                effects[t.variant] = training.effect_text(t, say)
        found = {"size": costs, "time": times, "loss": effects}
        return [
            {"name": c, **{key: texts.get(c, say.term("not run")) for key, texts in found.items()}} for c in CHANGES
        ]

    def differences(self) -> dict[str, Any] | None:
        with self.shelf.reading("kv_memory"):
            if "kv_memory" in self.results and len(table := structure.differences(self.results["kv_memory"])):
                return _table(table.rename(columns=self.pen.name).rename_axis("Config").reset_index())
        return None

    def claims(self) -> list[dict[str, str]]:
        rulings = []
        for claim in claims.CLAIMS:
            verdict, evidence, command = claims.NOT_RUN, self.say("claim.unreadable"), ""
            with self.shelf.reading(f"({claim.__name__}) *"):
                try:
                    verdict, evidence = claim(self.results, self.say)
                except claims.NotRun as lacking:
                    evidence, command = self.say("claim.to_run"), f"python -m experiments.{COMMANDS[lacking.args[0]]}"
            rulings.append({"name": claim.__name__, "verdict": verdict, "evidence": evidence, "command": command})
        return rulings

    def calculator(self, presets: dict[str, Any]) -> list[dict[str, Any]]:
        models: list[dict[str, Any]] = []
        with self.shelf.reading("kv_memory"):
            measured = self.results["kv_memory"].meta["settings"]["models"] if "kv_memory" in self.results else {}
            for name, facts in {**presets, **measured}.items():
                cfg = facts["config"]
                models.append({
                    "name": name, "parameters": sum(facts["parameters"].values()), "limit": int(cfg["context_length"]),
                    "kv": 2 * int(cfg["n_layers"]) * int(facts["kv_heads"]) * int(cfg["head_dim"]),
                })  # fmt: skip
        return models

    def runs(self) -> dict[str, Any]:
        fields = ("device", "threads", "system", "python", "torch", "commit")
        rows = [
            [name, result.meta.get("date"), *(result.meta["machine"].get(field) for field in fields)]
            for name, result in self.results.items()
            if name in COMMANDS
        ]
        return _table(pd.DataFrame(rows, columns=[self.say(f"runs.{key}") for key in ("result", "date", *fields)]))
