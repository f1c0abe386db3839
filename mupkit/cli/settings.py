"""Lay a command's flags over its config files."""

import hashlib
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from mupkit import files
from mupkit.data.corpus import Corpus
from mupkit.data.text import stated_vocabulary
from mupkit.errors import MupkitError
from mupkit.neox.config import Config, read_config
from mupkit.yaml_file import read_mapping

_KEYS = {
    "model": "mupkit_model",
    "base_width": "mup_base_width",
    "base_depth": "mup_base_depth",
    "grow": "mup_grow",
    "vocab_size": "padded_vocab_size",
    "layers": "num_layers",
    "data": "data_path",
    "tokenizer": "mupkit_tokenizer",
    "batch_size": "train_batch_size",
    "seq_length": "seq_length",
    "seed": "seed",
    "save_every": "checkpoint_factor",
}


def with_values(config: Config, **values: Any) -> Config:
    return replace(config, values=config.values | values)


def _deepspeed_path(args: Namespace) -> str | None:
    given = (vars(args).get(flag) for flag in ("deepspeed_config", "deepspeed"))
    return next((path for path in given if isinstance(path, str)), None)


def deepspeed_file(args: Namespace) -> dict[str, Any]:
    path = _deepspeed_path(args)
    return _without_auto(read_mapping(path)) if path else {}


def _without_auto(section: dict[str, Any]) -> dict[str, Any]:
    """Files written for Hugging Face's Trainer leave values as "auto"."""
    kept = {key: value for key, value in section.items() if value != "auto"}
    return {k: _without_auto(v) if isinstance(v, dict) else v for k, v in kept.items()}


def _with_deepspeed_optimizer(config: Config, args: Namespace) -> Config:
    section = deepspeed_file(args).get("optimizer")
    if section is None:
        return config
    sources = config.sources | {"optimizer": str(_deepspeed_path(args))}
    config = replace(with_values(config, optimizer=section), sources=sources)
    optimizer = config.training.optimizer
    if optimizer.type == "adam" and section.get("params", {}).get("adam_w_mode") is False:
        config = with_values(config, optimizer=section | {"type": "adam_l2"})
    # mupkit's default decay is NeoX's, and DeepSpeed's is none.
    return replace(config, values={"weight_decay": 0.0} | config.values)


def load_settings(args: Namespace, *, keep_rate: bool = True) -> Config:
    """Without `keep_rate`, the config's rate, which is meant for a long run, is dropped."""
    config, flags = _with_deepspeed_optimizer(read_config(args.config), args), vars(args)
    if not (args.model or config.training.mupkit_model):
        config = config.with_default_model()
    values = {key: flags[flag] for flag, key in _KEYS.items() if flags.get(flag) is not None}
    optimizer = config.training.optimizer.model_dump(mode="json", exclude_none=True)
    if args.optimizer and ":" not in args.optimizer:
        optimizer["type"] = "adam_l2" if args.optimizer == "adam" else args.optimizer
        if args.optimizer == "adam":
            values["weight_decay"] = 0.0  # L2 decay does not transfer
    elif args.optimizer and "as_is" not in flags:
        raise MupkitError(f"{args.command} takes --optimizer adamw, adam, sgd or muon.")
    if args.lr or not keep_rate:
        optimizer["params"]["lr"] = args.lr
    return with_values(config, **values, optimizer=optimizer)


def vocabulary(config: Config, corpus: Corpus | None) -> int:
    """The config's, or else the tokenizer's, padded as GPT-NeoX pads it."""
    if stated := config.values.get("padded_vocab_size"):
        return int(stated)
    size = (corpus and corpus.vocab_size) or stated_vocabulary(config.training.vocab_file)
    size = size or (corpus.largest_sampled_token() + 1 if corpus else 256)
    multiple = config.training.make_vocab_size_divisible_by
    return -(-size // multiple) * multiple


def output_folder(args: Namespace, settings: Any = None) -> Path:
    """By default, a run that can resume gets a folder of its own, named by its settings."""
    digest = f"-{hashlib.sha256(files.to_json(settings)).hexdigest()[:8]}" if settings else ""
    return files.prepare_folder(args.out or Path("plots", "runs", args.command + digest))
