"""Write a trained model as a plain one."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from mupkit.engines import world
from mupkit.engines.local import Session
from mupkit.errors import MupkitError
from mupkit.neox.model import GPTNeoX
from mupkit.neox.to_huggingface import to_huggingface
from mupkit.proxy.data.tokenizer import Tokenizer
from mupkit.scaling.model import sharded_export
from mupkit.scaling.model.export import export_state_dict
from mupkit.scaling.model.patch import is_patched
from mupkit.util.folders import OutputFolder, names_in, obstacle

MODEL_FILES = (
    "model.pt",
    f"safetensors/{sharded_export.FILES}",
    "huggingface/config.json",
    "huggingface/generation_config.json",
    "huggingface/model*.safetensors*",
)


def _whole_weights(session: Session) -> dict[str, Tensor]:
    model = session.model
    weights = export_state_dict(model) if is_patched(model) else model.state_dict()
    return {key: value.cpu() for key, value in weights.items()}


def _export_tokenizer(tokenizer: Tokenizer | None, output: OutputFolder) -> list[str]:
    if tokenizer is None:
        return ["It has no tokenizer: token files do not name theirs. --tokenizer adds one."]
    with output.drafting() as draft:
        tokenizer.to_huggingface().save_pretrained(draft / "huggingface")
        if any(obstacle(output.path, name, output.record) for name in names_in(draft, "**/*")):
            return ["The tokenizer that was put there is kept."]
        output.publish()
    return []


def _write(model: nn.Module, weights: dict[str, Tensor], output: OutputFolder) -> list[str]:
    done = [f"Plain weights: {output.path / 'model.pt'}"]
    with open(output.draft / "model.pt", "wb") as file:
        torch.save(weights, file)
    if isinstance(model, GPTNeoX):
        try:
            model = to_huggingface(model.config, weights)
            weights = model.state_dict()
        except MupkitError as reason:
            done.append(f"No Hugging Face copy: {reason}")
    if save := getattr(type(model), "save_pretrained", None):
        save(model, output.draft / "huggingface", state_dict=weights)
        done.append(f"Hugging Face model: {output.path / 'huggingface'}")
    return done


def export_run(session: Session, output: OutputFolder, tokenizer: Tokenizer | None) -> list[str]:
    """Write `model.pt`, and `huggingface/` where the model allows. Returns what was done.

    A sharded model is streamed to `safetensors/` first, and the others are written from that.
    """
    model, done = session.model, []
    session.gather_stages()
    with ExitStack() as stack:
        if session.engine.rank == 0:
            stack.enter_context(output.drafting())
        if sharded_export.is_sharded(model):
            read = sharded_export.stream(model, output.draft / "safetensors")
            done.append(f"Sharded safetensors: {output.path / 'safetensors'}")
        else:
            read = None if session.engine.rank else partial(_whole_weights, session)
        with world.working_apart():
            if read is None:
                return []
            done += _write(model, dict(read()), output)
            written = output.publish()
            stack.close()
            output.remove(set(names_in(output.path, *MODEL_FILES)) - written.keys())
            if "huggingface/config.json" in written:
                done += _export_tokenizer(tokenizer, output)
    return done
