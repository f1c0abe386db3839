import math

import pytest

from mupkit.tuning.command.metric import FileEntry, NoLoss, Pattern


@pytest.mark.parametrize(
    ("pattern", "line", "losses"),
    [
        (r"val loss (\S+)", "step 5: val loss 2.31, lr 0.1\n", [2.31]),
        (r"loss=(\S+)", "loss=3 loss=tensor(2.5000)", [3, 2.5]),
        (r"loss: (\S+)$", "loss: \x1b[32m-0.5\x1b[0m\n", [-0.5]),
        (r"loss ([\d.]+)", "loss 1.2e+05", [1.2e5]),
        (r"loss ([\d.]+)", "loss 2.5.", [2.5]),
        (r"info loss (\d+\.\d+) \|", "info loss NaN |", [math.nan]),
        (r"loss ([\d.]+)", "loss -nan", [math.nan]),
        (r"loss ([\d.]+)", "loss Infinity", [math.inf]),
        (r"loss (\S+)", "loss improved by 3", []),
        (r"loss (\d)?", "loss improved by 3", []),
    ],
)
def test_pattern_reads_the_whole_number(pattern, line, losses):
    assert [*Pattern.read(pattern).losses_in(line)] == pytest.approx(losses, nan_ok=True)


def test_comma_in_a_printed_loss_is_not_guessed_at():
    with pytest.raises(NoLoss, match="comma"):
        [*Pattern.read(r"loss (\S+)").losses_in("loss 2,31")]


@pytest.mark.parametrize(
    ("text", "loss"),
    [
        ('{\n "val": 2.5,\n "step": 9\n}', 2.5),
        ('{"val": [4, 3, 2.5]}', 2.5),
        ('{"log_history": [{"val": 3}, {"val": 2.5}, {"runtime": 7}]}', 2.5),
        ('{"val": 2.5, "best": {"val": 1}}', 2.5),
        ('{"val": 3}\r\n\r\n{"val": "2.5"}\r\n{"train": 1}\r\n', 2.5),
        ('{"val": null}\n{"val": 2.5}\n{"val": null}', 2.5),
        ('{"val": 3}\n{"val": NaN}', math.nan),
        ('{"val": 3}\n{"val": null}', None),
        ("step,val\n1,3\n2,2.5\n", 2.5),
        ("\ufeffStep;Val\r\n1;3,5\r\n2;2,5\r\n", 2.5),
        ("step,train,val\n1,,2.5\n1,3,\n", 2.5),
        ("step,val\n1,3\n2,nan\n", math.nan),
        ("step,val\n1,3\n2,inf\n", math.inf),
        ("step,val\n1,3\n2,\n", None),
    ],
)
def test_file_gives_its_last_loss(text, loss, tmp_path):
    (tmp_path / "version_0").mkdir()
    (tmp_path / "version_0/m").write_bytes(text.encode())
    assert FileEntry.read("*/m", "val").loss_in(tmp_path)[0] == pytest.approx(loss, nan_ok=True)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "no files m"),
        ("", "no column 'val'"),
        ("step,val\n", "no rows"),
        ('{"val": 3}\n{"val": 2.', "Cannot read"),
        ('{"a": {"val": 1}, "b": {"val": 2}}', r"\['a.val', 'b.val'\]"),
        ('{"loss": 1}', r"There are \['loss'\]"),
        ('{"val": true}', "no number"),
    ],
)
def test_file_with_no_loss_says_why(text, problem, tmp_path):
    if text is not None:
        (tmp_path / "m").write_text(text)
    with pytest.raises(NoLoss, match=problem):
        FileEntry.read("m", "val").loss_in(tmp_path)
