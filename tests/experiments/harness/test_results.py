import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import LabError
from experiments.harness import results
from experiments.harness.results import Recorder
from tests.support import CPU, edit_json


def sweep(folder, stop_at=None, settings=None):
    recorder, ran = Recorder("sweep", folder, CPU, settings or {}, {"value": "measured"}), []
    for cell in recorder.pending([1, 2, 3]):
        if cell == stop_at:
            return ran
        ran.append(cell)
        recorder.add(cell, [{"model": "模型", "value": cell / 3}])
    recorder.finish()
    return ran


def test_an_interrupted_sweep_goes_on_and_a_finished_one_starts_anew(tmp_path):
    assert [sweep(tmp_path, stop_at=3), sweep(tmp_path)] == [[1, 2], [3]]
    assert results.load(tmp_path, "sweep").rows["value"].tolist() == pytest.approx([1 / 3, 2 / 3, 1], rel=1e-14)
    assert sweep(tmp_path, stop_at=2) == [1]
    assert sweep(tmp_path, settings={"other": 1}) == [1, 2, 3]


@given(name=st.text("=+-@'\",\n |<模a1", min_size=1, max_size=6) | st.sampled_from(["NA", "nan", "007", "None"]))
def test_any_name_comes_back_and_is_no_formula_in_a_spreadsheet(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("names")
    Recorder("sweep", folder, CPU, {}, {}).add("all", [{"model": name, "value": 1}])
    assert results.load(folder, "sweep").rows["model"].tolist() == [name]
    assert pd.read_csv(folder / "sweep.csv", dtype=str, keep_default_na=False)["model"][0][0] not in "=+-@"


def test_files_saved_again_on_windows_read_the_same(tmp_path):
    sweep(tmp_path)
    clean = results.load(tmp_path, "sweep")
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8") + "\n\n", encoding="utf-8-sig", newline="\r\n")
    again = results.load(tmp_path, "sweep")
    assert again.meta == clean.meta and again.rows.equals(clean.rows)


def test_a_newer_result_is_neither_read_nor_overwritten(tmp_path):
    sweep(tmp_path)
    edit_json(tmp_path / "sweep.json", format_version=results.FORMAT_VERSION + 1)
    with pytest.raises(LabError, match="newer release"):
        sweep(tmp_path)
    assert json.loads((tmp_path / "sweep.json").read_text("utf-8"))["complete"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.rsplit("\n", 2)[0], "2 of its 3 rows"),
        (lambda text: text.replace(",", ";"), "comma-separated"),
    ],
)
def test_a_damaged_table_is_named(tmp_path, spoil, message):
    sweep(tmp_path)
    (tmp_path / "sweep.csv").write_text(spoil((tmp_path / "sweep.csv").read_text("utf-8")), encoding="utf-8")
    with pytest.raises(LabError, match=message):
        results.load(tmp_path, "sweep")
