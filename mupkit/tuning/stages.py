"""A sweep from start to end: grid, search, confirmation, and other batch sizes and lengths."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from mupkit.tuning import doubts
from mupkit.tuning.curves import Curve, follow
from mupkit.tuning.design import Design
from mupkit.tuning.exponents import LR_FACTOR, fit_exponents, follow_sizes
from mupkit.tuning.fits import Estimate, Fit, fit_grid
from mupkit.tuning.search import centre, leaders, propose, search_ranges
from mupkit.tuning.trials import Settings, Trial, TrialResult, mean_score
from mupkit.tuning.tuned import Exponent, Ratio, Tuned

Proposal = Callable[[int, Sequence[TrialResult]], Trial]
"""(a search trial's number, the search's results so far) -> that trial."""
STAGES = ("grid", "search", "confirm", "vary")
_GRID = "the grid's optimum"
_CONFIRMED_TRIALS = 2


class Runner(Protocol):
    """Trains the trials that have no stored result."""

    def measure(self, trials: Sequence[Trial]) -> list[TrialResult]: ...

    def search(self, count: int, proposal: Proposal) -> list[TrialResult]: ...


@dataclass(frozen=True)
class Candidate:
    name: str
    settings: Settings
    losses: dict[int, float]
    """By size, the mean over the fresh seeds."""


@dataclass
class Findings:
    """What the stages of one sweep found."""

    design: Design
    grid: list[TrialResult]
    fits: dict[str, dict[int, Fit]]
    """The grid's, by parametrization and size."""
    search: list[TrialResult] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    """The winner is first."""
    confirmation: list[TrialResult] = field(default_factory=list)
    winner_curves: list[Curve] = field(default_factory=list)
    """The winner's learning rate, at the sizes at which it was confirmed."""
    size_curves: list[Curve] = field(default_factory=list)
    best: dict[str, Estimate] = field(default_factory=dict)
    """Empty if nothing trained."""
    exponents: dict[str, dict[Ratio, Exponent]] = field(default_factory=dict)
    grid_warnings: dict[str, list[str]] = field(default_factory=dict)
    """By parametrization."""
    later_warnings: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return {name: estimate.value for name, estimate in self.best.items()}

    @property
    def warnings(self) -> list[str]:
        """The reasons to doubt the result, without the control's."""
        return self.grid_warnings["mup"] + self.later_warnings

    @property
    def base_fit(self) -> Fit:
        return next(iter(self.fits["mup"].values()))

    def by_stage(self) -> list[tuple[str, TrialResult]]:
        """Return each trial once, under the first stage that needed it."""
        stages = {
            "grid": self.grid,
            "search": self.search,
            "confirm": self.confirmation + [r for c in self.winner_curves for r in c.results],
            "vary": [result for curve in self.size_curves for result in curve.results],
        }
        rows: dict[str, tuple[str, TrialResult]] = {}
        for stage, results in stages.items():
            for result in results:
                rows.setdefault(result.key, (stage, result))
        return [*rows.values()]

    def on_grid(self, parametrization: str, size: int) -> list[TrialResult]:
        wanted, axis = (parametrization, size), self.design.grid.axis
        return [r for r in self.grid if (r.parametrization, getattr(r, axis)) == wanted]

    def as_tuned(self, base_width: int) -> Tuned:
        ends: dict[str, Any] = {name: (best.low, best.high) for name, best in self.best.items()}
        return Tuned(
            settings=self.settings,
            intervals={name: pair for name, pair in ends.items() if None not in pair},
            base_width=base_width,
            base_depth=self.design.grid.sizes[0].depth,
            batch_size=self.design.batch_size,
            steps=self.design.steps,
            exponents=self.exponents,
            warnings=self.warnings,
        )


def _grid(design: Design, runner: Runner) -> Findings:
    """Train the grid, and fit its optimum for each parametrization and size."""
    grid = design.grid
    found = Findings(design, runner.measure(grid.trials()), {})
    for name in grid.parametrizations:
        fits = found.fits[name] = {}
        warnings = found.grid_warnings[name] = []
        for size in grid.depths or grid.widths:
            results = found.on_grid(name, size)
            fits[size] = fit_grid(results, grid.space)
            warnings += doubts.of_grid(design, size, results, fits[size])
    found.grid_warnings["mup"] += doubts.of_transfer(design, found.fits["mup"])
    return found


def _search(found: Findings, runner: Runner) -> None:
    """Train the design's starting points, and then what Optuna proposes."""
    design = found.design

    def proposal(number: int, results: Sequence[TrialResult]) -> Trial:
        if number < len(design.starts):
            settings = design.defaults | found.base_fit.settings | design.starts[number]
        else:
            settings = propose(design, number, results)
        return Trial(**dict(design.grid.sizes[0]), seed=0, settings=settings, search=number)

    found.search = runner.search(design.grid.search, proposal)


