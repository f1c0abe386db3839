"""Where a command's results go, and whether stored results are those of the same run."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError
from mupkit.util import files, redaction
from mupkit.util.folders import locked

Identity = dict[str, Any]
"""All that a run's results depend on, as JSON's types."""

ROUNDED = "rounded_sizes"
"""Whether a run has the sizes that version 1 made of a Hugging Face config."""
FORM_IS_CHOSEN = "form_is_chosen"
"""Whether the user chose `mup_fold`. The runs that lack this key had hooks by default."""
# What a run had that was stored before these settings came.
_ADDED = {
    "mup_fold": False,
    "mup_embedding_lr_exponent": 0.0,
    "mupkit_loss": None,
    "mupkit_optimizer": None,
    "trial_precision": "fp32",
    "use_qk_layernorm": False,
}
_MEANINGS = {
    "data": "the corpus has changed",
    "corpus_checksums": "the corpus has changed",
    "model_checksum": "the model's config or layers have changed",
    "layers_checksum": "the model's code or layers have changed",
    "source_checksum": "the model's code, the loss or the optimizer has changed",
}
# base_width holds the value, whether or not mup_base_width stated it. A function's name says
# nothing of what it does, and no run has a code_checksum but a stored one.
_NOT_COMPARED = ("mup_base_width", ROUNDED, FORM_IS_CHOSEN, "function", "code_checksum")


def digest(identity: Identity) -> str:
    return files.checksum(files.to_json(identity))[:8]


@contextmanager
def holding(path: Path, rank: int, gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Create the folder, and keep other runs out of it. Rank 0 holds it for all."""
    files.prepare_folder(path)
    with locked(path) if rank == 0 else nullcontext():
        gather(None)
        yield


def keeps_form(stored: Identity, identity: Identity) -> bool:
    """Whether a run was stored under the earlier default, and goes on in the form that it had."""
    return stored.get(FORM_IS_CHOSEN) is None and identity.get(FORM_IS_CHOSEN) is False


def differences(stored: Identity, identity: Identity, free: Collection[str] = ()) -> list[str]:
    """Only stored keys count, so that one added in a later release does not bar a resume."""
    now = json.loads(files.to_json(identity))
    if stored.get("optimizer", {}).get("type") == "cpu_torch_adam":  # version 1 gave it L2 decay
        stored = stored | {"optimizer": stored["optimizer"] | {"type": "adam_l2"}}
    stored = {key: value for key, value in _ADDED.items() if key in now} | stored
    stored = redaction.without_urls(stored)
    if not now.get("model_checksum"):
        free = (*free, "model_checksum")
    if keeps_form(stored, now):
        free = (*free, "mup_fold")
    keys = [key for key in stored if key not in (*free, *_NOT_COMPARED)]
    changed = [key for key in keys if now.get(key) != stored[key]]
    texts = (_MEANINGS.get(k, f"{k} was {stored[k]!r} and is {now.get(k)!r}") for k in changed)
    return list(dict.fromkeys(texts))


def refuse_changes(folder: Path, changes: list[str]) -> None:
    if changes:
        raise MupkitError(
            f"{folder} holds a run with other settings ({'; '.join(changes[:4])}). Use those to "
            "resume it, or choose another --out."
        )


def own_model(identity: Identity) -> str | None:
    """The user's function that builds the model, if no config describes it."""
    spec = identity.get("mupkit_model")
    return spec if spec and not spec.startswith("hf:") else None


def own_code(identity: Identity) -> list[str]:
    """The user's functions that a run calls. mupkit cannot know whether they have changed."""
    others = map(identity.get, ("function", "mupkit_loss", "mupkit_optimizer"))
    return [spec for spec in (own_model(identity), *others) if spec]


def unverified(stored: Identity, identity: Identity) -> list[str]:
    """A note that names what may have changed unseen since the stored run, if anything may."""
    specs = own_code(identity)
    if identity.get("model_checksum") and "model_checksum" not in stored:
        specs.insert(0, identity["mupkit_model"])
    if not specs:
        return []
    return [f"Taken to be unchanged since the stored run: {', '.join(specs)}."]


def newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (-path.stat().st_mtime_ns, path))
