"""Hugging Face's `Trainer`, with muP's learning rates."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mupkit.engines import world
from mupkit.engines.deepspeed import start_deepspeed
from mupkit.engines.deepspeed_safety import (
    refuse_unsafe,
    refuse_unscaled_loss,
    require_own_optimizer,
)
from mupkit.errors import MupkitError, require
from mupkit.scaling.model import sharded_export
from mupkit.scaling.model.export import export_state_dict
from mupkit.scaling.model.save_pretrained import given_plain_weights
from mupkit.scaling.optim.clipping import refuse_own_clipping
from mupkit.scaling.optim.optimizers import make_optimizer
from mupkit.util.files import prepare_folder

_Trainer: Any = require("transformers", "hf").Trainer


class MupTrainer(_Trainer):
    """Train a patched model, with the base model's settings in `TrainingArguments`.

    Under DeepSpeed, `Trainer` silently discards `optimizers=`, so the optimizer is built here.

    Args:
        *args, **kwargs: As for `Trainer`.

    Raises:
        MupkitError: If `optim` has no rule, or DeepSpeed would build an optimizer of its own.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> from transformers import TrainingArguments
        >>> trainer = MupTrainer(mupkit.parametrize(build, 128, 32), TrainingArguments("out"))
        >>> max(group["width_mult"] for group in trainer.create_optimizer().param_groups)
        4.0
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unverified: Any = None
        if self.is_deepspeed_enabled:
            start_deepspeed()
            config = self.accelerator.state.deepspeed_plugin.deepspeed_config
            offload = config.get("zero_optimization", {}).get("offload_optimizer") or {}
            if "optimizer" in config or offload.get("device", "none") != "none":
                raise MupkitError(
                    "With an optimizer or optimizer offload in its DeepSpeed config, Trainer "
                    "builds another optimizer, without muP's scaling. Remove that section."
                )
            refuse_unsafe(config, None, pipeline=False)
            refuse_unscaled_loss(config)

    def create_optimizer(self, model: Any = None) -> Any:
        """Return the optimizer, which `make_optimizer` builds on the first call."""
        if self.optimizer is None:  # type: ignore[has-type]
            model, args = model or self.model, self.args
            name = args.optim.value
            if name not in ("adamw_torch", "adamw_torch_fused", "sgd"):
                raise MupkitError(f"MupTrainer takes optim='adamw_torch' or 'sgd', not {name!r}.")
            if name == "sgd" and args.max_grad_norm:
                refuse_own_clipping(model, "Trainer", "set max_grad_norm=0")
            decayed = set(self.get_decay_parameter_names(model))
            named = list(model.named_parameters())
            groups = [
                {
                    "params": [p for n, p in named if n in decayed],
                    "weight_decay": args.weight_decay,
                },
                {"params": [p for n, p in named if n not in decayed], "weight_decay": 0.0},
            ]
            adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
            kind, options = ("sgd", {}) if name == "sgd" else ("adamw", adam)
            self.optimizer = make_optimizer(
                model, kind, args.learning_rate, groups=groups, **options
            )
            self._unverified = self.optimizer
        return self.optimizer

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Take `Trainer`'s step. The first one verifies that DeepSpeed has kept the optimizer."""
        if self.is_deepspeed_enabled and self._unverified:
            require_own_optimizer(model, self._unverified)
        self._unverified = None
        return super().training_step(model, *args, **kwargs)

    def _save_streamed(self, output_dir: str | None) -> None:
        with TemporaryDirectory(dir=prepare_folder(output_dir or self.args.output_dir)) as scratch:
            read = sharded_export.stream(self.model, Path(scratch))
            with world.working_apart(), given_plain_weights(self.model):
                if read:
                    self._save(output_dir, state_dict=read())

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a plain model. Checkpoints keep the patched weights, which a resume loads."""
        if _internal_call and output_dir:
            super().save_model(output_dir, _internal_call)
            return
        if sharded_export.is_sharded(self.model):
            self._save_streamed(output_dir)
        else:
            with given_plain_weights(self.model):
                self._save(output_dir, state_dict=export_state_dict(self.model))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub()
