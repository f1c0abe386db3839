import argparse

import pytest

from mupkit.cli.flag_values import RatesOrRange
from mupkit.errors import MupkitError
from mupkit.tuning.command.settings import GivenSettings


def lrs(text):
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--lrs", nargs="+", action=RatesOrRange)
    return parser.parse_args(["--lrs", *text.split()]).lrs


def test_both_flags_read_a_range_alike():
    for text in ("2^-8..0.5", "2^-8 .. 5e-1"):
        assert lrs(text) == GivenSettings.read([("lr", text)]).ranges["lr"] == (2**-8, 0.5)
    with pytest.raises(argparse.ArgumentError, match="from low to high"):
        lrs("0.5..2^-8")
    with pytest.raises(MupkitError, match="from low to high"):
        GivenSettings.read([("lr", "0.5..2^-8")])


def test_rates_take_any_float_and_a_setting_keeps_its_labels():
    assert lrs("2^-1.5,01 1_0 .5") == [2**-1.5, 0.5, 1.0, 10.0]
    given = GivenSettings.read([("run", "007,1_0"), ("data", "../a")])
    assert given.space == {"run": ["007", "1_0"], "data": ["../a"]}


@pytest.mark.parametrize("text", ["0..1", "a..1", "2^9999", "nan"])
def test_bad_rates_are_refused(text):
    with pytest.raises(argparse.ArgumentError, match="not a positive number"):
        lrs(text)
