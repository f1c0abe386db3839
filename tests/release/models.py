"""What the stored fixtures were made from. Pickles name these classes, so they stay here."""

import shlex
from pathlib import Path

import torch
from torch import nn

import mupkit
from mupkit.neox.resize import NeoXBuilder
from mupkit.neox.settings import Architecture

TOKENS = torch.arange(24).view(2, 12) * 7 % 16
_COMMON = "--config tiny.yml --data corpus.txt --batch-size 2 --seq-length 8"
RUNS = {
    "mup": shlex.split(f"train {_COMMON} --base-width 4 --steps 60 --save-every 10"),
    "sp": shlex.split(
        f"train {_COMMON} --parametrization sp --optimizer muon --steps 60 --save-every 10"
    ),
    "hf": shlex.split(
        "train --model hf:llama.json --data corpus.txt --batch-size 2 --seq-length 8 "
        "--base-width 8 --steps 60 --save-every 10"
    ),
}
SWEEP = shlex.split(f"sweep {_COMMON} --widths 4 8 --lrs 0.01 0.04 --steps 40 --target-width 16")
PLAN_OPTIONS = {
    "depth": 2,
    "base_depth": 1,
    "depth_alpha": 0.5,
    "embedding_mult": 3.0,
    "init_scale": 2.0,
}
OPTIMIZERS = {
    "adamw": ("adamw", {}),
    "sgd": ("sgd", {"momentum": 0.9}),
    "muon": ("muon", {}),
    "muon matched to adamw": ("muon", {"adjust_lr_fn": "match_rms_adamw"}),
}

decoder = NeoXBuilder(
    Architecture(
        num_layers=1, hidden_size=8, num_attention_heads=2, padded_vocab_size=16, seq_length=12
    ),
    heads=2,
)


class Encoder(nn.Module):
    """Its attention takes a multiplier on parameters, and it saves as Hugging Face's models do."""

    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(16, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, width, 0.0, batch_first=True)
        self.head = nn.Linear(width, 16)

    def forward(self, tokens):
        return self.head(self.layer(self.embed(tokens)))

    def save_pretrained(self, folder, state_dict):
        torch.save(state_dict, Path(folder) / "weights.pt")


def step(model, optimizer):
    """Take one step, and return the logits that follow it."""
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(TOKENS).flatten(0, 1), TOKENS.flatten()).backward()
    optimizer.step()
    return model(TOKENS).detach()


def group_settings(model):
    """By optimizer and parameter: the learning rate, the decay and eps."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    settings = {}
    for label, (optimizer, options) in OPTIMIZERS.items():
        for group in mupkit.param_groups(model, optimizer, 0.01, weight_decay=0.1, **options):
            for parameter in group["params"]:
                values = [group["lr"], group["weight_decay"], group.get("eps", 0.0)]
                settings[f"{label}: {names[id(parameter)]}"] = values
    return settings
