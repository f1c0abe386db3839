"""GPT-NeoX's init methods."""

import math

from torch import Tensor, nn

from mupkit.neox.settings import Architecture
from mupkit.util.compat import gathered

_BRANCH_OUTPUTS = ("attention.dense.weight", "mlp.dense_4h_to_h.weight")


def _draw(weight: Tensor, method: str, config: Architecture) -> None:
    width, layers, std = config.hidden_size, config.num_layers, config.init_method_std
    stds = {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "single_residual_scaled_normal": std / math.sqrt(layers),
        "small_init": math.sqrt(2 / (5 * width)),
        "wang_init": 2 / (layers * math.sqrt(width)),
    }
    if method in stds:
        nn.init.normal_(weight, std=stds[method])
    elif method.endswith("orthogonal"):
        nn.init.orthogonal_(weight, gain=math.sqrt(2 / (1 if method == "orthogonal" else layers)))
    else:
        getattr(nn.init, f"{method}_")(weight)


def initialize(model: nn.Module, config: Architecture) -> None:
    for name, parameter in model.named_parameters():
        with gathered([parameter], write=True):
            if parameter.ndim == 1:
                nn.init.constant_(parameter, 0.0 if name.endswith("bias") else 1.0)
            elif name.endswith(_BRANCH_OUTPUTS):
                _draw(parameter, config.output_layer_init_method, config)
            else:
                _draw(parameter, config.init_method, config)
