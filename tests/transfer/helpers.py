import importlib.util
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import torch

from mupkit.cli.main import main
from mupkit.engines import Engine
from mupkit.engines.batches import logits_of
from mupkit.proxy.config import read_config
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.schedule import learning_rate
from mupkit.proxy.train import Trainer
from mupkit.proxy.training_data import load_training_data
from mupkit.tuning.tuned import Tuned
from tests.helpers import TOKENS

BASE, STEPS, SEED = 16, 3, 5
SETTINGS = {
    "lr": 0.01, "weight_decay": 0.3, "init_scale": 2.0, "embedding_mult": 3.0,
    "attention_mult": 1.5, "output_mult": 2.5,
}  # fmt: skip
# An eps near the gradients' size, so that its factor shows in the steps.
TRAINING = {
    "optimizer": {"type": "Adam", "params": {"lr": 0.001, "betas": [0.8, 0.9], "eps": 0.0001}},
    "gradient_clipping": 0,
    "train_iters": STEPS,
    "train_batch_size": 4,
    "seq_length": 16,
    "warmup": 0,
}
NEOX = TRAINING | {
    "num_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "pos_emb": "rotary",
    "no_weight_tying": True, "init_method": "small_init", "output_layer_init_method": "wang_init",
}  # fmt: skip


def write(path, values):
    Path(path).write_text(json.dumps(values, indent=2))
    return Path(path)


def swept(path, **changes):
    """What a one-layer sweep of this config hands over."""
    config = read_config([path])
    proxy = config.model_dump(mode="json")
    if not config.mupkit_model:
        proxy |= config.architecture.model_dump(mode="json") | {"num_layers": 1}
    sizes = {"base_width": BASE, "base_depth": 1, "batch_size": 4, "seq_length": 16, "steps": STEPS}
    return Tuned(**{"settings": SETTINGS, "proxy": proxy} | sizes | changes)


class Result(NamedTuple):
    status: int
    text: str
    out: Path

    @property
    def warnings(self):
        return "\n".join(line for line in self.text.splitlines() if line.startswith("warning"))

    def setup(self):
        assert self.status == 0, self.text
        return load_setup(self.out)


def load_setup(folder):
    spec = importlib.util.spec_from_file_location("mup_setup", Path(folder, "mup_setup.py"))
    sys.modules["mup_setup"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def transfer(folder, tuned, *args):
    """`args` are the configs, and then any flags."""
    if tuned:
        tuned.save(folder / "sweep" / "tuned.json")
    words = ["transfer", "--tuned", folder / "sweep", "--out", folder / "out", "--config", *args]
    with redirect_stdout(text := io.StringIO()), redirect_stderr(text):
        status = main([*map(str, words)])
    return Result(status, text.getvalue(), folder / "out")


@torch.no_grad()
def logits(model):
    return logits_of(model.eval()(TOKENS))


class Reference:
    """`mupkit train` on a config with the tuned settings, and its multipliers left unfolded."""

    def __init__(self, path, **changes):
        constants = {
            "weight_decay": SETTINGS["weight_decay"],
            "mup_init_scale": SETTINGS["init_scale"],
            "mup_embedding_mult": SETTINGS["embedding_mult"],
            "mup_attn_temp": 1 / SETTINGS["attention_mult"],
            "mup_output_temp": 1 / SETTINGS["output_mult"],
        }
        config = read_config([path]).with_lr(SETTINGS["lr"]).updated(**constants | changes)
        data = load_training_data(config, BASE, 4)
        self.spec, recipe = data.model, Recipe(data.model, data.config, BASE, 1)
        trainer = Trainer(recipe, data, Engine(), self.spec.width, None, True, SEED)
        self.batches = [data.batches(SEED, step) for step in range(STEPS)]
        self.lrs = [learning_rate(config, step) for step in range(STEPS)]
        with trainer.started() as session:
            self.start = logits(session.model)
            session.model.train()
            for step in range(STEPS):
                trainer.step(session, step)
            self.end = logits(session.model)

    def plain(self):
        torch.manual_seed(SEED)
        return self.spec.at(self.spec.width).train()

    def miss(self, model):
        """The distance from the reference's logits, over the distance that those moved."""
        return float((logits(model) - self.end).norm() / (self.end - self.start).norm())
