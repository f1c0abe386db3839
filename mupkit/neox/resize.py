"""One architecture at other widths and depths."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mupkit.errors import MupkitError
from mupkit.neox.model import GPTNeoX
from mupkit.neox.settings import GATED, Architecture


@dataclass(frozen=True)
class NeoXBuilder:
    """A `build` function for the built-in GPT-NeoX-style model: (width, depth) -> model.

    Args:
        config: The architecture, at any size.
        heads: The number of heads, if it stays fixed.
        head_size: Otherwise, their size.
        checkpoint_activations: Recompute each block in the backward pass.

    Raises:
        MupkitError: When called with a width that does not divide into heads.

    Example:
        >>> from mupkit.neox.settings import Architecture
        >>> config = Architecture(num_layers=2, hidden_size=64, num_attention_heads=4)
        >>> NeoXBuilder(config, head_size=16)(128).config.num_attention_heads
        8
    """

    config: Architecture
    heads: int | None = None
    head_size: int | None = None
    checkpoint_activations: bool = False

    def architecture(self, width: int, depth: int | None = None) -> Architecture:
        """Return the config at another size."""
        config = self.config
        heads = self.heads or max(1, width // (self.head_size or 1))
        group = min(config.num_attention_heads // config.kv_heads, self.heads or heads)
        changes: dict[str, Any] = {
            "hidden_size": width,
            "num_layers": depth or config.num_layers,
            "num_attention_heads": heads,
            "num_kv_heads": 1 if config.kv_heads == 1 else heads // group,
        }
        if width != config.hidden_size:
            # Rounding up to a multiple would distort the MLP's share of a narrow model.
            inner = max(1, round(config.mlp_size * width / config.hidden_size))
            changes["intermediate_size"] = inner * (3 if config.activation in GATED else 1)
            changes |= {"expansion_factor": None, "mlp_multiple_of": 1}
        try:
            resized = Architecture.model_validate(config.model_dump() | changes)
        except ValidationError as error:
            raise MupkitError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error
        if self.head_size and resized.head_size != self.head_size:
            raise MupkitError(f"it must be a multiple of the head size, {self.head_size}")
        return resized

    def __call__(self, width: int, depth: int | None = None) -> GPTNeoX:
        config = self.architecture(width, depth)
        return GPTNeoX(config, checkpoint_activations=self.checkpoint_activations)
