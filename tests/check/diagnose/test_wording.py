"""A finding says which way a quantity is off, and by how much at the widest size."""

import pytest

from mupkit.check.diagnose.verdict import diagnose
from tests.check.diagnose.synthetic import ladder


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"lr": {"hidden": 0.0}}, "learning rate of hidden.weight is 8 times too large"),
        ({"lr": {"hidden": -1.5}}, "learning rate of hidden.weight is 2.8 times too small"),
        ({"std": {"hidden": 0.0}}, "initial std of hidden.weight is 2.8 times too large"),
        ({"attention": -0.5}, "query times key is 2.8 times too large"),
        ({"decay": {"hidden": 2.0}}, "decay of hidden.weight is 8 times too large"),
        (
            {"schedule": lambda t, lr: max(lr * (1 - t / 100), 1e-4)},
            "learning rate of hidden.weight up to 8 times too large",
        ),
    ],
)
def test_finding_gives_the_factor_at_the_widest_size(options, text):
    symptom = diagnose(ladder(**options), "width").findings[0].symptom
    assert f"{text} at width 256, relative to width 32" in symptom