def _candidates(found: Findings) -> dict[str, Settings]:
    """Return the settings that may be the best, by name, the least loss on seed 0 first."""
    design, best = found.design, leaders(found.search)
    ranked = [(r.loss, f"search trial {r.search}", r.settings) for r in best[:_CONFIRMED_TRIALS]]
    if math.isfinite(found.base_fit.loss):
        at_base = found.on_grid("mup", next(iter(found.fits["mup"])))
        loss = min(result.score for result in at_base if result.seed == 0)
        ranked.insert(0, (loss, _GRID, found.base_fit.settings))
    if len(best) > 1:
        ranked.append((math.inf, f"the mean of the best {len(best)}", centre(design, found.search)))
    ranked.sort(key=lambda entry: entry[0])
    return {name: design.defaults | settings for _, name, settings in ranked}


def _confirm(found: Findings, candidates: dict[str, Settings], runner: Runner) -> None:
    """Train the candidates on fresh seeds at two sizes, and rank them by that.

    The best of many trials was lucky too, and luck does not hold on other seeds and sizes.
    """
    grid = found.design.grid
    sizes = grid.sizes[:2]
    found.confirmation = runner.measure(
        [
            Trial(**dict(size), seed=seed, settings=settings)
            for settings in candidates.values()
            for size in sizes
            for seed in grid.fresh_seeds
        ]
    )
    for name, settings in candidates.items():
        own = [result for result in found.confirmation if result.settings == settings]
        losses = {getattr(s, grid.axis): mean_score(r for r in own if r.size == s) for s in sizes}
        found.candidates.append(Candidate(name, settings, losses))
    found.candidates.sort(key=lambda candidate: sum(candidate.losses.values()))
    losses = found.candidates[0].losses
    if len(sizes) == 1:
        found.later_warnings.append(
            f"the winner is not confirmed at a second {grid.axis}; add one."
        )
    elif losses[max(losses)] > losses[min(losses)]:
        found.later_warnings.append(
            f"the winner is worse at {grid.axis} {max(losses)} than at {min(losses)}. The trials "
            "may be too short for size to pay."
        )


def _estimates(found: Findings, name: str, winner: Settings) -> dict[str, Estimate]:
    """Give the winner's settings intervals. A searched one's is the span of the leaders."""
    design = found.design
    estimates = {key: Estimate(value=value, tried=value) for key, value in winner.items()}
    if name == _GRID:
        return estimates | found.base_fit.estimates
    for key, ends in search_ranges(design).items():
        values: list[Any] = [(design.defaults | r.settings)[key] for r in leaders(found.search)]
        if len(set(values)) == 1:
            values += ends  # leaders that share one starting value say nothing about it
        estimates[key] = estimates[key].model_copy(update={"low": min(values), "high": max(values)})
    found.later_warnings += doubts.of_search(design, winner)
    return estimates


def _refit_lr(found: Findings, lr: str, runner: Runner) -> None:
    """Fit the winner's learning rate on its own curve, since it moves with the other settings."""
    grid = found.design.grid
    starts = dict.fromkeys(grid.sizes[:2], found.settings)
    curves = found.winner_curves = follow(lr, LR_FACTOR, starts, grid.fresh_seeds, runner.measure)
    found.best[lr] = curves[0].optimum
    if not curves[0].is_bracketed:
        found.later_warnings.append(f"the winner's loss has no clear minimum in {lr}.")
    fits = {getattr(curve.size, grid.axis): curve.fit for curve in curves}
    found.later_warnings += [f"for the winner, {w}" for w in doubts.of_transfer(found.design, fits)]


def run_stages(design: Design, runner: Runner) -> Findings:
    """Run each stage. Its trials follow from the results before it, so a second call resumes."""
    found = _grid(design, runner)
    _search(found, runner)
    candidates = _candidates(found)
    if not candidates:
        return found
    name = next(iter(candidates))
    if design.grid.confirm:
        _confirm(found, candidates, runner)
        name = found.candidates[0].name
        if math.isinf(sum(found.candidates[0].losses.values())):
            found.later_warnings.append("every candidate diverged when it was trained again.")
            return found
    elif name != _GRID:
        found.later_warnings.append("the search's winner is not confirmed on fresh seeds.")
    found.best = _estimates(found, name, candidates[name])
    winner = found.settings
    if design.grid.confirm and design.lr_name:
        _refit_lr(found, design.lr_name, runner)
    found.size_curves = follow_sizes(design, winner, runner.measure)
    found.exponents, warnings = fit_exponents(design, found.size_curves)
    found.later_warnings += warnings
    return found
