"""Reading the user's text and JSON, and writing files so that an interruption leaves the old ones whole."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import LabError

Source = str | os.PathLike[str]


def text_chunks(path: Source, size: int = 1 << 16) -> Iterator[str]:
    """A UTF-8 file, `size` characters at a time, without its BOM and with \\n for every line ending."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            while chunk := file.read(size):
                if "\0" in chunk:
                    raise LabError(f"{path} holds NUL bytes: it is binary or UTF-16. Give a UTF-8 text file.")
                yield chunk
    except UnicodeDecodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise LabError(f"Can't read {path}: {error.strerror}.") from None


def read_text(path: Source) -> str:
    return "".join(text_chunks(path))


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise LabError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise LabError(f"{path} should hold a JSON object.")
    return content


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def refuse_lfs_pointer(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise LabError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to write; it takes the place of `path` in one step, and only if the writing ends well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def cache_folder() -> Path:
    """For what can be made again: compiled kernels and tokenised text."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "architecture-lab")
