"""The plan: every scaling fact about one model, as plain data keyed by name."""

import math
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from mupkit.errors import MupkitError
from mupkit.scaling.plan import table
from mupkit.scaling.plan.entries import Multiplier, Part, TensorPlan
from mupkit.scaling.plan.rules import OPTIMIZERS, OptimizerRule, Scale, TensorRule, matrix_shape
from mupkit.util.stored import Versioned

if TYPE_CHECKING:
    import pandas as pd


class Plan(Versioned):
    """How one model is scaled from its base. `plan_of` returns it, and `Plan.load` reads it.

    A notebook shows it as tables, and `to_frame` gives a row for each tensor.

    Args:
        width, base_width, depth, base_depth, depth_alpha, init_scale: As for `parametrize`.
        embedding_lr_exponent: As for `parametrize`.
        folded: Whether multipliers live in the weights, where those can absorb them.
        tensors: By parameter name: its role, its ratios to the base, and its factors.
        multipliers: The constants of the forward pass.
        zeroed: The weights that start at zero.
        notes: What a reader should know, such as dimensions that stayed fixed.

    Raises:
        MupkitError: From `load` and `from_dict`, if the plan is damaged or from a newer mupkit;
            from `to_frame`, if the optimizer's name is unknown.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> plan = mupkit.plan_of(mupkit.parametrize(build, width=128, base_width=32))
        >>> plan.save("plan.json")
        >>> mupkit.Plan.load("plan.json").factor("1.weight", "adam")
        0.25
        >>> plan
        Plan(width=128, base_width=32, tensors=6, multipliers=1)
        >>> plan.to_frame().query("role == 'hidden'")[["tensor", "lr_factor"]].values.tolist()
        [['1.weight', 0.25]]
    """

    FORMAT = "plan"
    VERSION = 3

    width: PositiveInt
    base_width: PositiveInt
    depth: PositiveInt | None = None
    base_depth: PositiveInt | None = None
    depth_alpha: float = 1.0
    init_scale: float = 1.0
    embedding_lr_exponent: float = 0.0
    folded: bool = False
    tensors: dict[str, TensorPlan]
    multipliers: tuple[Multiplier, ...] = ()
    zeroed: tuple[Part, ...] = ()
    notes: tuple[str, ...] = ()

    def model_post_init(self, context: Any) -> None:
        """Resolve the factors that the plan lacks, as a new one does all of them."""
        for name, tensor in self.tensors.items():
            scale = Scale(
                tensor.m_in, tensor.m_out, tensor.m_depth, self.depth_alpha, tensor.m_experts
            )
            rules = [rule for rule in OPTIMIZERS.values() if rule.family not in tensor.factors]
            missing = {rule.family: rule.factors(tensor.role, scale) for rule in rules}
            self.tensors[name] = tensor.model_copy(update={"factors": tensor.factors | missing})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.model_post_init(None)

    def __repr__(self) -> str:
        facts: dict[str, Any] = {"width": self.width, "base_width": self.base_width}
        if self.depth:
            facts |= {"depth": self.depth, "base_depth": self.base_depth}
        if not self.folded:
            facts["folded"] = False
        facts |= {"tensors": len(self.tensors), "multipliers": len(self.multipliers)}
        return f"Plan({', '.join(f'{key}={value}' for key, value in facts.items())})"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from mupkit.view import html  # training never needs the template library

        title = f"Plan: width {self.width} from base width {self.base_width}"
        if self.depth and self.base_depth:
            title += f", depth {self.depth} from base depth {self.base_depth}"
        tensors = table.of_tensors(self._rows(OPTIMIZERS["adamw"]), self.tensors)
        multipliers = table.of_multipliers(self.multipliers, folded=self.folded)
        return html.cell(title, [], [tensors, multipliers], self.notes)

    def _rows(self, rule: OptimizerRule) -> list[table.TensorRow]:
        zeroed = {part.parameter for part in self.zeroed if part.columns is None}
        multipliers = table.local_multipliers(self.tensors, self.in_forward)
        rows = []
        for name, tensor in self.tensors.items():
            factors = self.tensor_rule(name, rule, {})
            absorbed = tensor.absorbed
            decay = 1 / factors.lr
            if rule.coupled_decay:
                decay *= absorbed ** (rule.absorbed_power - 2)
            std = tensor.std * self.init_scale * absorbed or math.nan
            rows.append(
                table.TensorRow(
                    tensor=name,
                    role=tensor.role,
                    shape=tensor.shape,
                    base_shape=tensor.base_shape,
                    std=0.0 if name in zeroed else std,
                    multiplier=multipliers[name],
                    lr_factor=factors.lr,
                    decay_factor=decay,
                    eps_factor=math.nan if factors.eps is None else factors.eps / absorbed,
                )
            )
        return rows

    def to_frame(self, optimizer: str = "adamw") -> "pd.DataFrame":
        """Return a table with one row for each tensor.

        Args:
            optimizer: The one whose factors to give: "adamw", "adam", "sgd" or "muon".

        Returns:
            The columns `tensor`, `role`, `shape` and `base_shape`; the `std` that it starts at,
            which is NaN for a constant; the forward `multiplier` at its module; and `lr_factor`,
            `decay_factor` and `eps_factor`, which multiply the base model's settings.
        """
        import pandas as pd

        if optimizer not in OPTIMIZERS:
            raise MupkitError(f"optimizer is one of {', '.join(OPTIMIZERS)}, not {optimizer!r}.")
        rows = self._rows(OPTIMIZERS[optimizer])
        return pd.DataFrame(rows, columns=table.TensorRow._fields)

    @property
    def frame(self) -> "pd.DataFrame":
        """One row for each tensor, with AdamW's factors: `to_frame()`."""
        return self.to_frame()

    @property
    def in_forward(self) -> tuple[Multiplier, ...]:
        """The multipliers that act while the model runs. A folded plan has none, as a rule."""
        return tuple(m for m in self.multipliers if m.hooked or not self.folded)

    @property
    def in_weights(self) -> tuple[Multiplier, ...]:
        """The multipliers that are folded into the weights."""
        return tuple(m for m in self.multipliers if self.folded and not m.hooked)

    @property
    def is_at_base(self) -> bool:
        """Whether the model has the size at which it is tuned."""
        return (self.width, self.depth) == (self.base_width, self.base_depth)

    def lr_factor(self, name: str, rule: OptimizerRule, options: dict[str, Any]) -> float:
        """Return the factor on a tensor's learning rate, for an optimizer with these options."""
        tensor = self.tensors[name]
        at_base, at_target = (
            rule.shape_factor(tensor.role, matrix_shape(shape, tensor.is_stack), options)
            for shape in (tensor.base_shape, tensor.shape)
        )
        absorbed = float(tensor.absorbed**rule.absorbed_power)
        chosen = (
            float(tensor.m_out**self.embedding_lr_exponent) if tensor.role == "embedding" else 1
        )
        return tensor.factors[rule.family].lr * at_base / at_target * absorbed * chosen

    def tensor_rule(self, name: str, rule: OptimizerRule, options: dict[str, Any]) -> TensorRule:
        """Return all that an optimizer with these options needs for a tensor."""
        tensor = self.tensors[name]
        keys = (
            rule.group_keys(tensor.role, tensor.shape, tensor.is_stack) if rule.group_keys else {}
        )
        lr = self.lr_factor(name, rule, options)
        eps = tensor.factors[rule.family].eps
        return TensorRule(lr, eps, rule.absorbed_power, rule.coupled_decay, keys)

    def factor(self, name: str, quantity: str, muon_adjust: str | None = None) -> float:
        """Look up one factor on the base model's optimizer settings.

        Args:
            name: A parameter's name.
            quantity: An optimizer's name, for its learning rate, or "eps" for Adam's eps.
            muon_adjust: Muon's `adjust_lr_fn`.

        Returns:
            The factor, which is 1 at the base size unless a tuned constant is folded in.
        """
        if quantity == "eps":
            tensor = self.tensors[name]
            return (tensor.factors["adam"].eps or 1.0) / tensor.absorbed
        return self.lr_factor(name, OPTIMIZERS[quantity], {"adjust_lr_fn": muon_adjust})
