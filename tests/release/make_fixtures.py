"""Write a release's fixtures: `python -m tests.release.make_fixtures FOLDER`.

Run it once, with that release installed. A later mupkit would write its own formats instead.
"""

import contextlib
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import torch

import mupkit
from mupkit.cli.main import main
from tests.release import models, surface

CONFIG = """num_layers: 1
hidden_size: 8
num_attention_heads: 2
pos_emb: rotary
padded_vocab_size: 128
eval_iters: 2
mup_output_temp: 2
"""
# The release rounded this MLP's size, and gave the heads half of this size.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 21,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 16,
}
RUNS = Path("plots/runs")


def _kill_when(args, ready):
    """Run a command in its default folder, kill it midway, and return that folder."""
    with subprocess.Popen([sys.executable, "-m", "mupkit", *args]) as job:
        while not ready():
            assert job.poll() is None
        job.kill()
    (folder,) = RUNS.iterdir()
    return Path(shutil.move(folder, "."))


def _commands():
    expected = {}
    for name, args in models.RUNS.items():
        killed = _kill_when(args, lambda: any(RUNS.glob("*/checkpoint.json")))
        assert main([*args, "--out", "plots/whole"]) == 0
        metrics = pd.read_json("plots/whole/metrics.jsonl", lines=True)
        expected[name] = {"folder": killed.name, "val_loss": metrics["val_loss"].iloc[-1]}
        shutil.rmtree("plots")
    killed = _kill_when(models.SWEEP, lambda: len(list(RUNS.glob("*/trials/[!.]*"))) >= 4)
    assert main([*models.SWEEP, "--out", "plots/whole"]) == 0
    losses = list(pd.read_csv("plots/whole/trials.csv")["loss"])
    expected["sweep"] = {"folder": killed.name, "losses": losses}
    shutil.copy("plots/whole/target.yml", ".")
    assert main(["train", "--config", "target.yml", "--out", "plots/target"]) == 0
    metrics = pd.read_json("plots/target/metrics.jsonl", lines=True)
    expected["target"] = metrics["val_loss"].iloc[-1]
    shutil.rmtree("plots")
    check = "check --config tiny.yml --widths 16 64 --seeds 1 --steps 2 --out report"
    main(check.split())
    Path("report/coord_check.png").unlink()
    return expected


def _objects():
    torch.manual_seed(0)
    decoder = mupkit.parametrize(models.decoder, 8, 4, **models.PLAN_OPTIONS)
    plan = mupkit.plan_of(decoder)
    plan.save("plan.json")
    expected = {
        "groups": models.group_settings(decoder),
        "factors": {
            name: [plan.factor(name, quantity) for quantity in ("adam", "sgd", "eps")]
            for name in plan.tensors
        },
    }
    with torch.device("meta"):
        hollow = mupkit.parametrize(models.Encoder, 8, 4)
    Path("meta.pickle").write_bytes(pickle.dumps(hollow))
    encoder = mupkit.parametrize(models.Encoder, 8, 4, output_mult=2.0)
    for name, model, kind in (("decoder", decoder, "adamw"), ("encoder", encoder, "muon")):
        optimizer = mupkit.make_optimizer(model, kind, 0.05)
        logits = models.step(model, optimizer)
        optimizer.zero_grad()
        torch.save((model, optimizer), f"{name}.pt")
        torch.save((logits, models.step(model, optimizer)), f"{name}_logits.pt")
    return expected


def _write(path, content):
    """One entry a line, so that a reader can find one."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    with contextlib.chdir(sys.argv[1]):
        Path("tiny.yml").write_text(CONFIG)
        _write("llama.json", LLAMA)
        Path("corpus.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(60)))
        _write("expected.json", _commands() | _objects())
        paths = [name for path in surface.PUBLIC for name in (path, *surface.members(path))]
        _write("signatures.json", {path: surface.parameters(path) for path in paths})
        _write("flags.json", surface.flags())
