"""The target's batch and length against the proxy's, and what each rule makes of that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.scaling.plan.rules import Scale
from mupkit.transfer.hyperparameters import is_valid
from mupkit.tuning.batch_rules import BATCH_RULES, RATIOS, Exponents, Ratio, Values

_FAR = 4
"""A target is far outside at more than this factor beyond the ratios that the sweep tried."""
_LEAST_BETA2 = 0.5
_WORDS = {"batch": "tokens in a step", "tokens": "tokens in the run"}
_FLAGS = {
    "batch_size": "--batch-size (or --data-parallel, beside a micro-batch)",
    "seq_length": "--seq-length",
    "steps": "--steps",
}


class RunSize(NamedTuple):
    """A run's batch and length. None stands for what is not known."""

    batch_size: int | None = None
    seq_length: int | None = None
    steps: int | None = None


@dataclass(frozen=True)
class SizeChange:
    """The step from the proxy's batch and length to the target's."""

    proxy: RunSize
    target: RunSize
    exponents: Exponents

    def _ratio(self, key: str) -> float | None:
        before, after = getattr(self.proxy, key), getattr(self.target, key)
        return after / before if before and after else None

    @property
    def ratios(self) -> dict[Ratio, float]:
        """Return the known ratios. An unknown sequence length is taken to stay as it was."""
        rows, length, steps = map(self._ratio, RunSize._fields)
        if rows is None:
            return {}
        batch = rows * (length or 1)
        return {"batch": batch, "tokens": batch * steps} if steps else {"batch": batch}

    def _unknown_sizes(self) -> list[str]:
        """Return a sentence for each side that does not give all of its sizes."""
        sentences = []
        if keys := [key for key in RunSize._fields if not getattr(self.proxy, key)]:
            sentences.append(f"The sweep does not record its {', '.join(keys)}.")
        if keys := [key for key in RunSize._fields if not getattr(self.target, key)]:
            flags = ", ".join(_FLAGS[key] for key in keys)
            sentences.append(f"The config does not give its {', '.join(keys)}; give {flags}.")
        return sentences

    def _obstacle(self, name: str, optimizer: str) -> str | None:
        """Return why the rule of this name has no answer, or None if it has one."""
        needed = {"none": (), "sqrt": ("batch",)}.get(name, RATIOS)
        if BATCH_RULES[name].needs_adam and optimizer != "adamw":
            return "It is derived for Adam."
        if name == "fitted" and not any(self.exponents.values()):
            return "The sweep varied neither batch nor length."
        if any(ratio not in self.ratios for ratio in needed):
            return " ".join(self._unknown_sizes())
        return None

    def apply(self, name: str, values: Values, optimizer: str) -> Values:
        """Return the settings that a rule covers, scaled. Raise if it has no answer."""
        if obstacle := self._obstacle(name, optimizer):
            raise MupkitError(obstacle)
        scale = Scale(batch=self.ratios.get("batch", 1.0), tokens=self.ratios.get("tokens", 1.0))
        scaled = BATCH_RULES[name].apply(values, scale, self.exponents)
        for key, value in scaled.items():
            if not is_valid(key, value):
                raise MupkitError(f"It gives {key} = {value:.4g}, which no run can use.")
        return scaled

    def _measured(self, ratio: Ratio) -> tuple[float, float]:
        """Return the least and the greatest value of a ratio that the sweep tried."""
        ends = [end for e in self.exponents.values() if ratio in e for end in e[ratio].measured]
        return min([1.0, *ends]), max([1.0, *ends])

    def _changes(self) -> list[str]:
        """Return a phrase for each way in which the target's run differs from the proxy's."""
        changed = {r: value for r, value in self.ratios.items() if not math.isclose(value, 1)}
        if changed:
            return [f"{value:.4g} times the {_WORDS[ratio]}" for ratio, value in changed.items()]
        # Single sizes count where a ratio is unknown, or where two of them cancel.
        singles = {key: self._ratio(key) or 1 for key in RunSize._fields}
        return [f"{value:.4g} times the {key}" for key, value in singles.items() if value != 1]

    def warnings(self, rule: str | None, scaled: Values) -> list[str]:
        """Return warnings about the change. `rule` is None unless the user named one."""
        warnings = []
        if unknown := self._unknown_sizes():
            consequence = "A change of batch or length would go unseen, and moves the best lr."
            warnings.append(" ".join([*unknown, consequence]))
        if rule is None and (changes := self._changes()):
            warnings.append(
                f"The target has {' and '.join(changes)}, and no rule was applied. muP does not "
                "carry settings across batch or length: choose a --batch-rule."
            )
        if rule == "sqrt" and not math.isclose(tokens := self.ratios.get("tokens", 1), 1):
            warnings.append(
                f"The square-root rule is for runs of equally many tokens, and the target has "
                f"{tokens:.4g} times the proxy's. That change is left out."
            )
        for ratio, value in self.ratios.items():
            least, most = self._measured(ratio)
            if not least / _FAR <= value <= most * _FAR:
                tried = f"{least:.4g} to {most:.4g}" if least < most else "only 1"
                warnings.append(
                    f"At {value:.4g} times the {_WORDS[ratio]}, the target lies far outside what "
                    f"the sweep measured ({tried}). No rule is known to hold that far."
                )
            held = [name for name in scaled if ratio not in self.exponents.get(name, ())]
            if rule == "fitted" and held and not math.isclose(value, 1):
                warnings.append(
                    f"The sweep fitted no exponent of {', '.join(held)} in {ratio}, so the change "
                    f"in the {_WORDS[ratio]} is left out."
                )
        if scaled.get("beta2", 1) < _LEAST_BETA2:
            warnings.append(
                f"The rule gives beta2 = {scaled['beta2']:.3g}, an average over less than two "
                "steps. It is derived for averages over many."
            )
        return warnings
