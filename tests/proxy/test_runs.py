import json
import sys
from pathlib import Path

import pytest

from tests.helpers import hf
from tests.proxy.helpers import sweep, train, write

NET = """import torch
from torch import nn
import net_parts
def build(w):
    return nn.Sequential(nn.Embedding(256, w), net_parts.middle(w), nn.Linear(w, 256))
def loss(model, batch):
    return model(batch[0]).square().mean()
"""
PARTS = """import os
from torch import nn
def middle(w):
    return nn.Sequential(nn.Linear(w, w), getattr(nn, os.environ["ACTIVATION"])(), nn.Dropout(0.1))
"""


@pytest.fixture(autouse=True)
def _users_files(here, monkeypatch):
    monkeypatch.syspath_prepend(here)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("ACTIVATION", "ReLU")
    write("net.py", NET)
    write("net_parts.py", PARTS)
    write("a.txt", "some words " * 99)
    yield
    for name in ("net", "net_parts"):
        sys.modules.pop(name, None)


def edit(name, old, new):
    """As a new process would see it."""
    Path(name).write_text(Path(name).read_text().replace(old, new), newline="\r\n")
    for module in ("net", "net_parts"):
        sys.modules.pop(module, None)


def test_run_resumes_unless_its_model_or_corpus_is_visibly_another(capsys, monkeypatch):
    def said():
        return train(capsys, "--model net.py:build --data a.txt")[1]

    assert "Validation loss" in said()
    edits = {
        "net.py": ("nn.Sequential(", "torch.nn.Sequential(", "model's code"),
        "net_parts.py": ("0.1", "0.25", "model's code or layers"),
        "a.txt": ("words", "birds", "corpus has changed"),
    }
    for name, (old, new, message) in edits.items():
        edit(name, old, new)
        assert message in said()
        edit(name, new, old)
    assert "Taken to be unchanged since the stored run: net.py:build" in said()
    monkeypatch.setenv("ACTIVATION", "Tanh")
    assert "model's code or layers" in said()


def test_edited_model_gets_a_default_folder_of_its_own(capsys):
    assert train(capsys, "--model net.py:build", None)[0] == 0
    assert "Resuming" in train(capsys, "--model net.py:build", None)[1]
    edit("net_parts.py", "0.1", "0.25")
    status, said = train(capsys, "--model net.py:build", None)
    assert (status, "Resuming" in said) == (0, False)


def trials(folder="."):
    return {path: path.stat().st_mtime_ns for path in Path(folder).glob("**/trials/*.json")}


@pytest.mark.parametrize(
    ("flags", "out"), [("--model net.py:build", "o"), ("--loss net.py:loss", None)]
)
def test_sweep_of_own_code_keeps_its_trials_only_when_told_to(flags, out, capsys):
    assert sweep(capsys, flags, out)[0] == 0
    before = trials()
    status, said = sweep(capsys, flags, out)
    assert (status, "Give --resume" in said) == (2, True)
    edit("net.py", "import torch\n", "import torch  # edited\n")
    assert sweep(capsys, f"{flags} --resume", out)[0] == 0
    assert (len(before), trials()) == (2, before)


def test_larger_grid_borrows_trials_of_own_code_only_when_told_to(capsys):
    flags = "--model net.py:build --lrs 0.01"
    assert sweep(capsys, flags, None)[0] == 0
    status, said = sweep(capsys, f"{flags} 0.02", None)
    assert (status, "are taken from" in said) == (0, False)
    assert "are taken from" in sweep(capsys, f"{flags} 0.04 --resume", None)[1]


def test_edited_hugging_face_config_is_a_changed_model(capsys):
    config = hf("llama")(64).config.to_dict()
    for epsilon, expected in ((1e-6, 0), (1e-6, 0), (1e-3, 2)):
        write("config.json", json.dumps(config | {"rms_norm_eps": epsilon}))
        assert sweep(capsys, "--model hf:config.json --widths 64")[0] == expected


def test_model_file_that_another_module_hides_is_refused(capsys):
    write("random.py", NET)
    assert "has the same name" in train(capsys, "--model random.py:seed")[1]
