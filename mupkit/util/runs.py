"""What training runs and sweeps share: a held folder, and whether a stored run is the same run."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError
from mupkit.util import files
from mupkit.util.folders import locked

Identity = dict[str, Any]
"""All that a run's results depend on, as JSON's types."""
Progress = Callable[[int, int], AbstractContextManager[Callable[[str], None]]]
"""(total, already done) -> a context that yields the function to call after each piece of work."""

ROUNDED = "rounded_sizes"
"""Whether a Hugging Face config's sizes are rounded. A stored run goes on as it began."""
FORM_IS_CHOSEN = "form_is_chosen"
"""Whether the user chose `mup_fold`."""
KEEPS_FORM = "keeps_form"
"""Whether a stored run's `mup_fold` outranks the default."""

_MEANINGS = {
    "command": "the command or a template has changed",
    "command_checksum": "the command or a template has changed",
    "fix_checksum": "--fix, or its mup_setup.py, has changed",
    "data": "the corpus has changed",
    "corpus_checksums": "the corpus has changed",
    "model_checksum": "the model's config or layers have changed",
    "layers_checksum": "the model's code or layers have changed",
    "source_checksum": "the model's code, the loss or the optimizer has changed",
}
# base_width holds the value, whether or not mup_base_width stated it. A function's name says
# nothing of what it does.
_NOT_COMPARED = ("mup_base_width", "function", ROUNDED, FORM_IS_CHOSEN, KEEPS_FORM)


def _alone(item: Any) -> list[Any]:
    return [item]


@dataclass(frozen=True)
class Ranks:
    """The processes that run something together. By default there is one, which needs no torch."""

    rank: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = _alone
    """Returns every rank's item."""
    working_apart: Callable[[], AbstractContextManager[None]] = nullcontext
    """After its block each rank waits for the others, however long they take."""


ALONE = Ranks()


def digest(identity: Identity) -> str:
    return files.checksum(files.to_json(identity))[:8]


@contextmanager
def holding(path: Path, rank: int, gather: Callable[[Any], list[Any]]) -> Iterator[None]:
    """Create the folder, and keep other runs out of it. Rank 0 holds it, and all ranks `gather`."""
    files.prepare_folder(path)
    with locked(path) if rank == 0 else nullcontext():
        gather(None)
        yield


def keeps_form(stored: Identity, identity: Identity) -> bool:
    """Return whether a run goes on in its stored form, since the user has chosen none."""
    return bool(stored.get(KEEPS_FORM)) and not identity.get(FORM_IS_CHOSEN)


def differences(stored: Identity, identity: Identity, free: Collection[str] = ()) -> list[str]:
    """Describe each stored setting that has changed, but for the `free` ones.

    Only stored keys count, so that one added in a later release does not bar a resume.
    """
    current = json.loads(files.to_json(identity))
    ignored = {*free, *_NOT_COMPARED}
    if keeps_form(stored, current):
        ignored.add("mup_fold")
    texts = [
        _MEANINGS.get(key, f"{key} was {value!r} and is {current.get(key)!r}")
        for key, value in stored.items()
        if key not in ignored and current.get(key) != value
    ]
    return list(dict.fromkeys(texts))


def refuse_changes(folder: Path, changes: list[str]) -> None:
    if changes:
        raise MupkitError(
            f"{folder} holds a run with other settings ({'; '.join(changes[:4])}). Use those to "
            "resume it, or choose another --out."
        )


def own_model(identity: Identity) -> str | None:
    """Return the name of the user's function that builds the model, if no config describes it."""
    spec = identity.get("mupkit_model")
    return spec if spec and not spec.startswith("hf:") else None


def own_functions(identity: Identity) -> list[str]:
    """Name the user's functions that a run calls. mupkit cannot know whether they have changed."""
    if "command" in identity:
        return ["the command's script"]
    others = map(identity.get, ("function", "mupkit_loss", "mupkit_optimizer"))
    return [spec for spec in (own_model(identity), *others) if spec]


def unverified(stored: Identity, identity: Identity) -> list[str]:
    """Return a note that names what may have changed unseen since the stored run, if any may."""
    specs = own_functions(identity)
    if identity.get("model_checksum") and "model_checksum" not in stored:
        specs.insert(0, identity["mupkit_model"])
    if not specs:
        return []
    return [f"Taken to be unchanged since the stored run: {', '.join(specs)}."]


def newest_first(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (-path.stat().st_mtime_ns, path))
