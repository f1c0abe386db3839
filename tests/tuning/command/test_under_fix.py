import re
import sys
from pathlib import Path

import pandas as pd
import pytest

from mupkit.cli.main import main
from tests.cli.helpers import run

SCRIPT = """
import sys
import torch
from torch import nn

width, lr = int(sys.argv[1]), float(sys.argv[2])
torch.manual_seed(0)
x = torch.randn(256, 8)
hidden = nn.Linear(8, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
model = nn.Sequential(*hidden, nn.Linear(width, 4))
optimizer = torch.optim.Adam(model.parameters(), lr)
for step in range(30):
    optimizer.zero_grad()
    loss = (model(x) - x[:, :4] * x[:, 4:]).square().mean()
    loss.backward()
    optimizer.step()
print("loss", loss.item())
"""


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The script's folder, which holds its fix too."""
    folder = tmp_path_factory.mktemp("fixed")
    (folder / "train.py").write_text(SCRIPT)
    flags = "--widths", "32", "64", "128", "--out", str(folder)
    assert main(["fix", *flags, "--", sys.executable, f"{folder}/train.py", "{width}", "0.01"]) == 0
    return folder


def sweep(capsys, fixed, flags, *command):
    command = command or (sys.executable, fixed / "train.py", "{width}", "{lr}")
    status, *said = run(capsys, "sweep", "--metric", "loss (.+)", *flags.split(), "--", *command)
    return status, "".join(said)


def test_trials_run_under_the_file_with_its_constants(fixed, here, capsys):
    flags = f"--widths 128 --set lr=0.01 output_mult=1,4 --fix {fixed} --out o"
    status, said = sweep(capsys, fixed, flags)
    assert status == 0, said
    trials = pd.read_csv("o/trials.csv")
    assert trials["loss"].nunique() == 2
    assert (
        "width 128 from 32, output_mult 4" in Path(f"o/logs/{trials['trial'][1]}.log").read_text()
    )
    assert '"base_width": 32' in Path("o/tuned.json").read_text()
    status, said = sweep(capsys, fixed, f"{flags} --dry-run")
    assert "mup_setup.py --output-mult=4 -- " in said

    Path("mup_setup.py").write_text((fixed / "mup_setup.py").read_text() + "# edited\n")
    status, said = sweep(capsys, fixed, f"{flags} --resume --fix .")
    assert (status, "mup_setup.py, has changed" in said) == (2, True)


def test_trial_in_which_the_file_did_nothing_is_no_result(fixed, here, capsys):
    command = sys.executable, "-c", "import torch; print('loss', {lr})"
    status, said = sweep(capsys, fixed, f"--widths 32 --set lr=0.01 --fix {fixed}", *command)
    assert (status, "so it had no muP" in said) == (2, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set lr=0.01 attention_mult=1,2", "cannot take attention_mult"),
        ("--set lr=0.01 init_scale=0,1", "init_scale takes numbers above zero"),
        ("--set lr=0.01 --base-width 64", "has the base width 32"),
        ("--set lr=0.01 init_scale=1,2 --template t.sh", "would apply it twice"),
    ],
)
def test_what_the_file_cannot_do_is_refused(flags, message, fixed, here, capsys):
    Path("t.sh").write_text("echo {init_scale}" if "t.sh" in flags else "")
    status, said = sweep(capsys, fixed, f"--widths 32 --fix {fixed} {flags}", "sh", "t.sh", "{lr}")
    assert (status, bool(re.search(message, said))) == (2, True), said
