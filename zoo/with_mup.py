"""Models in muP by way of the `mup` package."""

import mup

from zoo.builtin import neox
from zoo.plain import mlp


def by_hand(width, base=32):
    def build(width):
        model = mlp(width)
        readout = mup.MuReadout(width, 5)
        readout.load_state_dict(model[-1].state_dict())
        model[-1] = readout
        return model

    return mup.set_base_shapes(build(width), build(base), delta=build(2 * base))


def transformer_by_hand(width, base=32):
    def build(width):
        model = neox()(width)
        readout = mup.MuReadout(width, 256, bias=False)
        readout.weight, model.embed_out = model.embed_out.weight, readout
        for layer in model.layers:
            layer.attention.scaling = (base / 4) ** 0.5 / (width / 4)
            for weight in (p for p in layer.parameters() if p.ndim == 2):
                weight.data *= (base / width) ** 0.5
        return model

    return mup.set_base_shapes(
        build(width), build(base), delta=build(2 * base), rescale_params=False
    )
