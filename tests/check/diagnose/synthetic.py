"""Records of a three-layer model, written down from theory. Nothing here trains, or needs torch."""

import math
from array import array

from mupkit.check import records

WIDTHS = [32, 64, 128, 256]
MUP = {"multiplier": {"last": -1.0}, "std": {"hidden": -0.5}, "lr": {"hidden": -1.0}}
SGD = MUP | {"lr": {"first": 1.0, "last": 1.0}}


def record(
    width,
    *,
    attention=-1.0,
    coupled=False,
    sgd=False,
    schedule=None,
    size=1.0,
    precision=2**-23,
    limit=math.inf,
    fields=None,
    **powers,
):
    """`powers` give exponents of width / 32, by quantity and layer, in place of muP's."""
    m = width / 32

    def factor(quantity, layer):
        return m ** ((SGD if sgd else MUP).get(quantity, {}) | powers.get(quantity, {})).get(
            layer, 0.0
        )

    shapes = {"first": (width, 12), "hidden": (width, width), "last": (10, width)}
    later = {"first": (10 * width, width**2), "hidden": (10 * width,), "last": ()}
    tensors, groups, updates, activations = {}, {}, {}, {}
    for index, (layer, shape) in enumerate(shapes.items()):
        name, multiplier = f"{layer}.weight", factor("multiplier", layer)
        lr = 1e-3 * factor("lr", layer)
        use = records.UseReading(
            kind="matmul",
            module=layer,
            fan_in=shape[1],
            multiplier=multiplier,
            later_weights=later[layer],
        )
        tensors[name] = records.TensorReading(shape=shape, rms=factor("std", layer), uses=(use,))
        decay = 0.1 * factor("decay", layer)
        groups[name] = records.GroupReading(index=index, lr=lr, weight_decay=decay)
        share = size * multiplier * lr * shape[1] * factor("share", layer)
        updates[name] = records.Update(
            share=share,
            lr=lr,
            gradient=factor("gradient", layer) / width,
            damping=factor("damping", layer),
            precision=precision,
            rounding=precision * factor("std", layer) / 3 / lr,
        )
        activations[layer] = factor("output", layer)
    site = records.AttentionReading(module="mixer", head_size=width // 4, scale=m**attention)
    behaviour = records.Behaviour(update_model="sgd" if sgd else "adam", coupled_decay=coupled)
    lrs = [[(schedule or (lambda t, lr: lr))(t, g.lr) for t in range(101)] for g in groups.values()]
    wrong = {f"{layer}.weight": factor("backward", layer) for layer in powers.get("backward", {})}
    norms = [u.gradient * math.sqrt(tensors[name].size) for name, u in updates.items()]
    complete = {
        "width": width,
        "structure": records.Structure(
            tensors=tensors, attention={"mixer": site}, matmuls={}, branches={}
        ),
        "groups": groups,
        "behaviours": dict.fromkeys(tensors, behaviour),
        "gradients": records.GradientCheck(wrong=wrong, rescaled=tuple(wrong)),
        "schedule": records.Schedule(
            lrs=tuple(array("d", series) for series in lrs), stated_steps=100
        ),
        "losses": (2.0, 1.9),
        "activations": (activations, activations),
        "updates": updates,
        "rates": {name: group.lr for name, group in groups.items()},
        "clipping": (min(1.0, limit / math.hypot(*norms)),),
    }
    return records.RunRecord(**complete | (fields or {}))


def ladder(widths=WIDTHS, **options):
    return [record(width, **options) for width in widths]
