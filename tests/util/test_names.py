import pytest

from mupkit.util.names import summarize

ALL = [f"blocks.{block}.{layer}.weight" for block in range(3) for layer in (1, 3)]


@pytest.mark.parametrize(
    ("names", "text"),
    [
        (ALL, "blocks.*.*.weight"),
        (ALL[::2], "blocks.*.1.weight"),
        (ALL[:3:2], "blocks.0.1.weight, blocks.1.1.weight"),
    ],
)
def test_wildcard_covers_only_the_names_given(names, text):
    assert summarize(names, ALL) == text
