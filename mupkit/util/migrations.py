"""Bring what earlier releases stored up to date. Elsewhere, a later field is merely optional.

This is imported with the package, so it loads nothing heavy. Like a pickle, it names classes in
text, and looks them up when they are needed.
"""

import hashlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from mupkit.util import redaction

Stored = dict[str, Any]

# Training runs and sweeps

_ADDED_SETTINGS = {
    "mup_fold": False,
    "mup_embedding_lr_exponent": 0.0,
    "mupkit_loss": None,
    "mupkit_optimizer": None,
}
"""What a run had that was stored before these settings came."""
_STATE_FILES = ("state.pt", "state/*", "zero_to_fp32.py", "*.distcp", ".metadata")
"""What one process, DeepSpeed and PyTorch's distributed checkpoints write."""
_FIRST_SWEEP_FILES = ("trials.csv", "sweep.png", "summary.json", "target.yml")


def _upgrade_optimizer_section(section: Stored) -> Stored:
    params = dict(section["params"])
    for key in ("adam_lr", "adam_weight_decay"):
        params.setdefault(key, None)
    section = section | {"params": params}
    if section["type"] == "cpu_torch_adam":  # version 1 gave it L2 decay
        section["type"] = "adam_l2"
    return section


def _upgrade_trainer_settings(stored: Stored) -> Stored:
    """Return the settings of a run or a sweep on mupkit's trainer, as they are stored today."""
    settings: Stored = _ADDED_SETTINGS | redaction.without_urls(stored)
    model = settings.get("mupkit_model")
    is_hugging_face = bool(model and model.startswith("hf:"))
    if "optimizer" in settings:
        settings["optimizer"] = _upgrade_optimizer_section(settings["optimizer"])
    if not model:
        settings.setdefault("use_qk_layernorm", False)
    # Version 1 rounded a Hugging Face config's sizes.
    settings.setdefault("rounded_sizes", is_hugging_face)
    # Before folding was the default, nothing said whether the user had chosen the form.
    if settings.get("form_is_chosen") is None:
        settings["keeps_form"] = True
    # These checksums of the user's code can no longer be computed.
    settings.pop("code_checksum", None)
    if not is_hugging_face:
        settings["model_checksum"] = None
    return settings


def _upgrade_checkpoint(content: Stored, version: int) -> Stored:
    return content | {"settings": _upgrade_trainer_settings(content["settings"])}


def unrecorded_state_files(step: int) -> list[str]:
    """Return the patterns of a step's state, for a run that has no record, as version 1 has not."""
    return [f"step-{step}/{pattern}" for pattern in _STATE_FILES]


def _first_trial_keys(settings: Stored) -> list[str]:
    """Return the names that version 1 gave the trials of a sweep."""
    depths = settings.get("depths") or [None]
    grid = product(("mup", "sp"), settings.get("widths", ()), depths, settings.get("lrs", ()))
    keys = []
    for point, seed in product(grid, range(settings.get("seeds", 1))):
        facts = " ".join(map(str, (*point, seed)))
        keys.append(hashlib.sha256(facts.encode()).hexdigest()[:16])
    return keys + [f"search-{number}" for number in range(settings.get("search", 0))]


def _upgrade_sweep(content: Stored, version: int) -> Stored:
    if content["settings"].keys() & {"function", "command"}:
        return content
    settings = _upgrade_trainer_settings(content["settings"])
    settings.setdefault("trial_precision", "fp32")
    content = content | {"settings": settings}
    if version == 1:  # its trials carry no mark
        mark = hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
        content |= {"mark": mark, "unmarked": _first_trial_keys(settings)}
    return content


def unrecorded_sweep_files(content: Stored, folder: Path) -> list[str]:
    """Return the results that version 1 wrote, and put on no record, once a sweep had finished.

    `content` is the folder's `sweep.json` as it is on disk.
    """
    if content["version"] != 1:
        return []
    keys = _first_trial_keys(content["settings"])
    if not all((folder / "trials" / f"{key}.json").exists() for key in keys):
        return []
    return [name for name in _FIRST_SWEEP_FILES if (folder / name).is_file()]


# Versioned JSON files


def _upgrade_script_runs(content: Stored, version: int) -> Stored:
    """Drop what version 1 stored to guess whether a script had changed."""
    if version > 1:
        return content
    runs = content.get("runs", {})
    kept = ("request", "checksum")
    return {"runs": {name: {key: run[key] for key in kept} for name, run in runs.items()}}


def _upgrade_record(content: Stored, version: int) -> Stored:
    """Mark the steps like Dion's, whose rank version 1 did not read."""
    if version > 1 or not content.get("behaviours"):
        return content
    behaviours = {
        name: behaviour | {"rank_unread": behaviour.get("iterates", False)}
        for name, behaviour in content["behaviours"].items()
    }
    return content | {"behaviours": behaviours}


_UPGRADES: dict[str, Callable[[Stored, int], Stored]] = {
    "checkpoint": _upgrade_checkpoint,
    "record": _upgrade_record,
    "script-runs": _upgrade_script_runs,
    "sweep": _upgrade_sweep,
}
"""By format. Each takes today's form too, since a format may gain keys within a version."""


