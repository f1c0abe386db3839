from pathlib import Path

import pytest

from mupkit import MupkitError
from mupkit.check.script.command import fill, fill_out

VALUES = {"width": 96, "depth": 4, "seed": 2}


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("--dim={width}", "--dim=96"),
        ("{width/32}", "3"),
        ("{width*4}", "384"),
        ("{width * 8 / 3}", "256"),
        ("{width/64}", "1.5"),
        ("{width/32.0}", "3.0"),
        ("runs/w{width}-d{depth}-s{seed}", "runs/w96-d4-s2"),
        ('{"hidden": {width}, "x": {"y": 1}}', '{"hidden": 96, "x": {"y": 1}}'),
        (
            "{{ width }} {out-dir: x} {seed: 1} {a: {width}}",
            "{{ width }} {out-dir: x} {seed: 1} {a: 96}",
        ),
        ("${width} {widths} {0} {}", "${width} {widths} {0} {}"),
    ],
)
def test_placeholders_are_filled_and_other_braces_left(word, filled):
    assert fill([word], VALUES) == [filled]


@pytest.mark.parametrize(
    "word", ["{width//64}", "{width+1}", "{width-1}", "{width/0}", "{width*__import__}", "{out/2}"]
)
def test_placeholder_that_cannot_be_read_is_named(word):
    with pytest.raises(MupkitError, match="Cannot read"):
        fill([word], VALUES)


def test_out_is_filled_last_and_as_it_is():
    command = fill(["--dir={out}/w{width}", "${out}"], VALUES)
    assert fill_out(command, Path(r"/a\1/{seed}")) == [r"--dir=/a\1/{seed}/w96", "${out}"]
