"""The maximal update parametrization (muP): apply it, check it, and transfer settings with it."""

import importlib
from typing import TYPE_CHECKING, Any

from mupkit.errors import MupkitError, MupkitWarning
from mupkit.util import migrations
from mupkit.version import __version__ as __version__

if TYPE_CHECKING:
    from mupkit.adapters.deepspeed import deepspeed_initialize as deepspeed_initialize
    from mupkit.adapters.safetensors import export_safetensors as export_safetensors
    from mupkit.check.api import coord_check as coord_check
    from mupkit.check.doctor import doctor as doctor
    from mupkit.check.findings import Finding as Finding
    from mupkit.check.report import Report as Report
    from mupkit.check.watch.api import observe as observe
    from mupkit.scaling.model.export import export_state_dict as export_state_dict
    from mupkit.scaling.model.guarding import guard as guard
    from mupkit.scaling.model.parametrize import apply_plan as apply_plan
    from mupkit.scaling.model.parametrize import parametrize as parametrize
    from mupkit.scaling.model.parametrize import rescale_init as rescale_init
    from mupkit.scaling.model.patch import plan_of as plan_of
    from mupkit.scaling.optim.clipping import clip_grad_norm_ as clip_grad_norm_
    from mupkit.scaling.optim.groups import param_groups as param_groups
    from mupkit.scaling.optim.optimizers import make_optimizer as make_optimizer
    from mupkit.scaling.plan import Plan as Plan
    from mupkit.tuning.fitting.forecast import Forecast as Forecast
    from mupkit.tuning.function_sweep import sweep as sweep
    from mupkit.tuning.result import Fit as Fit
    from mupkit.tuning.sweep_result import SweepResult as SweepResult
    from mupkit.tuning.table_fit import fit as fit

# Loaded on first use, so that `mupkit --help` does not wait for torch.
_HOMES = {
    "Finding": "check.findings",
    "Fit": "tuning.result",
    "Forecast": "tuning.fitting.forecast",
    "Plan": "scaling.plan",
    "Report": "check.report",
    "SweepResult": "tuning.sweep_result",
    "apply_plan": "scaling.model.parametrize",
    "clip_grad_norm_": "scaling.optim.clipping",
    "coord_check": "check.api",
    "deepspeed_initialize": "adapters.deepspeed",
    "doctor": "check.doctor",
    "export_safetensors": "adapters.safetensors",
    "export_state_dict": "scaling.model.export",
    "fit": "tuning.table_fit",
    "guard": "scaling.model.guarding",
    "make_optimizer": "scaling.optim.optimizers",
    "observe": "check.watch.api",
    "param_groups": "scaling.optim.groups",
    "parametrize": "scaling.model.parametrize",
    "plan_of": "scaling.model.patch",
    "rescale_init": "scaling.model.parametrize",
    "sweep": "tuning.function_sweep",
}
__all__ = ["MupkitError", "MupkitWarning", *_HOMES]

migrations.register_pickled_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mupkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mupkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
