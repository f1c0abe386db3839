import json
import sys
from pathlib import Path

import pytest

from tests.experiment.helpers import sweep, train, write
from tests.helpers import hf

NET = """from torch import nn
import net_parts
def build(w):
    return nn.Sequential(nn.Embedding(256, w), net_parts.middle(w), nn.Linear(w, 256))
"""
PARTS = """import os
from torch import nn
def middle(w):
    return nn.Sequential(nn.Linear(w, w), getattr(nn, os.environ["ACTIVATION"])(), nn.Dropout(0.1))
"""


@pytest.fixture(autouse=True)
def _users_files(here, monkeypatch):
    monkeypatch.syspath_prepend(here)
    monkeypatch.setenv("ACTIVATION", "ReLU")
    write("net.py", NET)
    write("net_parts.py", PARTS)
    write("a.txt", "some words " * 99)
    yield
    for name in ("net", "net_parts"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("command", [train, sweep])
def test_changed_model_or_corpus_is_not_the_stored_run(command, capsys, monkeypatch):
    def refusal():
        status, said = command(capsys, "--model net.py:build --data a.txt")
        return said if status else ""

    assert not refusal()
    edits = {
        "net.py": ("256))", "256, False))", "model's code"),
        "net_parts.py": ("0.1", "0.2", "model's code"),
        "a.txt": ("words", "birds", "corpus has changed"),
    }
    for name, (old, new, message) in edits.items():
        text = Path(name).read_text()
        write(name, text.replace(old, new))
        assert message in refusal()
        Path(name).write_text(text, newline="\r\n")
    assert not refusal()
    monkeypatch.setenv("ACTIVATION", "Tanh")
    assert "model's code or layers" in refusal()


def test_edited_model_gets_a_default_folder_of_its_own(capsys):
    assert train(capsys, "--model net.py:build", None)[0] == 0
    assert "Resuming" in train(capsys, "--model net.py:build", None)[1]
    write("net_parts.py", PARTS.replace("0.1", "0.2"))
    status, said = train(capsys, "--model net.py:build", None)
    assert (status, "Resuming" in said) == (0, False)


def test_edited_hugging_face_config_is_a_changed_model(capsys):
    config = hf("llama")(64).config.to_dict()
    for epsilon, expected in ((1e-6, 0), (1e-6, 0), (1e-3, 2)):
        write("config.json", json.dumps(config | {"rms_norm_eps": epsilon}))
        assert sweep(capsys, "--model hf:config.json --widths 64")[0] == expected


def test_model_file_that_another_module_hides_is_refused(capsys):
    write("random.py", NET)
    assert "has the same name" in train(capsys, "--model random.py:seed")[1]
