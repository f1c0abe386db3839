"""`--template`: a config file with placeholders."""

import json
import sys
from pathlib import Path

import pytest

import mupkit
from mupkit.jobs.templates import Invocation
from tests.check.script.test_check import SCRIPT, calls, check

CONFIG = '{"model": {"width": {width}, "name": "caf\u00e9 {name} ${seed}"},\n"save": "{out}/a"}\n'
READ_CONFIG = """
import json, pathlib
path = pathlib.Path(sys.argv[1].removeprefix("--config="))
config = json.loads(path.read_text())
assert not os.listdir(os.path.dirname(config["save"]))
assert (path.parent / "../base.json").read_text() == "included"
width = config["model"]["width"]
"""


@pytest.fixture
def config(here):
    Path("configs").mkdir()
    Path("base.json").write_text("included")
    Path("configs/run.json").write_text(CONFIG)
    script = SCRIPT.format(before="", built="", after="")
    Path("train.py").write_text(script.replace("width = int(sys.argv[1])", READ_CONFIG))
    return Path("configs/run.json")


def test_each_run_gets_a_filled_copy_and_resume_sees_an_edit(config, capsys):
    command = [sys.executable, "train.py", f"--config=./{config}"]
    status, out, error = check(capsys, command, "--template", config)
    assert (status, [width for width, _ in calls()]) == (0, [32, 256]), out + error
    assert (config.read_text(), list(config.parent.iterdir())) == (CONFIG, [config])
    assert mupkit.Report.load("out").settings["widths"] == [32, 256]
    check(capsys, command, "--template", config, "--resume")
    assert len(calls()) == 2
    config.write_text(CONFIG.replace("/a", "/b"))
    check(capsys, command, "--template", config, "--resume")
    assert len(calls()) == 4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_copy_has_all_else_as_it_was(encoding, newline, config, tmp_path_factory):
    config.write_text(CONFIG, encoding, newline=newline)
    command = Invocation.read(["run", f"@{config}", "other"], [str(config)], None)
    words = command.filled({"width": 96}).write(tmp_path_factory.mktemp("run"), {"out": "/out"})
    assert (words[0], words[1][0], words[2]) == ("run", "@", "other")
    content = Path(words[1][1:]).read_bytes().decode()
    model = {"width": 96, "name": "caf\u00e9 {name} ${seed}"}
    assert (json.loads(content), content.count(newline)) == ({"model": model, "save": "/out/a"}, 2)


@pytest.mark.parametrize(
    ("text", "word", "message"),
    [
        (CONFIG, "other.json", "does not name the template configs/run.json"),
        ('{"width": 64}', "configs/run.json", "has no placeholder"),
        ("{width//2}", "configs/run.json", "In run.json: Cannot read {width//2}"),
        ("{seed}", "configs/run.json", "has no {width}"),
        (None, "configs/run.json", "Cannot read configs/run.json"),
    ],
)
def test_bad_template_is_named(text, word, message, config, capsys):
    if text is None:
        config.unlink()
    else:
        config.write_text(text)
    status, _, error = check(capsys, [sys.executable, "train.py", word], "--template", config)
    assert (status, message in error) == (2, True), error
