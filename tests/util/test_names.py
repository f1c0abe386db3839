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


def test_blocks_stay_one_pattern_when_some_of_their_layers_are_left_out():
    norms = [f"blocks.{block}.0.weight" for block in range(3)]
    assert summarize(ALL, ALL + norms) == "blocks.*.1.weight, blocks.*.3.weight"
