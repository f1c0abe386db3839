"""The coordinate check."""

from collections.abc import Callable, Iterable, Sequence
from itertools import cycle, islice
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.optim import Optimizer

from mupkit.check.allocator import reusing_memory
from mupkit.check.diagnose.health import module_of
from mupkit.check.diagnose.verdict import diagnose
from mupkit.check.given import one_optimizer
from mupkit.check.record import LOGITS
from mupkit.check.report import Report
from mupkit.check.run import Measurements, Setup, measure
from mupkit.check.schedule import MakeScheduler
from mupkit.engines.batches import Loss, default_loss
from mupkit.engines.local import Engine
from mupkit.errors import MupkitError
from mupkit.trace.state import forked_rng


def take_batches(data: Iterable[Any], count: int) -> list[Any]:
    """Drawn once, so that every width sees the same. A short source is repeated."""
    if isinstance(data, torch.Tensor | dict) or not isinstance(data, Iterable):
        raise MupkitError("data must be an iterable of batches; put a single batch in a list.")
    with forked_rng(0):
        batches = list(islice(cycle(data), count))
    if not batches:
        raise MupkitError("data holds no batch.")
    return batches


def _positive(values: Iterable[Any], what: str, least: int) -> list[int]:
    values = list(values)
    if not all(hasattr(v, "__index__") and v > 0 for v in values) or len(set(values)) < least:
        amount = "a positive integer" if least == 1 else "two or more different positive integers"
        raise MupkitError(f"{what} must be {amount}, not {values}.")
    return sorted({int(value) for value in values})


def _kinds(found: Measurements) -> dict[str, str]:
    """What each module is, for the picture's colours."""
    kinds: dict[str, str] = {}
    for size in sorted({run.size for run in found.runs})[-1:]:
        structure = found.structures[size]
        attention = tuple(f"{site.module}." for site in structure.attention.values())
        for tensor in structure.tensors.values():
            for use in tensor.uses:
                linear = "attention" if f"{use.module}.".startswith(attention) else "hidden"
                kind = {"lookup": "embedding", "gain": "norm", "product": linear}.get(use.kind)
                if kind:
                    kinds[use.module] = "readout" if use.kind == "product" and use.last else kind
    return kinds


def _frame(found: Measurements, width: int) -> pd.DataFrame:
    kinds = _kinds(found)

    def kind(label: str) -> str:
        return "attention logits" if LOGITS in label else kinds.get(module_of(label), "other")

    rows = [
        (run.size, run.seed, t, label, l1, kind(label))
        for run in found.runs
        for t, values in enumerate(run.l1, 1)
        for label, l1 in values.items()
    ]
    frame = pd.DataFrame(rows, columns=[found.axis, "seed", "t", "module", "l1", "kind"])
    if found.axis == "depth":
        frame.insert(0, "width", width)
    return frame


def coord_check(
    build: Callable[..., nn.Module],
    widths: Sequence[int],
    *,
    data: Iterable[Any],
    optimizer: Callable[[nn.Module], Optimizer | Sequence[Optimizer]],
    loss: Loss | None = None,
    scheduler: MakeScheduler | None = None,
    steps: int = 4,
    seeds: int | Sequence[int] = 3,
    depths: Sequence[int] | None = None,
    schedule_steps: int | None = None,
    engine: Engine | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Report:
    """Train briefly at several widths, and say whether the model is in muP, and if not, why.

    Args:
        build: width -> model, in any parametrization, made by anyone.
        widths: Two or more. The further apart, the sharper the verdict.
        data: Any iterable of batches. Every width sees the same ones.
        optimizer: model -> the optimizer that the real run uses, or a list of them.
        loss: (model, batch) -> scalar. The default takes (x, y) pairs and Hugging Face dicts.
        scheduler: optimizer -> the real run's scheduler. Its whole schedule is audited.
        steps: Forward passes to record; t = 1 is the initialization.
        seeds: How many, or which.
        depths: Check across depth instead, at the one width given, with build(width, depth).
        schedule_steps: The schedule's length, if it cannot be read off the scheduler.
        engine: One of `mupkit.engines`, to run under DeepSpeed, DDP or FSDP2.
        progress: Called with the width (or depth) and the seed of each finished run.
    """
    widths = _positive(widths, "widths", 1 if depths else 2)
    if depths and len(widths) > 1:
        raise MupkitError(f"A check across depths takes one width, not {widths}.")
    chosen = (
        list(seeds) if isinstance(seeds, Iterable) else list(range(*_positive([seeds], "seeds", 1)))
    )
    if not chosen:
        raise MupkitError("seeds is empty.")
    if schedule_steps is not None:
        _positive([schedule_steps], "schedule_steps", 1)
    setup = Setup(
        build=(lambda depth: build(widths[0], depth)) if depths else build,
        axis="depth" if depths else "width",
        sizes=_positive(depths, "depths", 2) if depths else widths,
        seeds=chosen,
        batches=take_batches(data, *_positive([steps], "steps", 1)),
        loss=loss or default_loss,
        optimizer=one_optimizer(optimizer),
        scheduler=scheduler,
        schedule_steps=schedule_steps,
        engine=engine or Engine(),
        progress=progress or (lambda size, seed: None),
    )
    with torch.enable_grad(), reusing_memory():
        found = measure(setup)
    result = diagnose(found)
    for audit in list(found.schedules.values())[:1]:
        result.notes.append(f"The schedule was audited over {len(audit.rates) - 1} steps.")
    if found.start:
        result.notes.append(f"Training began at the end of the warm-up, step {found.start}.")
    return Report(
        findings=result.findings,
        doubts=result.doubts,
        notes=result.notes,
        frame=_frame(found, widths[0]),
        shares=result.shares,
        skipped=found.skipped,
        settings={
            "axis": setup.axis,
            "widths": widths,
            "depths": setup.sizes if depths else None,
            "steps": steps,
            "seeds": chosen,
            "engine": setup.engine.describe(),
            "interrupted": found.interrupted,
        },
    )
