import random

import pytest

from experiments.training import data


@pytest.fixture(scope="package", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="package")
def text_file(tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("text") / "故事.txt"
    words = ["the", "cache", "keeps", "every", "key", "注意力", "旋转位置", "。\n"]
    path.write_text(" ".join(f"{rng.choice(words)} {rng.randrange(999)}" for _ in range(20_000)), encoding="utf-8")
    return path


@pytest.fixture(scope="package")
def corpus(text_file, own_cache):
    return data.prepare([text_file], 300)
