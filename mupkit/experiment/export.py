"""Write a trained model as a plain one."""

import torch
from torch import Tensor

from mupkit.compat import full_tensor, gathered
from mupkit.data.tokenizer import Tokenizer
from mupkit.engines.local import Session
from mupkit.errors import MupkitError
from mupkit.folders import OutputFolder, names_in, obstacle
from mupkit.neox.model import GPTNeoX
from mupkit.neox.to_huggingface import to_huggingface
from mupkit.scaling.export import export_state_dict
from mupkit.scaling.patch import is_patched

MODEL_FILES = (
    "model.pt",
    "huggingface/config.json",
    "huggingface/generation_config.json",
    "huggingface/model*.safetensors*",
)


def _plain_weights(session: Session) -> dict[str, Tensor]:
    model = session.model
    session.gather_stages()
    if is_patched(model):
        return {key: value.cpu() for key, value in export_state_dict(model).items()}
    with gathered(model.parameters()):
        return {key: full_tensor(value).cpu().clone() for key, value in model.state_dict().items()}


def _export_tokenizer(tokenizer: Tokenizer | None, output: OutputFolder) -> list[str]:
    if tokenizer is None:
        return ["It has no tokenizer: token files do not name theirs. --tokenizer adds one."]
    with output.drafting() as draft:
        tokenizer.to_huggingface().save_pretrained(draft / "huggingface")
        if any(obstacle(output.path, name, output.record) for name in names_in(draft, "**/*")):
            return ["The tokenizer that was put there is kept."]
        output.publish()
    return []


def export_run(session: Session, output: OutputFolder, tokenizer: Tokenizer | None) -> list[str]:
    """Write `model.pt`, and `huggingface/` where the model allows. Returns what was done."""
    weights, model = _plain_weights(session), session.model
    if session.engine.rank:
        return []
    done = [f"Plain weights: {output.path / 'model.pt'}"]
    with output.drafting() as draft:
        with open(draft / "model.pt", "wb") as file:
            torch.save(weights, file)
        if isinstance(model, GPTNeoX):
            try:
                model = to_huggingface(model.config, weights)
                weights = model.state_dict()
            except MupkitError as reason:
                done.append(f"No Hugging Face copy: {reason}")
        if save := getattr(type(model), "save_pretrained", None):
            save(model, draft / "huggingface", state_dict=weights)
            done.append(f"Hugging Face model: {output.path / 'huggingface'}")
        written = output.publish()
    output.remove(set(names_in(output.path, *MODEL_FILES)) - written.keys())
    if "huggingface/config.json" in written:
        done += _export_tokenizer(tokenizer, output)
    return done
