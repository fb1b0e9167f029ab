"""Result files: NAME.csv holds raw rows, NAME_TABLE.csv any further tables, and NAME.json says how they were made."""

import importlib.metadata
import json
import math
import os
import platform
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import torch

from common import LabError
from common.files import read_json, replacing, write_json
from experiments.harness import devices
from experiments.harness.terminal import notice, progress, readable

FORMAT_VERSION = 1
Row = dict[str, Any]
Cell = TypeVar("Cell")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r", "'")  # a spreadsheet would run such a cell
_TEXT_COLUMNS = ("cell", "model", "variant", "reference", "status", "note", "data")


class NewerFormat(LabError):
    """A result that a later release wrote."""


@dataclass
class Result:
    name: str
    meta: dict[str, Any]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # the main table's key is "rows"

    @property
    def rows(self) -> pd.DataFrame:
        return self.tables["rows"]

    def save(self, folder: Path) -> None:
        """The JSON goes last, and lists the finished cells: rows that it doesn't know of are dropped on reading."""
        for table, frame in self.tables.items():
            write_csv(frame, _table_path(folder, self.name, table))
        self.meta["tables"] = {table: {"rows": len(f), "columns": list(f)} for table, f in self.tables.items()}
        write_json(folder / f"{self.name}.json", self.meta)


def exists(folder: Path, name: str) -> bool:
    return (folder / f"{name}.json").is_file()


def load(folder: Path, name: str) -> Result:
    path = folder / f"{name}.json"
    meta = read_json(path)
    try:
        if meta["format_version"] > FORMAT_VERSION:
            raise NewerFormat(f"{path} has format {meta['format_version']}, from a newer release. Update the lab.")
        if missing := {"settings", "machine", "complete", "command"} - meta.keys():
            raise KeyError(min(missing))
        if not all(isinstance(part, dict) for part in (meta["machine"], meta["settings"].get("models", {}))):
            raise TypeError("machine and models must be objects")
        tables = {
            table: _read_table(_table_path(folder, name, table), layout, meta["cells"])
            for table, layout in meta["tables"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise LabError(f"{path} is damaged ({error!r}). Delete it and measure again.") from None
    return Result(name, meta, tables)


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    def guard(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_START) else value

    safe = frame.map(guard).rename(columns=guard).convert_dtypes()  # whole numbers stay whole beside empty cells
    with replacing(path) as partial:
        safe.to_csv(partial, index=False, encoding="utf-8", lineterminator="\n")


def _read_table(path: Path, layout: Mapping[str, Any], cells: Sequence[str]) -> pd.DataFrame:
    try:
        text_columns = dict.fromkeys(_TEXT_COLUMNS, str)
        frame = pd.read_csv(path, dtype=text_columns, keep_default_na=False, na_values=[""])
    except (OSError, ValueError) as error:
        raise LabError(f"{path} can't be read ({error}). Delete its .json and measure again.") from None
    if missing := [column for column in layout["columns"] if column not in frame]:
        raise LabError(f"{path} lacks the column {missing[0]}. It must be comma-separated, with its header first.")
    frame = frame.map(lambda value: value.removeprefix("'") if isinstance(value, str) else value)
    frame = frame[frame["cell"].isin(cells)].reset_index(drop=True)
    if len(frame) != layout["rows"]:
        raise LabError(f"{path} has {len(frame)} of its {layout['rows']} rows. Delete its .json and measure again.")
    return frame


def _table_path(folder: Path, name: str, table: str) -> Path:
    return folder / (f"{name}.csv" if table == "rows" else f"{name}_{Path(table).name}.csv")


class Recorder:
    """Keeps a sweep's rows, and saves after each cell, so that the same command goes on after an interruption.

    An unfinished result with the same settings is continued. A finished one is measured anew, unless `reuse`.
    """

    def __init__(
        self,
        name: str,
        folder: Path | None,
        device: torch.device,
        settings: Mapping[str, Any],
        basis: Mapping[str, str],
        *,
        reuse: bool = False,
        minutes: float | None = None,
    ) -> None:
        self.folder = folder
        self.deadline, self.out_of_time = time.monotonic() + 60 * (minutes or math.inf), False
        meta = {
            "format_version": FORMAT_VERSION,
            "command": _command(),
            "date": datetime.now(UTC).date().isoformat(),
            "machine": describe_machine(device),
            "settings": json.loads(json.dumps(settings)),
            "basis": dict(basis),  # for each column of values: measured, traced or formula
            "complete": False,
            "cells": [],
        }
        self.result = Result(name, meta)
        if folder is None or not exists(folder, name):
            return
        try:
            earlier = load(folder, name)
        except NewerFormat:
            raise LabError(
                f"{folder / name}.json is from a newer release, and would be lost. Choose another --out."
            ) from None
        except LabError as error:
            notice(f"Measuring anew: {error}")
            return
        same_device = earlier.meta["machine"].get("device") == devices.name(device)
        if earlier.meta["settings"] == meta["settings"] and (reuse or (same_device and not earlier.meta["complete"])):
            notice(f"{name}: keeping the {len(earlier.meta['cells'])} finished cells in {folder}.")
            self.result = earlier

    def done(self, cell: object) -> bool:
        return str(cell) in self.result.meta["cells"]

    def pending(self, cells: Sequence[Cell]) -> Iterator[Cell]:
        """The cells that are still to do, with progress shown, for as long as the time lasts."""
        for cell in progress([cell for cell in cells if not self.done(cell)], self.result.name):
            if time.monotonic() > self.deadline and "rows" in self.result.tables:
                notice("Time is up before this one. The same command goes on from here.")
                self.out_of_time = True
                return
            yield cell

    def add(self, cell: object, rows: Sequence[Row] = (), **more_tables: Sequence[Row]) -> None:
        tables = self.result.tables
        for table, new in {"rows": rows, **more_tables}.items():
            if new:
                earlier = tables[table].to_dict("records") if table in tables else []
                tables[table] = pd.DataFrame([*earlier, *({**row, "cell": str(cell)} for row in new)])
        self.result.meta["cells"].append(str(cell))
        self._save()

    def finish(self) -> Result:
        self.result.meta["complete"] = not self.out_of_time
        self._save()
        return self.result

    def _save(self) -> None:
        if self.folder is not None:
            self.result.save(self.folder)


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "device": devices.name(device),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": importlib.metadata.version("torch"),
        "commit": _commit(),
    }


def _commit() -> str | None:
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    found = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=root, capture_output=True, check=False)
    return found.stdout.decode().strip() or None


def _command() -> str:
    module = getattr(sys.modules["__main__"].__spec__, "name", "")
    if not module.startswith("experiments."):
        return "called from Python"
    words = map(readable, sys.argv[1:])
    ranks = os.environ.get("LOCAL_WORLD_SIZE")
    return shlex.join([*(["torchrun", "--nproc-per-node", ranks] if ranks else ["python"]), "-m", module, *words])
