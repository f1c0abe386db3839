"""What 50a1d88 stored for a user's own code is kept whole. Never remake its fixtures."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mupkit
from mupkit.cli.main import main
from mupkit.proxy.sweep_files import read_tuned
from tests.release import own_code

STORED = Path(__file__).parent / "50a1d88"


@pytest.fixture(autouse=True)
def _stored(here):
    shutil.copytree(STORED, here, dirs_exist_ok=True)
    shutil.copy(own_code.CORPUS, here)


def test_function_sweep_is_refused_and_then_resumes_with_every_trial():
    calls = []

    def train(width, lr):
        calls.append(lr)
        return own_code.bowl(width, lr)

    space = {"lr": [*own_code.SPACE["lr"], 0.08]}
    with pytest.raises(mupkit.MupkitError, match="resume=True"):
        mupkit.sweep(train, [4, 8], space, out="function-sweep")
    result = mupkit.sweep(train, [4, 8], space, out="function-sweep", resume=True)
    assert (calls, len(result.frame)) == ([0.08, 0.08], 8)
    assert result.best["lr"] == pytest.approx(0.02)


@pytest.mark.parametrize("folder", ["function-sweep", "model-sweep"])
def test_tuned_settings_open_as_they_were_stored_and_get_a_verdict(folder):
    stored, tuned = json.loads(Path(folder, "tuned.json").read_text()), read_tuned(Path(folder))
    kept = {key: value for key, value in stored.items() if key not in ("version", "warnings")}
    assert kept.items() <= tuned.to_dict().items()
    assert ({*stored["warnings"]} <= {*tuned.warnings}, bool(tuned.verdict)) == (True, True)


def test_model_sweep_is_refused_and_then_repeats_nothing(capsys):
    finished = {file: file.stat().st_mtime_ns for file in Path("model-sweep/trials").iterdir()}
    assert main(own_code.SWEEP) == 2
    assert "--resume" in capsys.readouterr().err
    assert main([*own_code.SWEEP, "--resume"]) == 0
    assert finished == {file: file.stat().st_mtime_ns for file in finished}
    tables = (pd.read_csv(folder / "model-sweep/trials.csv") for folder in (STORED, Path()))
    pd.testing.assert_frame_equal(*tables)


def test_run_goes_on_from_its_checkpoint(capsys):
    assert main([*own_code.TRAIN, "--steps", "6"]) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert list(pd.read_json("run/metrics.jsonl", lines=True)["step"]) == [1, 2, 3, 4, 5, 6]
