"""`mupkit transfer` on settings that do not transfer."""

import json

import pytest
import yaml

import mupkit
from mupkit.cli.main import main
from tests.transfer.helpers import NEOX, transfer, write
from tests.tuning.fitting.helpers import DOUBTS, LRS, bowl, power_law

pytestmark = DOUBTS
TARGET = NEOX | {"num_layers": 1, "hidden_size": 512}


def sweep(exponent, name="lr", lrs=LRS):
    def train(width, **settings):
        return 2 + 8 / width + bowl(settings[name], 0.01 * (width / 16) ** exponent)

    mupkit.sweep(train, [16, 32, 64], {name: lrs}, out="sweep")


def carried(here, *flags):
    result = transfer(here, None, write("big.yml", TARGET), *flags)
    assert result.status == 0, result.text
    config = yaml.safe_load((result.out / "config.yml").read_text())
    return config["optimizer"]["params"]["lr"], result.warnings


@pytest.mark.parametrize("name", ["lr", "learning_rate"])
def test_a_drift_is_followed_to_the_targets_width_unless_the_user_declines(here, name):
    sweep(-0.3, name)
    lr, warnings = carried(here)
    assert lr == pytest.approx(0.01 * 32**-0.3, rel=0.02)
    assert f"{name} drifts, so it is the forecast for width 512" in warnings
    lr, warnings = carried(here, "--as-tuned")
    assert (lr, "is kept, as asked" in warnings) == (pytest.approx(0.01, rel=0.01), True)


@pytest.mark.parametrize(
    ("exponent", "lrs", "words"),
    [(0, LRS, None), (-1, LRS, "drifts as under SP"), (-0.2, LRS[::3], "not shown to transfer")],
)
def test_the_tuned_value_is_kept_otherwise(here, exponent, lrs, words):
    sweep(exponent, lrs=lrs)
    lr, warnings = carried(here)
    assert lr == pytest.approx(0.01, rel=0.01)
    assert words in warnings if words else "lr " not in warnings.replace("best lr", "")


def test_a_sweep_of_one_width_is_said_to_show_no_transfer(here):
    mupkit.sweep(lambda width, lr: 2 + bowl(lr, 0.01), [16], {"lr": LRS}, out="sweep")
    assert "does not show that lr would transfer" in carried(here)[1]


def test_a_tuned_file_of_version_1_is_judged_from_its_trials(here):
    sweep(-0.3)
    file = here / "sweep/tuned.json"
    later = ("verdict", "verdicts", "trends", "forecast")
    content = {
        key: value for key, value in json.loads(file.read_text()).items() if key not in later
    }
    file.write_text(json.dumps(content | {"version": 1, "warnings": []}))
    assert carried(here)[0] == pytest.approx(0.01 * 32**-0.3, rel=0.02)


@pytest.mark.parametrize("size", ["hidden_size", "N"])
def test_a_fit_is_carried_if_it_has_a_width(here, size):
    power_law(-0.3, widths=[16, 32, 64]).rename(columns={"width": size}).to_csv("runs.csv")
    assert main(["fit", "runs.csv", "--sizes", size, "--settings", "lr", "--out", "sweep"]) == 0
    if size == "N":
        assert "fitted against no width" in transfer(here, None, write("big.yml", TARGET)).text
    else:
        assert carried(here)[0] == pytest.approx(0.01 * 2**-0.3, rel=0.1)
