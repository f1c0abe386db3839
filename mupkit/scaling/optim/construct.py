"""Build anyone's optimizer class from mupkit's groups."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

Group = dict[str, Any]
OptimizerClass = Callable[..., Optimizer]

OWN_KEYS = (
    "width_mult",
    "base_lr",
    "wd_mult",
    "mup",
    "step_rule",
    "decay_center",
    "l2_center",
)
"""They are set afterwards, since some classes refuse a key that they do not know."""


def name_of(kind: OptimizerClass) -> str:
    return str(getattr(getattr(kind, "func", kind), "__name__", kind))


def takes_keywords(kind: OptimizerClass) -> bool:
    """Whether a class takes settings as keywords, and not from its groups alone."""
    return len(inspect.signature(kind).parameters) > 1


def construct(kind: OptimizerClass, groups: Sequence[Group], options: Group) -> Optimizer:
    """Build the optimizer, and leave `groups` as they are."""
    plain = [{key: value for key, value in g.items() if key not in OWN_KEYS} for g in groups]
    keywords = options if takes_keywords(kind) else {}
    try:
        optimizer = kind([group | {"params": [*group["params"]]} for group in plain], **keywords)
    except (AssertionError, AttributeError, TypeError) as error:
        # Many a Muon takes a list of tensors only, to sort it.
        try:
            optimizer = kind([*plain[0]["params"]], **keywords)
        except Exception:
            raise error from None
        optimizer.param_groups[0] |= {k: v for k, v in plain[0].items() if k != "params"}
        for group in plain[1:]:
            optimizer.add_param_group(group)
    source = {parameter: group for group in groups for parameter in group["params"]}
    for made in optimizer.param_groups:
        given = next((source[p] for p in made["params"]), {})
        made |= {key: given[key] for key in OWN_KEYS if key in given}
    return optimizer
