"""What tells one run on mupkit's trainer from another, and what a resumed run keeps.

The checksums cannot cover all that the user's code reads.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.adapters.huggingface import config_file
from mupkit.proxy.config import SIZES
from mupkit.proxy.models import ModelSpec
from mupkit.proxy.own_code import import_source
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.training_data import TrainingData
from mupkit.trace.state import forked_rng
from mupkit.util import files
from mupkit.util.runs import FORM_IS_CHOSEN, KEEPS_FORM, ROUNDED, Identity, keeps_form

# These change what a run reports, and not its result.
_REPORTING = ("checkpoint_factor", "eval_interval", "mupkit_tuned_at")
# The corpora's checksums stand for these.
_SOURCES = (
    "data_path", "train_data_paths", "valid_data_paths", "train_data_weights",
    "valid_data_weights", "mupkit_encoding",
)  # fmt: skip


def _built(model: ModelSpec, width: int) -> nn.Module:
    with forked_rng(0):
        built = model.on_meta(width)
        return model.at(width) if built is None else built


def _checksum(built: nn.Module, settings: Any) -> str:
    kinds: list[Any] = [[name, type(module).__name__] for name, module in built.named_modules()]
    shapes = [[name, *p.shape, p.requires_grad] for name, p in built.named_parameters()]
    return files.checksum(json.dumps([kinds + shapes, settings], sort_keys=True).encode())[:16]


def config_checksum(model: ModelSpec, spec: str | None, width: int) -> str | None:
    """Return a checksum of a Hugging Face model's layers and config; None for any other model."""
    if not (spec and spec.startswith("hf:")):
        return None
    file = config_file(spec.removeprefix("hf:"))
    return _checksum(_built(model, width), file and files.read_json(file))


def layers_checksum(model: ModelSpec, width: int) -> str:
    """Return a checksum of the layers' kinds and shapes, and of torch's own layers' settings."""
    built = _built(model, width)
    stock = (m for m in built.modules() if type(m).__module__.startswith("torch.nn."))
    return _checksum(built, [module.extra_repr() for module in stock])


def source_checksum(specs: Iterable[str]) -> str:
    """Return a checksum of the files that hold these functions, whatever their line endings."""
    paths = (Path(str(import_source(spec).__file__)) for spec in specs)
    lines = [line for path in paths for line in path.read_bytes().splitlines()]
    return files.checksum(b"\n".join(lines))[:16]


def identity_of(data: TrainingData, base_width: int) -> Identity:
    """Return what must stay the same for a run or a sweep to be resumed."""
    config = data.config
    corpora = (data.batches.data, data.validation.data)
    settings = config.model_dump(mode="json", exclude={*_REPORTING, *_SOURCES, *SIZES})
    if not config.mupkit_model:
        settings |= config.architecture.model_dump(mode="json")
    return settings | {
        "data": [corpus.fingerprint() for corpus in corpora],
        "corpus_checksums": [corpus.checksum() for corpus in corpora],
        "model_checksum": config_checksum(data.model, config.mupkit_model, base_width),
        "seq_length": data.batches.length,
        "base_width": base_width,
        ROUNDED: False,
        "mup_fold": config.folds,
        FORM_IS_CHOSEN: config.form_is_chosen,
    }


def as_stored(
    recipe: Recipe, identity: Identity, stored: Identity
) -> tuple[Recipe, Identity, list[str]]:
    """Return the recipe and the identity with the form and sizes that a run keeps, and notes."""
    notes = []
    if keeps_form(stored, identity) and recipe.config.folds != stored["mup_fold"]:
        recipe = replace(recipe, config=recipe.config.updated(mup_fold=stored["mup_fold"]))
        identity = identity | {"mup_fold": recipe.config.folds, KEEPS_FORM: True}
        form = "folded" if recipe.config.folds else "as forward hooks"
        notes.append(f"The stored run keeps its multipliers {form}.")
    if stored.get(ROUNDED) and (rounded := recipe.model.with_rounded_sizes()):
        recipe = replace(recipe, model=rounded)
        identity = identity | {ROUNDED: True}
        notes.append(
            f"The stored run keeps the rounded sizes that an earlier mupkit gave {rounded.name}."
        )
    return recipe, identity, notes