def upgrade(format: str, version: int, content: Stored) -> Stored:
    """Return a file's content, less its `format` and `version`, in today's form."""
    if format not in _UPGRADES:
        return content
    try:
        return _UPGRADES[format](content, version)
    except (AttributeError, KeyError, TypeError):
        return content  # damaged: the validation that follows names the key


# Configs


def upgrade_config(values: Stored) -> Stored:
    """Return a config's values, with what a `target.yml` meant by the keys that it lacks."""
    if "mupkit_version" not in values:
        return values
    values = dict(values)
    if values.get("mup_fold") is None:  # hooks were the default
        values["mup_fold"] = False
    if "mup_base_width" in values and not values.get("mupkit_tuned_at"):
        keys = ("train_batch_size", "seq_length", "train_iters")
        values["mupkit_tuned_at"] = {key: values.get(key) for key in keys}
    return values


# Optimizers' states


def holds_base_rates(groups: Sequence[Stored]) -> bool:
    """Whether a state's rates are the base model's, as in version 1, and not the stepped ones."""
    return any(group.get("base_lr") for group in groups)


# Pickled models and optimizers


def with_added_fields(kind: Any, state: Stored) -> Stored:
    """Return a pydantic model's pickled state, with the defaults of the fields that it lacks."""
    for key, field in kind.model_fields.items():
        state["__dict__"].setdefault(key, field.get_default())
    return state


class _Retired:
    """Takes the place of a watcher whose work is now the guard's."""

    def __init__(self, *args: Any) -> None:
        pass

    def __call__(self, *args: Any) -> None:
        pass


class _NumParameters:
    """Takes the place of a stand-in for that method of a Hugging Face model."""

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.model).num_parameters(self.model, *args, **kwargs)


def _retired_hook(*args: Any) -> None:
    pass


def _rebuild_optimizer(kind: Any, state: dict[str, Any], *arguments: Any) -> Any:
    """Rebuild an optimizer whose groups hold decay and eps with their factors in.

    The factor is taken out of the decay, which a scheduler may write. That of eps can stay.
    """
    for group in state["param_groups"]:
        if "width_mult" not in group:
            continue
        group["mup"] = {"factors": {}}
        for settings in group.get("frozen", ()):
            decay = group.get("weight_decay", 0.0) * settings.pop("decay_ratio", 1.0)
            settings.setdefault("weight_decay", decay)
            settings["mup"] = {}
        group["mup"] |= {key: group.pop(key) for key in ("frozen", "trainable") if key in group}
        if factor := group.pop("decay_mult", None):
            group["mup"]["factors"]["weight_decay"] = factor
            group |= {key: group[key] / factor for key in ("weight_decay", "wd_mult")}
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    step = pkgutil.resolve_name("mupkit.scaling.optim.optimizers:PlannedStep")(*arguments)
    step.reset(optimizer)
    step.skip_written("base_lr")  # a scheduler may have written each lr
    return step.attach(optimizer)


PICKLED_NAMES = {
    "adapters.hf_saving": {"_SavePretrained": "scaling.model.save_pretrained:SavePretrained"},
    "scaling.export": {"_Passes": "scaling.model.export:_Passes"},
    "scaling.muon": {
        "BesideAdamW": "scaling.optim.muon:BesideAdamW",
        "MuonWithAdamW": "scaling.runtime.muon:MuonWithAdamW",
    },
    "scaling.optimizers": {
        "_Source": "scaling.optim.optimizers:_Source",
        "_rebuild": "util.migrations:_rebuild_optimizer",
    },
    "scaling.patch": {
        "_BeginScores": "scaling.plan.hooks:_BeginScores",
        "_EndScores": "scaling.plan.hooks:_EndScores",
        "_RevealParameters": "scaling.plan.hooks:_RevealParameters",
        "_ScaleInput": "scaling.plan.hooks:_ScaleInput",
        "_ScaleOutput": "scaling.plan.hooks:_ScaleOutput",
        "_ShadowParameters": "scaling.plan.hooks:_ShadowParameters",
        "_mark_initialized": "util.migrations:_retired_hook",
    },
    "scaling.rules": {"Factors": "scaling.plan.rules:Factors"},
    "scaling.saving": {"SavePretrained": "scaling.model.save_pretrained:SavePretrained"},
    "scaling.skips": {"Watch": "util.migrations:_Retired", "Witness": "util.migrations:_Retired"},
    "scaling.stamps": {
        "_on_load": "scaling.model.stamps:_on_load",
        "_on_save": "scaling.model.stamps:_on_save",
    },
    "scaling.stock_trainer": {"_NumParameters": "util.migrations:_NumParameters"},
    "scaling.upkeep": {
        "_Repair": "scaling.model.hook_repair:Repair",
        "_Upkeep": "util.migrations:_Retired",
        "_after_forward": "util.migrations:_retired_hook",
        "_before_forward": "util.migrations:_retired_hook",
    },
}
"""By module that is gone, and by the name that a pickle looks for there: where that is now."""


def _find_pickled(module: str, name: str) -> Any:
    if name not in PICKLED_NAMES[module]:
        raise AttributeError(f"module 'mupkit.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"mupkit.{PICKLED_NAMES[module][name]}")


def register_pickled_modules() -> None:
    """Let a pickle import the modules that are gone."""
    for name in PICKLED_NAMES:
        module = ModuleType(f"mupkit.{name}")
        vars(module)["__getattr__"] = partial(_find_pickled, name)
        sys.modules[module.__name__] = module
