"""A sweep from start to end: grid, search, confirmation, and other batch sizes and lengths."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mupkit.tuning.adaptive import explore
from mupkit.tuning.batch_rules import Exponent, Ratio
from mupkit.tuning.curves import Curve, Measure, follow
from mupkit.tuning.design import Design
from mupkit.tuning.exponents import LR_FACTOR, fit_exponents, follow_sizes
from mupkit.tuning.fitting.analysis import Analysis, Estimate
from mupkit.tuning.fitting.conclusion import Conclusion, conclude, with_retest
from mupkit.tuning.grid_runs import fit_trials
from mupkit.tuning.search import (
    Proposer,
    at_range_ends,
    centre,
    leaders,
    rivals_among,
    rounds,
    search_ranges,
)
from mupkit.tuning.trials import FailedTrial, Settings, Trial, TrialResult, mean_score
from mupkit.tuning.tuned import Tuned, intervals_of

STAGES = ("grid", "search", "confirm", "vary")
_GRID = "the grid's optimum"
_CONFIRMED_TRIALS = 2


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
    fits: dict[str, Analysis]
    """The grid's, by parametrization."""
    search: list[TrialResult] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    """The winner is first."""
    confirmation: list[TrialResult] = field(default_factory=list)
    winner_curves: list[Curve] = field(default_factory=list)
    """The winner's learning rate, at the sizes at which it was confirmed."""
    winner_fit: Analysis | None = None
    """Of those curves together, if there are several."""
    size_curves: list[Curve] = field(default_factory=list)
    best: dict[str, Estimate] = field(default_factory=dict)
    """Empty if nothing trained."""
    exponents: dict[str, dict[Ratio, Exponent]] = field(default_factory=dict)
    later_warnings: list[str] = field(default_factory=list)
    failures: list[FailedTrial] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        return {name: estimate.value for name, estimate in self.best.items()}

    @property
    def conclusion(self) -> Conclusion:
        """The verdict on the muP grid, with what the later stages add to it."""
        found = conclude(self.fits["mup"])
        if self.winner_fit:
            found = with_retest(found, self.winner_fit, "For the winner on fresh seeds")
        doubts = found.doubts + self.later_warnings + self._of_failures() + self._of_short_trials()
        return replace(found, doubts=doubts)

    def _of_short_trials(self) -> list[str]:
        """Name the trials that may have been cut short, though their command ended with 0."""
        finished = [result for _, result in self.by_stage() if result.losses_given]
        most: dict[tuple[int | None, int | None], int] = {}
        for result in finished:
            length = result.batch_size, result.steps
            most[length] = max(most.get(length, 0), result.losses_given)
        short = [r for r in finished if r.losses_given < most[r.batch_size, r.steps]]
        if not short:
            return []
        worst = min(short, key=lambda result: result.losses_given)
        return [
            f"{len(short)} of {len(finished)} trials gave fewer losses than others, so they may "
            f"have stopped early. That with {worst.describe()} gave {worst.losses_given} of "
            f"{most[worst.batch_size, worst.steps]}. To run one again, delete its file, here "
            f"trials/{worst.key}.json, and resume."
        ]

    def _of_failures(self) -> list[str]:
        if not self.failures:
            return []
        axis = self.design.grid.axis
        counts = Counter(getattr(failed.trial, axis) for failed in self.failures)
        where = ", ".join(f"{counts[size]} at {axis} {size}" for size in sorted(counts))
        texts = [f"some trials failed, and are left out: {where}. Resume to try them again."]
        measured = {
            getattr(result, axis) for result in self.grid if result.parametrization == "mup"
        }
        if lost := ", ".join(str(size) for size in sorted(counts.keys() - measured)):
            texts.append(f"the verdict says nothing of {axis} {lost}, where no trial finished.")
        return texts

    @property
    def failure(self) -> str:
        """Why there are no best settings."""
        return self.later_warnings[-1] if self.later_warnings else self.conclusion.doubts[0]

    @property
    def grid_optimum(self) -> dict[str, Estimate] | None:
        """The muP grid's, at the least size. None if nothing trained there."""
        fit, base = self.fits["mup"], (self.design.grid.axis_values[0],)
        return fit.estimates(base) if base in fit.valleys else None

    @property
    def grid_settings(self) -> Settings:
        """The values of that optimum, or else the grid's first."""
        first = {name: values[0] for name, values in self.design.grid.space.items() if values}
        return first | {name: best.value for name, best in (self.grid_optimum or {}).items()}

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
        conclusion, base = self.conclusion, (self.design.grid.axis_values[0],)
        tuned = Tuned(
            settings=self.settings,
            intervals=intervals_of(self.best),
            base_width=base_width,
            base_depth=self.design.grid.sizes[0].depth,
            batch_size=self.design.batch_size,
            steps=self.design.steps,
            exponents=self.exponents,
            warnings=conclusion.warnings,
        ).with_fit(self.fits["mup"], conclusion, base)
        if self.winner_fit and self.winner_fit.verdict == "drifts":
            return tuned.with_fit(self.winner_fit, conclusion, base)
        return tuned


