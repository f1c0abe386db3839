"""The built-in model's own modules, arranged as a DeepSpeed `PipelineModule`."""

from typing import Any

from torch import Tensor, nn

from mupkit.engines.batches import prediction_loss
from mupkit.engines.deepspeed import start_deepspeed
from mupkit.errors import MupkitError
from mupkit.neox.model import GPTNeoX, visible_keys
from mupkit.util.deepspeed_compat import count_in_gradient_norm


class _Embed(nn.Module):
    def __init__(self, model: GPTNeoX) -> None:
        super().__init__()
        self.embed_in, self.embed_pos = model.embed_in, model.embed_pos
        self.embed, self.window = model.embed, model.config.sliding_window_width

    @property
    def weight(self) -> Tensor:
        return self.embed_in.weight

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.embed(tokens), visible_keys(tokens, None, self.window)


class _Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        hidden, mask = inputs
        return self.block(hidden, mask), mask


class _Readout(nn.Module):
    def __init__(self, model: GPTNeoX) -> None:
        super().__init__()
        self.norm, self.embed_out = model.final_layer_norm, model.embed_out

    @property
    def weight(self) -> Tensor:
        return self.embed_out.weight

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        return self.embed_out(self.norm(inputs[0]))


def as_pipeline(model: nn.Module, stages: int) -> Any:
    """Return this rank's stage. It shares modules with `model`, and so their hooks."""
    if not isinstance(model, GPTNeoX) or not 2 <= stages <= len(model.layers) + 2:
        raise MupkitError("A pipeline needs the built-in model, and 2 to layers + 2 stages.")
    pipe = start_deepspeed().pipe
    ends: list[Any] = [_Embed(model), _Readout(model)]
    if not model.config.no_weight_tying:
        # The first and the last stage each hold their own layer under the one key.
        spec = pipe.TiedLayerSpec
        ends = [spec("embedding", _Embed, model), spec("embedding", _Readout, model)]
    module = pipe.PipelineModule(
        [ends[0], *map(_Block, model.layers), ends[1]],
        num_stages=stages,
        loss_fn=prediction_loss,
        partition_method="uniform",
        activation_checkpoint_interval=int(model.checkpoint_activations),
        checkpointable_layers=[_Block.__name__],
    )
    for parameter in model.final_layer_norm.parameters():
        count_in_gradient_norm(parameter)
    return module
