import numpy as np
import pytest

import qwen3
from common import LabError
from experiments.training import data
from experiments.training.trainer import Recipe, batch_at


def test_the_three_splits_hold_the_text_once_between_them(corpus, text_file):
    tokenizer, whole = qwen3.load_tokenizer(corpus.tokenizer_path), text_file.read_text("utf-8")
    texts = {split: tokenizer.decode(np.fromfile(corpus.folder / f"{split}.bin", "<u2")) for split in data.SPLITS}
    assert sorted("".join(texts.values())) == sorted(whole)
    for held_out in ("val", "tune"):
        sample = texts[held_out][100:200]
        assert sample in whole and [split for split in texts if sample in texts[split]] == [held_out]


def test_a_folder_of_windows_files_is_the_same_corpus(corpus, text_file, tmp_path):
    (tmp_path / "STORY.TXT").write_text(text_file.read_text("utf-8"), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "cover.png").write_bytes(b"\x89PNG\0")
    assert data.prepare([tmp_path, tmp_path / "STORY.TXT"], 300).folder == corpus.folder


def test_no_window_returns_until_all_have_been_seen(corpus):
    recipe = Recipe(steps=corpus.n_windows("train", 256) // 4, batch=4, context=256, lr=0)
    rows = [tuple(row.tolist()) for step in range(recipe.steps) for row in batch_at(corpus, recipe, step)]
    assert len(set(rows)) == len(rows) > 100


def test_too_little_text_is_refused_with_both_numbers(corpus, tmp_path):
    with pytest.raises(LabError, match=f"{corpus.n_tokens('train'):,} training tokens, and the run needs 10,000,000"):
        corpus.require(10**7, 64)
    with pytest.raises(LabError, match="holds no text"):
        data.prepare([tmp_path], 300)
