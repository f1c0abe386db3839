"""What a model needs to be in muP: its tensors' roles, the rules, and the `Plan` that they give."""

from mupkit.scaling.plan.entries import Columns, Multiplier, Part, TensorPlan
from mupkit.scaling.plan.plan import Plan

__all__ = ["Columns", "Multiplier", "Part", "Plan", "TensorPlan"]
