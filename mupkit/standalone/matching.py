"""Hold a model to the plan: its width, its tensors, their tying, and its depth."""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from typing import Any, Iterable, Mapping, Sequence

from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.standalone.lookup import longest_ending
from mupkit.standalone.plan import BASE_WIDTH, WIDTH, heads, plan
from mupkit.standalone.rule import Rule
from mupkit.standalone.shards import flattened_shapes

_ROUNDED = 1.25  # a layer's size may be rounded by this factor
_PLAN_AGAIN = "Make the file again, for this model."
RULES = plan(WIDTH or BASE_WIDTH)
_INDEX = {name: index for index, rule in enumerate(RULES) for name in rule.names}


@functools.lru_cache(maxsize=None)
def rule_index(name: str) -> int | None:
    return _INDEX.get(longest_ending(name, _INDEX) or "")


def named_tensors(model: Any) -> list[tuple[str, Tensor]]:
    """Return a module's tensors under all of their names, or the pairs that were given."""
    if not hasattr(model, "named_modules"):
        return list(model)
    return [
        (f"{path}.{key}".lstrip("."), tensor)
        for path, module in model.named_modules()
        for key, tensor in module.named_parameters(recurse=False)
    ]


def _by_rule(model: Any) -> dict[int, dict[Tensor, str]]:
    found: dict[int, dict[Tensor, str]] = defaultdict(dict)
    for name, tensor in named_tensors(model):
        if (index := rule_index(name)) is not None:
            found[index].setdefault(tensor, name)
    return found


def best_fit(modules: Iterable[Any]) -> Any:
    """Return the smallest module that has the most of the plan's tensors, if any has one."""

    def fit(module: Any) -> tuple[int, int]:
        found = _by_rule(module).items()
        matched = sum(min(len(tensors), RULES[i].count or len(tensors)) for i, tensors in found)
        return matched, -len(list(module.modules()))

    best = max(modules, key=fit, default=None)
    return best if best is not None and _by_rule(best) else None


def shapes_of(model: Any, around: Sequence[Any]) -> dict[Tensor, tuple[int, ...]]:
    """Return each tensor's shape before sharding. `around` has the modules that may shard it."""
    flattened = flattened_shapes(around)
    tensors = (tensor for _, tensor in named_tensors(model))
    return {t: tuple(flattened.get(t) or getattr(t, "ds_shape", t.shape)) for t in tensors}


def read_width(model: Any, shapes: Mapping[Tensor, tuple[int, ...]]) -> float:
    """Return the width that most of the growing axes show. Tensor parallelism cuts only some."""
    doubled = plan(2 * BASE_WIDTH)
    votes = Counter(
        round(BASE_WIDTH * length / at_base, 6)
        for index, tensors in _by_rule(model).items()
        for tensor in tensors
        for length, at_base, twice in zip(shapes[tensor], RULES[index].shape, doubled[index].shape)
        if at_base and twice != at_base
    )
    if not votes:
        raise MupkitError("No tensor shows the width. Give it: --width, or MUP_WIDTH.")
    return max(votes, key=lambda width: (votes[width], width))


def _require_shape(name: str, shape: tuple[int, ...], rule: Rule, width: float) -> None:
    """Raise unless a tensor is the planned one, or a shard of it along one axis."""
    pairs = [(ours, planned) for ours, planned in zip(shape, rule.shape) if planned]
    off = [
        planned / ours for ours, planned in pairs if not 1 / _ROUNDED < planned / ours < _ROUNDED
    ]
    is_shard = len(off) == 1 and off[0] > 1 and math.isclose(off[0], round(off[0]), rel_tol=0.05)
    if len(shape) == len(rule.shape) and off and not is_shard:
        planned = ", ".join("any" if length is None else f"{length:g}" for length in rule.shape)
        raise MupkitError(
            f"{name} is {shape}, but at width {width:g} the plan has ({planned}). {_PLAN_AGAIN}"
        )


def _require_counts(model: Any, found: dict[int, dict[Tensor, str]]) -> None:
    """Raise unless the model has as many of each tensor as the plan, or is a stage of it."""
    counts = [(rule, rule.count, found.get(i, {})) for i, rule in enumerate(RULES) if rule.count]
    lacks_an_end = any(count == 1 and not tensors for _, count, tensors in counts)
    has_fewer_blocks = any(0 < len(tensors) < count for _, count, tensors in counts)
    is_stage = (
        (lacks_an_end and has_fewer_blocks)
        or not hasattr(model, "modules")  # pairs may be any part of a model
        or getattr(model, "num_stages", 1) > 1  # DeepSpeed
        or False in (getattr(model, "pre_process", True), getattr(model, "post_process", True))
    )
    for rule, count, tensors in counts:
        trained = sum(tensor.requires_grad for tensor in tensors)
        if trained > count or (len(tensors) < count and not is_stage):
            cause = "another depth, or other tying"
            if not tensors:
                cause = "other tensors or other tying, or no one nn.Module holds them all"
            raise MupkitError(
                f"The model has {len(tensors)} of {rule.names[0]}, and the plan has {count}: it "
                f"has {cause}. {_PLAN_AGAIN}"
            )


def _require_heads(model: Any, width: float) -> None:
    """Raise if the heads are not those that the attention scale was planned for."""
    planned = heads(width)
    for path, module in model.named_modules() if hasattr(model, "named_modules") else ():
        for owner, prefix in ((module, path), (vars(module).get("config"), f"{path}.config")):
            for key, value in getattr(owner, "__dict__", {}).items():
                pattern = isinstance(value, int) and longest_ending(f"{prefix}.{key}", planned)
                if pattern and not math.isclose(value, planned[pattern]):
                    raise MupkitError(
                        f"{prefix}.{key} is {value}, but at width {width:g} the plan has "
                        f"{planned[pattern]:g}, and the attention scale depends on it. Make the "
                        "file again, with heads that grow as they do in this run."
                    )


def require_match(
    model: Any, shapes: Mapping[Tensor, tuple[int, ...]], rules: list[Rule], width: float
) -> None:
    """Raise unless the tensors that have rules are those of the planned model."""
    found = _by_rule(model)
    seen: dict[Tensor, str] = {}
    for index, tensors in found.items():
        for tensor, name in tensors.items():
            if seen.setdefault(tensor, name) != name:
                raise MupkitError(
                    f"{seen[tensor]} and {name} are tied, and in the plan they are not. "
                    f"{_PLAN_AGAIN}"
                )
            _require_shape(name, shapes[tensor], rules[index], width)
    _require_counts(model, found)
    _require_heads(model, width)


def no_rule(name: str) -> MupkitError:
    return MupkitError(
        f"mup_setup has no rule for {name!r}, so the model has other tensors, other tying or "
        f"another depth than the plan. {_PLAN_AGAIN}"
    )
