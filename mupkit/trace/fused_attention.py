"""Read the arguments of a fused attention kernel: SDPA's, flash-attn's or FlexAttention's."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mupkit.util.compat import argument_names, operator_name

_FLEX = "flex_attention"


class Layout(NamedTuple):
    """What a family of kernels calls its arguments."""

    tensors: tuple[str, str, str]
    scale: str
    causal: str
    heads_first: bool
    """Whether the heads' axis comes before that of the positions."""


_SDPA = Layout(("query", "key", "value"), "scale", "is_causal", heads_first=True)
_VARLEN = _SDPA._replace(heads_first=False)
_FLASH = Layout(("q", "k", "v"), "softmax_scale", "causal", heads_first=False)
_FLEX_ARGUMENTS = (*_SDPA.tensors, "score_mod", "block_mask", "scale", "options", "score_buffers")


def _layout(function: Any) -> Layout | None:
    name = operator_name(function)
    if name.startswith("_scaled_dot_product") or name == _FLEX:
        return _SDPA
    if name == "_varlen_attn":
        return _VARLEN
    if function.namespace == "aten":
        return None
    # Each build of flash-attn has a namespace of its own, and all share these arguments.
    arguments = argument_names(function)
    is_flash = arguments[:3] == list(_FLASH.tensors) and _FLASH.scale in arguments
    return _FLASH if is_flash else None


def is_fused_attention(function: Any) -> bool:
    return _layout(function) is not None


def _given(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Layout, dict[str, Any]]:
    """Return a kernel's layout, and its arguments by name."""
    layout = _layout(function)
    assert layout
    names = _FLEX_ARGUMENTS if operator_name(function) == _FLEX else argument_names(function)
    return layout, dict(zip(names, args, strict=False)) | kwargs


def _slope(score_mod: Callable[..., Tensor], buffers: Any, device: torch.device) -> float:
    """Return what FlexAttention's `score_mod` multiplies a small score by. A bias drops out."""
    step = 2**-4
    first = torch.zeros((), dtype=torch.int, device=device)  # batch, head, query and key
    scores = (torch.full((), size, device=device) for size in (step, -step))
    with torch.no_grad():
        above, below = (float(score_mod(score, *[first] * 4, *buffers)) for score in scores)
    slope = (above - below) / (2 * step)
    return slope if math.isfinite(slope) else 0.0


def kernel_scale(function: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Return the factor that a fused kernel puts on query times key; 0 if it cannot be read."""
    layout, given = _given(function, args, kwargs)
    query = given[layout.tensors[0]]
    scale = float(given.get(layout.scale) or query.shape[-1] ** -0.5)
    if "score_mod" in given:
        scale *= _slope(given["score_mod"], given.get("score_buffers", ()), query.device)
    return scale


def fused_logits(function: Any, args: Any, kwargs: dict[str, Any], queries: int) -> Tensor:
    """Return the logits of a fused kernel's last `queries` queries, by head.

    Windows, block masks and the ends of packed sequences are ignored: they leave the size alone.
    """
    layout, given = _given(function, args, kwargs)
    query, key = (given[name].detach() for name in layout.tensors[:2])
    if not layout.heads_first:
        query, key = query.transpose(-3, -2), key.transpose(-3, -2)
    rows = query.shape[-2]
    key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
    logits = query[..., -queries:, :].float() @ key.float().mT
    logits = logits * kernel_scale(function, args, kwargs)
    mask = given.get("attn_mask", given.get("attn_bias"))
    if mask is not None:
        logits = logits + mask[..., -queries:, :]
    if given.get(layout.causal):
        visible = torch.ones_like(logits, dtype=torch.bool).tril(rows - logits.shape[-2])
        logits = logits.masked_fill(~visible, -math.inf)
    return logits
