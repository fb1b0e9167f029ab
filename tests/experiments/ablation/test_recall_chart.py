"""The finding on recall gives the mean of the runs that converged."""

import pandas as pd

from experiments.ablation.recall_figures import recall
from experiments.harness.results import Result
from tests.experiments.drawing import said


def finding(*runs):
    """A run is its mixer, its accuracies at 4 and at 32 pairs, and whether it converged."""
    rows = pd.DataFrame(
        {"mixer": mixer, "seed": seed, "pairs": pairs, "accuracy": accuracy, "converged": converged}
        for seed, (mixer, accuracies, converged) in enumerate(runs)
        for pairs, accuracy in zip((4, 32), accuracies, strict=True)
    ).assign(lr=0.01, status="", parameters=1000, cache_bytes=2048)
    result = Result("study_recall", {"settings": {"values": 16, "window": 16}}, {"rows": rows})
    return said(recall, result)


def test_each_mixer_is_told_at_the_most_pairs():
    found = finding(("GQA", (1, 0.99), 1), ("DeltaNet", (1, 0.6), 1))
    assert found["recall.finding"][0]["pairs"] == 32
    assert found["recall.nearly_all"] == [{"names": "GQA"}]
    assert found["recall.mixer"] == [{"name": "DeltaNet", "accuracy": 0.6, "cache": "2 KiB"}]


def test_a_run_that_didnt_converge_is_named_and_moves_no_mean():
    found = finding(("DeltaNet", (1, 0.6), 1), ("DeltaNet", (1, 0.8), 1), ("DeltaNet", (0.3, 0.1), 0))
    assert found["recall.mixer"][0]["accuracy"] == 0.7 and found["recall.not_converged"] == [{"counts": "DeltaNet 1/3"}]


def test_with_no_converged_run_there_is_no_lesson():
    found = finding(("DeltaNet", (0.3, 0.1), 0))
    assert found["recall.not_converged"] == [{"counts": "DeltaNet 1/1"}] and "recall.finding" not in found
