"""Write a trained model as a plain one."""

from pathlib import Path

import torch
from torch import Tensor

from mupkit import files
from mupkit.compat import full_tensor, gathered
from mupkit.engines.local import Session
from mupkit.errors import MupkitError
from mupkit.neox.model import GPTNeoX
from mupkit.neox.to_huggingface import to_huggingface
from mupkit.scaling.export import export_state_dict
from mupkit.scaling.patch import is_patched


def _plain_weights(session: Session) -> dict[str, Tensor]:
    model = session.model
    session.gather_stages()
    if is_patched(model):
        return {key: value.cpu() for key, value in export_state_dict(model).items()}
    with gathered(model.parameters()):
        return {key: full_tensor(value).cpu().clone() for key, value in model.state_dict().items()}


def export_run(session: Session, folder: Path) -> list[str]:
    """Write `model.pt`, and `huggingface/` where the model allows. Returns what was done."""
    weights, model = _plain_weights(session), session.model
    if session.engine.rank:
        return []
    with files.replacing(folder / "model.pt") as draft, open(draft, "wb") as file:
        torch.save(weights, file)
    done = [f"Plain weights: {folder / 'model.pt'}"]
    final = folder / "huggingface"
    if isinstance(model, GPTNeoX):
        try:
            model = to_huggingface(model.config, weights)
        except MupkitError as reason:
            return [*done, f"No Hugging Face copy: {reason}"]
        weights = model.state_dict()
    if save := getattr(type(model), "save_pretrained", None):
        with files.replacing_folder(final) as draft:
            save(model, draft, state_dict=weights)
        done.append(f"Hugging Face model: {final}")
    return done
