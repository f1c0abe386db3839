"""Keep a model's own `save_pretrained` from silently dropping the multipliers."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.errors import MupkitWarning
from mupkit.scaling.model.export import export_state_dict, plain_weights
from mupkit.scaling.model.patch import patched_root, plan_of
from mupkit.trace.comparison import borrowed
from mupkit.util.files import PathLike

PLAN_FILE = "mupkit_plan.json"


@dataclass
class SavePretrained:
    """Stands in for the method of `module`, which is `root` or the part of it at `prefix`."""

    root: nn.Module
    module: Any
    prefix: str
    given_plain: bool = False

    def __call__(self, save_directory: PathLike, *args: Any, **kwargs: Any) -> Any:
        plan_file = Path(save_directory) / PLAN_FILE
        # `Trainer` passes `state_dict` for checkpoints, which it loads back into the patched model.
        plain = self.given_plain or "state_dict" not in kwargs
        save = type(self.module).save_pretrained
        if "state_dict" not in (*kwargs, *inspect.signature(save).parameters):
            # diffusers would take the keyword, and write the model's own weights all the same.
            with borrowed(self.root, plain_weights(self.root)):
                return save(self.module, save_directory, *args, **kwargs)
        if "state_dict" not in kwargs:
            folded = export_state_dict(self.root).items()
            kwargs["state_dict"] = {
                key.removeprefix(self.prefix): v for key, v in folded if key.startswith(self.prefix)
            }
        if not plain:
            warnings.warn(
                "save_pretrained(state_dict=...) saves weights as given. Unless they came from "
                "mupkit.export_state_dict, from_pretrained gives other logits until "
                f"mupkit.apply_plan is called with {PLAN_FILE}. For a plain model, call "
                "save_pretrained(folder).",
                MupkitWarning,
                stacklevel=2,
            )
        writes = kwargs.get("is_main_process", True)
        if writes and not plain:
            plan_of(self.root).save(plan_file)
        result = save(self.module, save_directory, *args, **kwargs)
        if writes and plain:
            plan_file.unlink(missing_ok=True)  # an earlier save's plan would scale these twice
        return result


def guard_save_pretrained(model: nn.Module) -> None:
    if not plan_of(model).in_forward:
        return
    for name, module in model.named_modules():
        if hasattr(type(module), "save_pretrained"):
            prefix = f"{name}." if name else ""
            vars(module)["save_pretrained"] = SavePretrained(model, module, prefix)


@contextmanager
def given_plain_weights(model: nn.Module) -> Iterator[None]:
    """Tell `save_pretrained`, for the block, that its `state_dict` is an exported one."""
    guard = vars(patched_root(model)).get("save_pretrained", SavePretrained(model, model, ""))
    guard.given_plain = True
    try:
        yield
    finally:
        guard.given_plain = False
