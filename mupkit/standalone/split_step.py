"""The script's groups are split by their tensors' factors, only for as long as step() runs."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import torch
from torch import Tensor

from mupkit.errors import MupkitError
from mupkit.scaling.runtime.step import ScaledStep
from mupkit.standalone.rule import Rule
from mupkit.standalone.shards import Span, may_be_padding, spans_by_address, spans_by_value

_SCALED_KEYS = ("lr", "weight_decay", "eps")
_PLAIN = (1.0, 1.0, 1.0)


class _Slice(NamedTuple):
    """A part of a flat tensor, which is stepped as a tensor of its own."""

    flat: Tensor
    entries: slice
    view: Tensor


def _cut(flat: Tensor, entries: slice, state: Any) -> _Slice:
    """Return a view with its own gradient and state, which share the flat tensor's memory."""
    view = flat.detach()[entries].requires_grad_(flat.requires_grad)
    view.grad = None if flat.grad is None else flat.grad[entries]
    for key, value in state.get(flat, {}).items():
        if torch.is_tensor(value):
            value = value[entries] if value.shape == flat.shape else value.clone()
        state[view][key] = value
    return _Slice(flat, entries, view)


def _put_back(part: _Slice, state: Any) -> None:
    """Enter a view's state into its flat tensor's, so that checkpoints are the script's own."""
    for key, value in state.pop(part.view, {}).items():
        whole = state[part.flat]
        if torch.is_tensor(value) and value.shape == part.view.shape:
            if key not in whole:
                whole[key] = value.new_zeros(part.flat.shape)
            if whole[key][part.entries].data_ptr() != value.data_ptr():
                whole[key][part.entries] = value
        elif torch.is_tensor(value) and value.numel() > 1:
            raise MupkitError(f"The optimizer's {key} cannot be cut into the tensors of a shard.")
        else:
            whole[key] = value


def _inner_optimizers(optimizer: Any) -> Iterator[Any]:
    """Yield those among an optimizer's attributes that have a scaled step of their own."""
    for value in vars(optimizer).values():
        values = list(value.values()) if type(value) is dict else value
        for item in values if isinstance(values, (list, tuple)) else [value]:
            is_scaled = isinstance(item, torch.optim.Optimizer) and "mup_keep_alive" in vars(item)
            if is_scaled and item is not optimizer:
                yield item


def members_of(optimizer: Any) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


