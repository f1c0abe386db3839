import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from mupkit.proxy.sweep_files import SweepSummary
from tests.cli.helpers import contents
from tests.proxy.helpers import sweep, write

pytestmark = pytest.mark.usefixtures("here")


def test_larger_grid_repeats_nothing_and_equals_a_new_sweep(here, capsys):
    assert sweep(capsys, "--layers 1 --widths 32")[0] == 0
    first = contents(here / "o/trials")
    stamps = {name: Path("o/trials", name).stat().st_mtime_ns for name in first}
    larger = "--layers 1 --widths 16 32 --lrs 0.01 0.02 --seeds 2"
    status, said = sweep(capsys, larger)
    assert (status, "base width stays 32" in said) == (0, True)
    assert stamps == {name: Path("o/trials", name).stat().st_mtime_ns for name in first}
    assert sweep(capsys, f"{larger} --base-width 32", "new")[0] == 0
    losses = (pd.read_csv(f"{out}/trials.csv")["loss"] for out in ("o", "new"))
    pd.testing.assert_series_equal(*losses)
    status, said = sweep(capsys, "--layers 1 --widths 16 32 --lrs 0.04 --seeds 2")
    assert (status, "lrs was [0.01, 0.02]" in said) == (2, True)


def test_larger_grid_in_the_default_folder_takes_the_earlier_trials(capsys):
    assert sweep(capsys, out=None)[0] == 0
    assert "2 trials are taken from" in sweep(capsys, "--lrs 0.01 0.02", None)[1]
    assert len(list(Path("plots/runs").iterdir())) == 2


def test_only_this_sweeps_trials_count(capsys):
    assert sweep(capsys, "--steps 3", "other")[0] == 0
    theirs = sorted(Path("other/trials").iterdir())
    write("o/trials/mine.json", theirs[0].read_text())
    write("o/trials/notes.json", "no JSON")
    assert sweep(capsys)[0] == 0
    assert len(pd.read_csv("o/trials.csv")) == 2
    shutil.copy(theirs[0], "o/trials")
    assert "is not a trial of this sweep" in sweep(capsys)[1]
    Path("other/sweep.json").unlink()
    status, said = sweep(capsys, out="other")
    assert (status, "no sweep.json" in said) == (2, True)


def test_edited_target_is_not_overwritten(capsys):
    assert sweep(capsys)[0] == 0
    write("o/target.yml", "mine")
    status, said = sweep(capsys)
    assert (status, "target.yml was edited" in said) == (2, True)
    assert Path("o/target.yml").read_text() == "mine"


def test_sweep_in_which_everything_diverges_is_a_result(capsys):
    status, said = sweep(capsys, "--layers 1 --widths 16 32 --lrs 1e30 1e31 --steps 6 --search 1")
    assert (
        status,
        "each point of width 16 and 32 diverged" in said,
        "no target.yml" in said,
    ) == (0, True, True)
    assert pd.read_csv("o/trials.csv")["diverged"].tolist() == [True] * 9
    assert len(SweepSummary.load("o/summary.json").mup.warnings) == 1
    assert Path("o/sweep.png").exists()
    assert "Open in a browser: o/sweep.html" in said
    assert "no settings trained without diverging" in Path("o/sweep.html").read_text()


@pytest.mark.parametrize("folder", ["it's $(my) run", "-x"])
def test_printed_command_survives_the_shell(capsys, folder):
    said = sweep(capsys, shlex.quote(f"--out={folder}"), None)[1]
    *command, target = shlex.split(said.partition("with: ")[2].splitlines()[0])
    assert command == ["mupkit", "train", "--config"]
    assert (Path(target), target.startswith("-")) == (Path(folder, "target.yml"), False)