def _fit_grid(design: Design, results: Sequence[TrialResult]) -> dict[str, Analysis]:
    """Fit a grid's trials, for each parametrization."""
    grid = design.grid
    return {
        name: fit_trials(
            [result for result in results if result.parametrization == name],
            grid.axis,
            grid.space,
            design.defaults,
            design.argument,
        )
        for name in grid.parametrizations
    }


def _search(found: Findings, measure: Measure, ranks: int) -> None:
    """Train the design's starting points, and then what Optuna proposes."""
    design = found.design
    if not design.grid.search:
        return
    proposer = Proposer(design)

    def proposal(number: int) -> Trial:
        if number < len(design.starts):
            settings = design.defaults | found.grid_settings | design.starts[number]
        else:
            settings = proposer.propose(number, found.search)
        return Trial(**dict(design.grid.sizes[0]), seed=0, settings=settings, search=number)

    for numbers in rounds(design.grid.search, ranks):
        found.search += measure([*map(proposal, numbers)], rivals_among(found.search))


def _candidates(found: Findings) -> dict[str, Settings]:
    """Return the settings that may be the best, by name, the least loss on seed 0 first."""
    design, best = found.design, leaders(found.search)
    ranked = [(r.loss, f"search trial {r.search}", r.settings) for r in best[:_CONFIRMED_TRIALS]]
    if found.grid_optimum is not None:
        at_base = found.on_grid("mup", design.grid.axis_values[0])
        loss = min((result.score for result in at_base if result.seed == 0), default=math.inf)
        ranked.insert(0, (loss, _GRID, found.grid_settings))
    if len(best) > 1:
        ranked.append((math.inf, f"the mean of the best {len(best)}", centre(design, found.search)))
    ranked.sort(key=lambda entry: entry[0])
    return {name: design.defaults | settings for _, name, settings in ranked}


def _confirm(found: Findings, candidates: dict[str, Settings], measure: Measure) -> None:
    """Train the candidates on fresh seeds at two sizes, and rank them by that.

    The best of many trials was lucky too, and luck does not hold on other seeds and sizes.
    """
    grid = found.design.grid
    sizes = grid.sizes[:2]
    found.confirmation = measure(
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
    # A failure is no high loss, so a candidate that has one leaves the others' order undecided.
    if any(
        map(math.isnan, (x for candidate in found.candidates for x in candidate.losses.values()))
    ):
        found.later_warnings.append("the winner is not confirmed, since trials for that failed.")
        return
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
        return estimates | (found.grid_optimum or {})
    for key, ends in search_ranges(design).items():
        values: list[Any] = [(design.defaults | r.settings)[key] for r in leaders(found.search)]
        if len(set(values)) == 1:
            values += ends  # leaders that share one starting value say nothing about it
        estimates[key] = estimates[key].model_copy(update={"low": min(values), "high": max(values)})
    found.later_warnings += at_range_ends(design, winner)
    return estimates


def _refit_lr(found: Findings, lr: str, measure: Measure) -> None:
    """Fit the winner's learning rate on its own curve, since it moves with the other settings."""
    grid = found.design.grid
    starts = dict.fromkeys(grid.sizes[:2], found.settings)
    curves = found.winner_curves = follow(lr, LR_FACTOR, starts, grid.fresh_seeds, measure)
    found.best[lr] = curves[0].optimum or found.best[lr]
    if not curves[0].is_bracketed:
        found.later_warnings.append(f"the winner's loss has no clear minimum in {lr}.")
    if len(curves) > 1:
        results = [result for curve in curves for result in curve.results]
        rates: Any = {result.settings[lr] for result in results}
        found.winner_fit = fit_trials(results, grid.axis, {lr: sorted(rates)})


def run_stages(design: Design, measure: Measure, ranks: int = 1) -> Findings:
    """Run each stage. Its trials follow from the results before it, so a second call resumes."""
    if design.grid.spans:
        design, results, warnings = explore(design, measure)
    else:
        results, warnings = measure(design.grid.trials()), []
    found = Findings(design, results, _fit_grid(design, results), later_warnings=warnings)
    _search(found, measure, ranks)
    candidates = _candidates(found)
    if not candidates:
        return found
    name = next(iter(candidates))
    if design.grid.confirm:
        _confirm(found, candidates, measure)
        name = found.candidates[0].name
        if math.isinf(sum(found.candidates[0].losses.values())):
            found.later_warnings.append("every candidate diverged when it was trained again.")
            return found
    elif name != _GRID:
        found.later_warnings.append("the search's winner is not confirmed on fresh seeds.")
    found.best = _estimates(found, name, candidates[name])
    winner = found.settings
    if design.grid.confirm and design.lr_name:
        _refit_lr(found, design.lr_name, measure)
    found.size_curves = follow_sizes(design, winner, measure)
    found.exponents, warnings = fit_exponents(design, found.size_curves)
    found.later_warnings += warnings
    return found