class SplitStep(ScaledStep):
    """Steps each tensor with the factors of its rule. The groups may hold masters or shards."""

    stepping = 0
    """The number of optimizers that are inside such a step."""

    def __init__(self) -> None:
        self.rules: dict[Tensor, Rule] = {}
        self.built: list[list[Tensor]] = []
        """The groups' tensors, before an engine put others in their places."""
        self.lrs: dict[Tensor, tuple[float, float]] | None = None
        """Unless None, a step enters each tensor's lr: the script's, and the one that it used."""
        self._spans: dict[Tensor, list[Span]] = {}
        self.own_groups: list[dict[str, Any]] | None = None
        """The script's, while their parts stand in their place."""
        self._firsts: list[tuple[dict[str, Any], ...]] = []
        """Each group, its first part, and that part as it was before the step."""
        self._slices: list[_Slice] = []

    def _factors(self, tensor: Tensor) -> tuple[float, ...]:
        rule = self.rules.get(tensor)
        return (rule.lr, rule.decay, rule.eps) if rule else _PLAIN

    def _spans_of(self, tensor: Tensor) -> list[Span]:
        """Return what one of the optimizer's tensors stands for: itself, unless it is a master."""
        if self._spans.get(tensor):
            return self._spans[tensor]
        if tensor in self.rules or any(tensor is t for group in self.built for t in group):
            spans = [Span(0, tensor.numel(), tensor)]
        else:
            trained = [t for group in self.built for t in group if t.requires_grad]
            claimed = {span.tensor for spans in self._spans.values() for span in spans}
            unclaimed = [t for t in trained if t not in claimed]
            spans = spans_by_address(tensor, trained) or spans_by_value(tensor, unclaimed)
        self._spans[tensor] = spans
        return spans

    def _pieces(self, optimizer: Any, held: list[Tensor]) -> Iterator[tuple[Any, Tensor]]:
        """Yield the factors of each tensor in a group, or those of each slice of a flat one."""
        for tensor in held:
            starts: list[tuple[Any, int]] = []
            for span in self._spans_of(tensor):
                if not starts or starts[-1][0] != self._factors(span.tensor):
                    starts.append((self._factors(span.tensor), span.start if starts else 0))
            if len(starts) < 2:
                yield starts[0][0] if starts else _PLAIN, tensor
                continue
            ends = [start for _, start in starts[1:]] + [tensor.numel()]
            for (factors, start), end in zip(starts, ends):
                self._slices.append(_cut(tensor, slice(start, end), optimizer.state))
                yield factors, self._slices[-1].view

    def _stood_for(self, held: list[Tensor]) -> list[Tensor]:
        """Return the model's tensors that a group steps, on this rank or on others."""
        found = {span.tensor for tensor in held for span in self._spans[tensor]}
        if all(tensor in found for tensor in held) or any(hasattr(t, "ds_shape") for t in found):
            return list(found)
        return [t for group in self.built if not found.isdisjoint(group) for t in group]

    def _split(self, optimizer: Any, group: dict[str, Any]) -> Iterator[dict[str, Any]]:
        members: dict[Any, list[Tensor]] = {}
        for factors, tensor in self._pieces(optimizer, group["params"]):
            members.setdefault(factors, []).append(tensor)
        models: dict[Any, list[Tensor]] = {}
        for tensor in self._stood_for(group["params"]) if self.lrs is not None else ():
            models.setdefault(self._factors(tensor), []).append(tensor)
        for factors in sorted({*members, *models}, reverse=True):
            part = {**group, "params": members.get(factors, [])}
            for key, factor in zip(_SCALED_KEYS, factors):
                if factor != 1 and isinstance(group.get(key), (int, float, Tensor)):
                    part[key] = group[key] * factor
            if self.lrs is not None:
                part["model_params"] = models.get(factors, [])  # for whoever watches the step
                by_mupkit = group["width_mult"] if "mup" in group else 1  # its step divides next
                lrs = float(group["lr"] or 0) / by_mupkit, float(part["lr"] or 0) / by_mupkit
                self.lrs.update(dict.fromkeys(part["model_params"], lrs))
            yield part

    def _note_other_ranks(self, optimizer: Any, inner: set[Tensor]) -> None:
        """Count what only other ranks step as stepped, if all that is here is accounted for."""
        if self.lrs is None:
            return
        built = [tensor for group in self.built for tensor in group]
        is_known = all(t in self.rules or self._spans.get(t) for t in members_of(optimizer))
        if is_known or may_be_padding(built):
            lr = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
            for tensor in built:
                if not (hasattr(tensor, "ds_shape") or tensor in inner):
                    self.lrs.setdefault(tensor, (lr, 0.0))

    def scale(self, optimizer: Any) -> None:
        self.restore(optimizer)
        inner = {t for other in _inner_optimizers(optimizer) for t in members_of(other)}
        groups, self._firsts = [], []
        for group in optimizer.param_groups:
            # What an optimizer inside this one holds is scaled there.
            is_own = "lr" in group and inner.isdisjoint(group["params"])
            parts = list(self._split(optimizer, group)) if is_own else []
            groups += parts or [group]
            if parts:
                self._firsts.append((group, parts[0], dict(parts[0])))
        self._note_other_ranks(optimizer, inner)
        self.own_groups = list(optimizer.param_groups)
        optimizer.param_groups[:] = groups
        SplitStep.stepping += bool(self._firsts)

    def restore(self, optimizer: Any) -> None:
        if self.own_groups is None:
            return
        SplitStep.stepping -= bool(self._firsts)
        optimizer.param_groups[:], self.own_groups = self.own_groups, None
        # Some optimizers keep state in their groups, such as the count of steps.
        for group, after, before in self._firsts:
            for key in after.keys() - {"params"}:
                if before.get(key) is group.get(key):
                    group[key] = after[key]
        slices, self._slices = self._slices, []
        while slices:
            _put_back(slices.pop(), optimizer.state)
