"""Text -> one small BPE and three mapped files of token ids."""

import hashlib
import os
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from common import LabError
from common.files import cache_folder, replacing, text_chunks
from common.tokenizer import cut_between_tokens
from experiments.harness.terminal import readable

SPLITS = ("train", "tune", "val")  # `tune` picks the learning rate; `val` is only ever reported
PIECE = 4096  # characters. Of every 20 pieces, one is held out for `tune` and one for `val`
BPE_PIECES = 5000  # the BPE sees at most this many, spread over the training split, which bounds its memory
_TEXT_SUFFIXES = (".txt", ".md", ".rst", ".tex", ".py", ".text")
_NOT_LIBRARY_CODE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


@dataclass(frozen=True)
class Corpus:
    folder: Path
    name: str
    sha256: str
    vocab_size: int

    @property
    def tokenizer_path(self) -> Path:
        return self.folder / "tokenizer.json"

    def n_tokens(self, split: str) -> int:
        return (self.folder / f"{split}.bin").stat().st_size // 2

    def n_windows(self, split: str, length: int) -> int:
        return max(self.n_tokens(split) - 1, 0) // length

    def windows(self, split: str, length: int, which: np.ndarray) -> Tensor:
        """[len(which), length + 1]: the inputs, and one further token as the last target."""
        tokens = np.memmap(self.folder / f"{split}.bin", dtype="<u2", mode="r")
        return torch.from_numpy(tokens[which[:, None] * length + np.arange(length + 1)].astype(np.int64))

    def held_out(self, split: str, length: int, max_tokens: int) -> Tensor:
        """Evenly spread windows, the same for every run."""
        available = self.n_windows(split, length)
        wanted = min(available, max(1, max_tokens // length))
        return self.windows(split, length, np.arange(wanted) * available // wanted)

    def require(self, budget: int, length: int, passes: int = 1) -> None:
        held = self.n_tokens("train")
        if (held - length) * passes < budget:
            raise LabError(
                f"Too little text: {self.name} gives {held:,} training tokens, and the run needs {budget:,}"
                f"{f' in at most {passes} passes' if passes > 1 else ''}. Add text, train less, or raise --passes."
            )
        if min(self.n_windows(split, length) for split in SPLITS) < 1:
            raise LabError(f"Too little text: {self.name} leaves less than {length} tokens to hold out. Add text.")


def prepare(paths: Sequence[Path] | None, vocab_size: int, cache: Path | None = None) -> Corpus:
    """Tokenise once: the same text and vocabulary size find their files again."""
    if not 257 <= vocab_size <= 65_536:
        raise LabError(f"The vocabulary must have 257 to 65,536 tokens, not {vocab_size}.")
    files = _user_files(paths) if paths else _standard_library()
    name = ", ".join(readable(path.name) for path in paths) if paths else "the Python standard library"
    digest, n_pieces = hashlib.sha256(), 0
    for _, piece in _pieces(files):
        digest.update(piece.encode())
        n_pieces += 1
    cache = cache or cache_folder()
    folder = cache / f"corpus-{digest.hexdigest()[:16]}-{vocab_size}"
    if not folder.is_dir():
        try:
            with replacing(folder) as partial:
                partial.mkdir(parents=True)
                _tokenise(files, vocab_size, n_pieces, partial)
        except OSError:
            if not folder.is_dir():  # else another rank finished the same files first
                raise
    learned = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8")).get_vocab_size()
    return Corpus(folder, name, digest.hexdigest(), learned)


def _tokenise(files: Sequence[Path], vocab_size: int, n_pieces: int, folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    training_text = (piece for split, piece in _pieces(files) if split == "train")
    tokenizer.train_from_iterator(
        islice(training_text, 0, None, 1 + n_pieces // BPE_PIECES),
        trainers.BpeTrainer(vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False),
    )
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    for split in SPLITS:
        pieces = (piece for home, piece in _pieces(files) if home == split)
        with (folder / f"{split}.bin").open("wb") as file:
            while batch := list(islice(pieces, 128)):
                for encoding in tokenizer.encode_batch_fast(batch):
                    file.write(np.array(encoding.ids, dtype="<u2").tobytes())


def _pieces(files: Sequence[Path]) -> Iterator[tuple[str, str]]:
    pieces = (piece for path in files for piece in cut_between_tokens(text_chunks(path, PIECE)))
    for index, piece in enumerate(pieces):
        yield {1: "val", 2: "tune"}.get(index % 20, "train"), piece


def _user_files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = [
                file
                for file in sorted(path.rglob("*"))
                if file.suffix.lower() in _TEXT_SUFFIXES and file.is_file()
                if not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
        found = [file for file in found if any(chunk.strip() for chunk in text_chunks(file))]
        if not found:
            cause = f"holds no text in {', '.join(_TEXT_SUFFIXES)} files" if path.is_dir() else "is empty"
            raise LabError(f"{path} {cause}. Give UTF-8 text to train on.")
        files += found
    return list(dict.fromkeys(file.resolve() for file in files))  # a file given twice would leak into `val`


def _standard_library() -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _NOT_LIBRARY_CODE)
        files += [Path(folder, name) for name in sorted(names) if name.endswith(".py") and "sysconfigdata" not in name]
    return files
