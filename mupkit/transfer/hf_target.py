"""A Hugging Face config as a target. It has no training settings, so those get their own file."""

from dataclasses import dataclass
from typing import Any

from mupkit.adapters.huggingface import config_file
from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.proxy.models import load_model
from mupkit.transfer.architecture import Described
from mupkit.transfer.target import CLIPPED_SGD, Given, Target, Written, agreed
from mupkit.tuning.batch_rules import Values
from mupkit.util import files

_ARGUMENTS = {
    "lr": "learning_rate",
    "weight_decay": "weight_decay",
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
}


@dataclass(frozen=True, kw_only=True)
class HuggingFaceTarget(Target):
    text: str

    def write(self, values: Values, optimizer: str) -> Written:
        arguments: dict[str, Any] = {"optim": "sgd" if optimizer == "sgd" else "adamw_torch"}
        arguments |= {key: values[name] for name, key in _ARGUMENTS.items() if name in values}
        warnings = []
        if optimizer == "sgd":
            arguments["max_grad_norm"] = 0.0
            warnings.append(f"max_grad_norm is 0: {CLIPPED_SGD}.")
        text = files.to_json(arguments, indent=2).decode()
        return Written({"config.json": self.text, "training_args.json": text}, [], warnings)


def read_huggingface(name: str, given: Given) -> Target:
    if given.data_parallel:
        raise MupkitError(
            "A Hugging Face config has no micro-batch for --data-parallel to multiply. Give "
            "--batch-size, over all ranks."
        )
    model = Described.of(load_model(RunConfig(mupkit_model=f"hf:{name}"), None))
    config: Any = model.builder.config
    agreed("--vocab-size", given.vocab_size, config.vocab_size, "the config")
    text = files.read_text(path) if (path := config_file(name)) else config.to_json_string()
    return HuggingFaceTarget(model=model, size=given.size, text=text)
