"""Find the layers for which the rules' assumptions fail. Each function returns warnings."""

import math
from collections.abc import Iterator
from statistics import mean

from mupkit import names
from mupkit.scaling.forward import branches_of
from mupkit.scaling.model_trace import ModelTrace, fixed_outputs
from mupkit.scaling.plan import Plan
from mupkit.trace.attention import multiplies_activations
from mupkit.trace.flow import factor_of, upstream
from mupkit.trace.identity import Pairing, Shapes
from mupkit.trace.replay import is_normalized
from mupkit.trace.residual import find_injections
from mupkit.trace.tape import Op

NO_TRANSFER = "Settings will not carry over to other widths."


def added_layers(base: Shapes, target: Shapes) -> Iterator[str]:
    if base.keys() != target.keys():
        stacks = {tensor.stack for tensor in Pairing(target, base).ids.values()}
        where = names.summarize(sorted(stacks or target.keys() ^ base.keys()))
        yield (
            f"The blocks in {where} change with the width, and get no depth rule. Let build take "
            "(width, depth), and pass depth and base_depth."
        )


def stream_injections(deep: ModelTrace, tuned: ModelTrace, m_depth: float) -> Iterator[str]:
    """`deep` and `tuned` are at the target's depth and at the base depth."""
    if deep.tape and tuned.tape:
        ours = find_injections(deep.tape, branches_of(deep))
        theirs = find_injections(tuned.tape, branches_of(tuned))
        at_depth, at_base = (mean(found.values() or [1.0]) for found in (ours, theirs))
        has_rule = math.isclose(at_depth * m_depth, at_base, rel_tol=0.1)
        if len(ours) != len(theirs) and not has_rule:
            where = names.summarize(op.call.name for op in max(ours, theirs, key=len))
            yield (
                f"In {where}, each block adds to the residual stream something besides a branch, "
                "such as the embedding, and that gets no depth rule. Multiply it by "
                "base depth / depth in the model, or keep the depth fixed."
            )


def normalized_layers(traced: ModelTrace, plan: Plan) -> Iterator[str]:
    """A norm takes the 1/m out again, so the layer's change outgrows its start."""
    normalized = []
    for name, tensor in plan.tensors.items():
        if tensor.role in ("readout", "latent") or tensor.tied_readout:
            for use in traced.uses_of(name, "matmul"):
                start = (use.after or [use.op])[-1].outputs[0]
                for op in traced.until_layers(start) - traced.layers.keys():
                    divides = op.name in ("div", "mul") or op.name.endswith("_norm")
                    whole = divides and op.outputs[0].tensor.shape == start.tensor.shape
                    if "batch_norm" in op.name or (whole and is_normalized(start, op.outputs[0])):
                        normalized.append(name)
    if normalized:
        yield (
            f"{names.summarize(normalized, plan.tensors)} has no sound rule: its output has a "
            f"fixed size and is then normalized, which undoes its 1/m. {NO_TRANSFER} Let that size "
            "grow with the width, or tune near the target's width."
        )


def _averages(op: Op) -> bool:
    """A sum that is then scaled counts too. `drifting_layers` judges its constant."""
    scaled = op.name == "sum" and factor_of(op.outputs[0].consumers) != 1
    return scaled or op.name == "mean" or "avg_pool" in op.name


def missing_readout(base: ModelTrace, second: ModelTrace, plan: Plan) -> Iterator[str]:
    """An output of fixed size must come from the width through a 1/m."""

    def ends_path(op: Op) -> bool:
        return op in second.layers or multiplies_activations(op) or _averages(op)

    wide = []
    for value in fixed_outputs(base, second):
        reached = upstream(value, stop=ends_path) if value.tensor.ndim else set()
        for use in (use for op, use in second.layers.items() if op in reached):
            tensor = plan.tensors[use.parameter]
            is_readout = tensor.tied_readout and use.kind == "matmul"
            if tensor.m_out != 1 and not is_readout:
                wide.append(use.parameter)
    if wide:
        yield (
            f"{names.summarize(wide, plan.tensors)} has no sound rule: its result grows with the "
            f"width, and reaches an output of fixed size through no readout. {NO_TRANSFER} End the "
            "model in a linear layer, or in a mean over the width."
        )
