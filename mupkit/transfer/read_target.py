"""Read a target: a Hugging Face config here, and GPT-NeoX's files through `neox_target`."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mupkit.adapters.huggingface import config_file
from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.proxy.models import load_model
from mupkit.transfer.model_description import ModelDescription
from mupkit.transfer.neox_target import read_neox_target
from mupkit.transfer.target import CLIPPED_SGD, ConfigFiles, Target, TargetFlags, agreed
from mupkit.tuning.batch_rules import Values
from mupkit.util import files
from mupkit.util.files import PathLike
from mupkit.util.yaml_file import MAX_CHARACTERS, read_mapping

_TRAINING_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
}
"""By setting, its keyword in `TrainingArguments`."""


@dataclass(frozen=True)
class _Piped:
    """The copy of a pipe, which can be read only once. Messages show the pipe's own name."""

    name: str
    copy: Path

    def __fspath__(self) -> str:
        return str(self.copy)

    def __str__(self) -> str:
        return self.name


def _rereadable(name: str, copy: Path, encoding: str | None) -> PathLike:
    """Return `name`, or a copy if it is a pipe."""
    if not Path(name).exists() or Path(name).is_file() or Path(name).is_dir():
        return name
    copy.write_text(files.read_text(name, encoding, limit=MAX_CHARACTERS), encoding="utf-8")
    return _Piped(name, copy)


def _huggingface_name(path: PathLike, encoding: str | None) -> str | None:
    """Return the name under which Hugging Face finds this config, or None if it is NeoX's."""
    if str(path).startswith("hf:") and not os.path.exists(path):
        return str(path).removeprefix("hf:")
    if os.path.isdir(path) or "model_type" in read_mapping(path, encoding=encoding):
        # With a folder in front, a name such as "llama" is not taken for a model type.
        return os.path.join(os.curdir, path)
    return None


@dataclass(frozen=True, kw_only=True)
class HuggingFaceTarget(Target):
    """A Hugging Face config. It has no training settings, so those get their own file."""

    text: str

    def write(self, values: Values, optimizer: str) -> ConfigFiles:
        arguments: dict[str, Any] = {"optim": "sgd" if optimizer == "sgd" else "adamw_torch"}
        arguments |= {
            key: values[name] for name, key in _TRAINING_ARGUMENTS.items() if name in values
        }
        warnings = []
        if optimizer == "sgd":
            arguments["max_grad_norm"] = 0.0
            warnings.append(f"max_grad_norm is 0: {CLIPPED_SGD}.")
        if optimizer == "muon":
            warnings.append("Trainer has no Muon. Give it that of mup_setup.make_optimizer.")
        text = files.to_json(arguments, indent=2).decode()
        return ConfigFiles({"config.json": self.text, "training_args.json": text}, [], warnings)


def _read_huggingface(name: str, given: TargetFlags) -> Target:
    if given.data_parallel:
        raise MupkitError(
            "A Hugging Face config has no micro-batch for --data-parallel to multiply. Give "
            "--batch-size, over all ranks."
        )
    model = ModelDescription.of(load_model(RunConfig(mupkit_model=f"hf:{name}"), None))
    config: Any = model.builder.config
    agreed("--vocab-size", given.vocab_size, config.vocab_size, "the config")
    path = config_file(name)
    text = files.read_text(path) if path else config.to_json_string()
    return HuggingFaceTarget(model=model, size=given.size, text=text)


def read_target(names: Sequence[str], given: TargetFlags, encoding: str | None = None) -> Target:
    """Return the target that `--config` names."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [_rereadable(n, Path(folder, f"{i}.json"), encoding) for i, n in enumerate(names)]
        found = [name for path in paths if (name := _huggingface_name(path, encoding))]
        if not found:
            return read_neox_target(paths, given, encoding)
        if len(paths) > 1:
            raise MupkitError(f"{found[0]} is a Hugging Face config, and merges with no other.")
        return _read_huggingface(found[0], given)
