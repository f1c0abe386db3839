"""Hooks that measure each module's output and each attention's logits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, strided

from mupkit.check.records import LOGITS, ROOT
from mupkit.check.thresholds import THRESHOLDS
from mupkit.trace.attention import SOFTMAXES
from mupkit.trace.fused_attention import fused_logits, is_fused_attention
from mupkit.trace.identity import numbered
from mupkit.trace.state import hookable_modules
from mupkit.trace.tensor_utils import leaves
from mupkit.util.compat import (
    OperatorMode,
    beneath_other_modes,
    in_backward,
    operator_name,
    outside_modes,
)
from mupkit.util.sharding_compat import full_tensor

_QUERIES = 128  # attention is measured on the last queries only, to bound its memory

Totals = dict[str, tuple[float, float]]
"""By label, the sum of absolute values and the count. These add over ranks and micro-batches."""


def add_up(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for label, (total, count) in part.items():
            earlier_total, earlier_count = totals.get(label, (0.0, 0.0))
            totals[label] = earlier_total + total, earlier_count + count
    return totals


def means(totals: Totals) -> dict[str, float]:
    return {label: total / max(count, 1) for label, (total, count) in totals.items()}


def why_skipped(leaf: Any) -> str | None:
    """Return why an output cannot be measured, or None if it can."""
    if not isinstance(leaf, Tensor):
        return "None" if leaf is None else f"{type(leaf).__name__} object"
    if not leaf.is_floating_point():
        return f"{str(leaf.dtype).removeprefix('torch.')} tensor"
    if leaf.is_meta or leaf.is_nested or leaf.layout != strided:
        return "tensor without dense values"
    return None if leaf.numel() else "empty tensor"


def _is_mask(lowest: float, highest: float) -> bool:
    """Whether some entries dwarf the rest and are negative, as under an additive mask."""
    return lowest <= THRESHOLDS.mask_level and highest <= min(-lowest * 1e-4, 1e4)


def logits_taken(
    operator: Any, args: Any, kwargs: dict[str, Any], normalizer: str
) -> Tensor | None:
    """Return the attention logits that an operator normalizes, if it does."""
    if is_fused_attention(operator):
        return fused_logits(operator, args, kwargs, _QUERIES)
    if operator_name(operator) in (*SOFTMAXES, normalizer) and args[0].ndim > 2:
        logits: Tensor = args[0][..., -_QUERIES:, :]
        return logits
    return None


class _LogitSpy(OperatorMode):
    def __init__(self, meter: "OutputMeter", label: str, normalizer: str) -> None:
        super().__init__()
        self.meter, self.label, self.normalizer = meter, label, normalizer

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (logits := logits_taken(operator, args, kwargs, self.normalizer)) is not None:
            self.meter.add_logits(self.label, logits)
        return operator(*args, **kwargs)


class OutputMeter:
    """Sums the outputs' sizes. They stay on the device until `collect`, so a GPU waits once."""

    def __init__(self) -> None:
        self.skipped: dict[str, str] = {}
        self._pending: list[tuple[str, int | None, Tensor]] = []
        """A label, and then a count with [sum, min, max], or for logits None with [sum, n, n]."""
        self._calls: Counter[str] = Counter()
        self._spies: list[ExitStack | None] = []

    def new_pass(self) -> None:
        self._calls.clear()

    def add_logits(self, label: str, logits: Tensor) -> None:
        logits = logits.detach().float()
        masked = logits < THRESHOLDS.mask_level
        total, count = logits.masked_fill(masked, 0).abs().sum(), (~masked).sum().float()
        statistics = torch.stack([total, count, count])
        self._pending.append((numbered(label, self._calls), None, statistics))

    def on_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if in_backward():
            return
        label = numbered(name, self._calls)
        measured = []
        for path, leaf in leaves(output):
            if reason := why_skipped(leaf):
                self.skipped[label + path] = reason
            else:
                measured.append((path, leaf))
        for path, tensor in measured:
            with outside_modes():
                tensor = full_tensor(tensor.detach()).float()
                statistics = torch.stack([tensor.abs().sum(), *tensor.aminmax()])
            own_label = label + path if len(measured) > 1 else label
            self._pending.append((own_label, tensor.numel(), statistics))

    def start_spy(self, name: str, normalizer: str, *_: Any) -> None:
        # An inner attention module has its own spy; one is enough.
        if in_backward() or any(self._spies):
            self._spies.append(None)
        else:
            spying = ExitStack()
            spying.enter_context(beneath_other_modes(_LogitSpy(self, name + LOGITS, normalizer)))
            self._spies.append(spying)

    def stop_spy(self, *_: Any) -> None:
        if self._spies and (spying := self._spies.pop()):
            spying.close()

    @contextmanager
    def attached(self, model: nn.Module, attention: Mapping[str, str]) -> Iterator[None]:
        """Hook every module. `attention` has the operator that takes each attention's logits."""
        with ExitStack() as stack:
            for name, module in hookable_modules(model):
                label = name or ROOT
                if name in attention:
                    start = partial(self.start_spy, label, attention[name])
                    stack.enter_context(module.register_forward_pre_hook(start))
                    stack.enter_context(
                        module.register_forward_hook(self.stop_spy, always_call=True)
                    )
                stack.enter_context(module.register_forward_hook(partial(self.on_output, label)))
            for name, module in model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):
                    self.skipped[name or ROOT] = "TorchScript module"
            try:
                yield
            finally:
                while self._spies:  # Ctrl-C skips even `always_call` hooks
                    self.stop_spy()

    def collect(self) -> Totals:
        """Return what was measured since the last call."""
        pending, self._pending = self._pending, []
        self.new_pass()
        if not pending:
            return {}
        table = torch.stack([row.to(pending[0][2].device) for *_, row in pending]).tolist()
        kept = []
        for (label, count, _), (total, second, third) in zip(pending, table, strict=True):
            if count is not None and _is_mask(second, third):
                self.skipped[label] = "additive mask"
            else:
                kept.append({label: (total, count or second)})
        return add_up(kept)
