import pytest

from mupkit import MupkitError
from mupkit.jobs.placeholders import fill

VALUES = {"width": 96, "depth": 4, "seed": 2, "out": "o", "lr": "1e-3", "a.b": "x y"}


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("--dim={width}", "--dim=96"),
        ("{width/32}", "3"),
        ("{width*4}", "384"),
        ("{width * 8 / 3}", "256"),
        ("{width/64}", "1.5"),
        ("{lr} {lr/10} {lr*1000} {a.b} {aXb}", "1e-3 0.0001 1.0 x y {aXb}"),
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


def test_text_takes_no_arithmetic():
    with pytest.raises(MupkitError, match=r"a\.b is not a number"):
        fill(["{a.b*2}"], VALUES)


def test_value_is_filled_in_as_it_is():
    command = fill(["--dir={out}/w{width}", "${out}"], VALUES | {"out": r"/a\1/{seed}"})
    assert command == [r"--dir=/a\1/{seed}/w96", "${out}"]
