"""The options that the commands share, and the way they end when the user has made a mistake."""

import argparse
import io
import math
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

from common import LabError
from experiments.harness import devices
from experiments.harness.terminal import notice

Arguments = Sequence[str] | None


class Parser(argparse.ArgumentParser):
    def __init__(
        self, name: str, description: str | None, models: Sequence[str] | None, *, sweeps_dtype: bool = False
    ) -> None:
        super().__init__(f"python -m experiments.{name}", description=description)
        shown = f" (default: {' '.join(models)})" if models else ""
        self.add_argument(
            "--models", nargs="+", default=models, metavar="SPEC",
            help=f"a preset, hub id or folder, then any changes, as in gpt2+norm=rmsnorm{shown}",
        )  # fmt: skip
        self.add_argument("--device", default="auto", type=str.lower, help="auto (CUDA, MPS, CPU), cpu, cuda[:N] or mps")
        self.add_argument(
            "--dtype", choices=["auto", *devices.DTYPES], type=devices.full_dtype_name,
            nargs="+" if sweeps_dtype else None, default=["auto"] if sweeps_dtype else "auto",
        )  # fmt: skip
        self.add_argument("--seed", type=seed, default=0)
        self.add_argument("--out", type=Path, metavar="FOLDER", help="default: results/, in a folder named for the device")

    def error(self, message: str) -> NoReturn:
        raise LabError(f"{message}. See {self.prog} --help.")


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**40:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1 to 2^40, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"needs a whole number from 0 to 2^32, not {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"needs a number above 0, not {text!r}")
    return float(text)


def default_folder(device: torch.device) -> Path:
    return Path("results", re.sub(r"\W+", "-", devices.name(device).lower()).strip("-"))


def output_folder(out: Path | None, device: torch.device) -> Path:
    """The folder, made and tried now, so that no work is done for results that can't be kept."""
    out = (out or default_folder(device)).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise LabError(f"Can't write to the folder {out}: {error.strerror}. Choose another with --out.") from None
    return out


def run(main: Callable[[], int | None]) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")
    try:
        sys.exit(main())
    except (LabError, OSError) as error:
        notice(f"error: {error}")
        sys.exit(2)
    except torch.OutOfMemoryError:
        notice("error: The device ran out of memory. Use a smaller model, context or batch; experiments.fit can tell.")
        sys.exit(2)
    except KeyboardInterrupt:
        notice("Stopped. What was saved is kept, and the same command goes on from there.")
        sys.exit(130)
