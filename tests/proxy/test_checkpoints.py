import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from mupkit.cli.main import main
from tests.cli.helpers import contents, run
from tests.helpers import distance, every
from tests.proxy.helpers import SMALL, sweep, train, until_killed, write

pytestmark = pytest.mark.usefixtures("here")


class Poisoned(nn.Sequential):
    """From its fourth step, a token that no batch holds gets a gradient that is not a number."""

    steps = 0

    def forward(self, tokens):
        self.steps += self.training and torch.is_grad_enabled()
        unused = self[0].weight[255] * 0
        poison = unused.sqrt().sum() if self.training and self.steps >= 4 else 0
        return super().forward(tokens) + poison


def poisoned(width):
    return Poisoned(nn.Embedding(256, width), nn.Linear(width, width), nn.Linear(width, 256))


@pytest.mark.parametrize(
    "name",
    [
        "step-4/w.pt",
        "step-4",
        "model.pt",
        "metrics.jsonl",
        "checkpoint.json",
        "huggingface/config.json",
    ],
)
def test_strangers_file_in_the_way_is_refused_before_any_work(here, capsys, name):
    write(f"o/{name}", "mine")
    status, said = train(capsys)
    assert (status, name in said) == (2, True)
    assert contents(here / "o") == {name: b"mine"}


def test_strangers_files_beside_the_run_outlast_it(here, capsys):
    write("c.yml", "lr_decay_style: constant")
    mine = ["step-500/w.pt", "huggingface/README.md"]
    for name in mine:
        write(f"o/{name}", "mine")
    assert train(capsys, "--config c.yml")[0] == 0
    mine += ["step-4/notes.txt", "huggingface/tokenizer.json"]
    for name in mine:
        write(f"o/{name}", "mine")
    status, said = train(capsys, "--config c.yml --steps 6")
    assert (status, "tokenizer that was put there is kept" in said) == (0, True)
    after = contents(here / "o")
    assert {after[name] for name in mine} == {b"mine"}
    assert "step-4/state.pt" not in after


def test_folder_is_locked_while_a_run_lives_and_free_once_it_is_killed(capsys):
    line = f"train --width 16 {SMALL} --steps 1000000 --save-every 1000000 --out o"
    with until_killed(main, line.split()) as job:
        while not Path("o/metrics.jsonl").exists() and job.is_alive():
            time.sleep(0.05)
        refusals = [train(capsys), sweep(capsys)]
    assert [(status, "in use" in said) for status, said in refusals] == [(2, True)] * 2
    assert train(capsys)[0] == 0


def test_non_finite_weights_behind_a_finite_loss_are_never_kept(here, capsys):
    write("c.yml", "gradient_clipping: 0")
    flags = f"--config c.yml --model {__name__}:poisoned"
    status, said = train(capsys, f"{flags} --save-every 2")
    assert (status, "step 2 is kept" in said) == (1, True)
    assert "null" not in Path("o/metrics.jsonl").read_text()
    assert [name for name in contents(here / "o") if name.endswith(".pt")] == ["step-2/state.pt"]
    assert "no settings trained without diverging" in sweep(capsys, f"{flags} --steps 4", "s")[1]


def test_damage_is_reported(here, capsys):
    assert train(capsys)[0] == 0
    log, state = Path("o/metrics.jsonl"), Path("o/step-4/state.pt")
    log.write_bytes(log.read_bytes()[:100])
    status, said = train(capsys)
    assert (status, "metrics.jsonl is cut off" in said) == (0, True)
    with open(state, "rb+") as file:
        file.seek(8192)
        file.write(bytes(512))
    status, said = train(capsys)
    assert (status, "state.pt does not match its checksum" in said) == (2, True)
    Path("o/checkpoint.json").unlink()
    before = contents(here / "o")
    assert "checkpoint.json is gone" in train(capsys)[1]
    assert contents(here / "o") == before


def test_copy_of_a_run_without_its_record_resumes(capsys):
    assert train(capsys)[0] == 0
    shutil.copytree("o", "copy", ignore=shutil.ignore_patterns("mupkit_files.json"))
    status, said = train(capsys, out="copy")
    assert (status, "Resuming after step 4" in said) == (0, True)


def test_longer_run_on_the_same_schedule_equals_one_that_never_stopped(capsys):
    line = f"train --width 16 {SMALL} --config c.yml --out".split()
    for out, steps in (("o", 4), ("o", 8), ("whole", 8)):
        write("c.yml", f"{{train_iters: {steps}, lr_decay_iters: 10, warmup: 0.2}}")
        assert run(capsys, *line, out)[0] == 0
    assert distance(torch.load("o/model.pt"), torch.load("whole/model.pt")) == 0
    assert len(Path("o/metrics.jsonl").read_text().splitlines()) == 8


def test_run_is_extended_only_where_its_past_steps_stay_true(capsys):
    assert train(capsys)[0] == 0
    status, said = train(capsys, "--steps 8")
    assert (status, "linear schedule of 4 steps" in said) == (2, True)
    write("c.yml", "{lr_decay_style: constant, warmup: 0.5}")
    assert train(capsys, "--config c.yml", "flat")[0] == 0
    status, said = train(capsys, "--config c.yml --steps 12", "flat")
    assert (status, "warm-up stays" in said, "after step 4" in said) == (0, True, True)
    assert "has taken 12 steps" in train(capsys, "--config c.yml", "flat")[1]


@pytest.mark.parametrize(
    "model", every(2, ["", "--model hf:llama --layers 1", "--model hf:gpt2 --layers 1"])
)
def test_export_of_a_byte_level_model_tokenizes_as_training_did(capsys, model):
    assert train(capsys, f"{model} --width 64 --steps 1")[0] == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("o/huggingface")
    text = " Déjà vu ,\t\N{GRINNING FACE}\n\n  <|endoftext|> 漢"
    ids = tokenizer(text)["input_ids"]
    assert ids == list(text.encode())
    assert tokenizer.decode(ids) == text
