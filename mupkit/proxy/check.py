"""The coordinate check of a config, beside a control that should fail; and the doctor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from mupkit.check.api import coord_check
from mupkit.check.arguments import Batches
from mupkit.check.budget import Effort
from mupkit.check.defaults import MOST_STEPS, STEPS, Default
from mupkit.check.doctor import doctor
from mupkit.check.observe.schedule_audit import MakeScheduler
from mupkit.check.report import Report
from mupkit.check.sizes import Grid
from mupkit.engines import Engine, world
from mupkit.errors import MupkitError, require
from mupkit.proxy import unused_settings
from mupkit.proxy.config import RunConfig
from mupkit.proxy.data.shards import exists
from mupkit.proxy.engine import EngineOptions, choose_engine, stage_count
from mupkit.proxy.memory import require_memory, tokens_in
from mupkit.proxy.model_inputs import TextBatches, longest_input, random_batches, token_table
from mupkit.proxy.models import ModelSpec, load_model
from mupkit.proxy.own_code import OwnCode
from mupkit.proxy.recipe import Recipe
from mupkit.proxy.training_data import load_mixture, training_sources
from mupkit.scaling.model.patch import plan_of
from mupkit.trace.state import require_module
from mupkit.util.folders import RUNS
from mupkit.util.runs import Progress


@dataclass(frozen=True)
class _Inputs:
    config: RunConfig
    model: ModelSpec
    widths: list[int]
    batches: list[Any]
    notes: list[str]


def _load_inputs(
    config: RunConfig, code: OwnCode, widths: Sequence[int], steps: int, rows: int | None = None
) -> _Inputs:
    """Return a small model, and a few batches for it.

    A file's learning rate, batch and vocabulary are for a long run, so only overrides count.
    """
    overrides, notes = config.overrides, unused_settings.in_check(config)
    rows = overrides.get("train_batch_size", rows)
    length = overrides.get("seq_length", 32)
    sources = training_sources(config)
    absent = [path for path in sources if path and not exists(path)]
    if absent and "data_path" not in overrides:
        sources = {path: weight for path, weight in sources.items() if path not in absent}
        instead = "the others are" if sources else "the built-in text is"
        notes += [f"The config's data path {path} is absent, so {instead} used." for path in absent]
    data = load_mixture(config, sources or {None: 1.0})
    notes += dict.fromkeys(note for corpus in data.corpora for note in corpus.notes)
    vocab_size = config.vocabulary(
        data, stated="padded_vocab_size" in overrides or not data.tokenizer
    )
    model = load_model(config.updated(seq_length=length), vocab_size, proxy=widths)
    notes += model.notes
    if (config.seq_length or 0) > length:
        notes.append(f"Sequences are shrunk from {config.seq_length} tokens to {length}.")
    widths = list(widths) or model.suitable_widths()
    model.require(widths)

    batches = Batches(code.batches()).first(steps) if code.batches else None
    if batches is None and model.vocab_size is None:
        narrow = model.at(widths[0])
        model = replace(model, vocab_size=token_table(narrow))
        if model.vocab_size is None:
            notes.append("The model takes no tokens, so its inputs are random. See --batches.")
            batches = random_batches(narrow, rows or 64, steps)
        else:
            length = longest_input(narrow, length)
            if data.tokenizer and data.tokenizer.vocab_size == 256 > model.vocab_size:
                notes.append(f"Bytes are wrapped into the model's {model.vocab_size} tokens.")
                wrapped = [
                    replace(c, shards=[c[: 1 << 24] % model.vocab_size]) for c in data.corpora
                ]
                data = replace(data, corpora=wrapped)
    if batches is None:
        batches = list(map(TextBatches(data, model, rows or 8, length), range(steps)))
    return _Inputs(config.with_lr(overrides.get("lr")), model, widths, batches, notes)


def _deepspeed_scheduler(config: RunConfig) -> MakeScheduler | None:
    if not (section := config.deepspeed_file.get("scheduler")):
        return None
    schedules = require("deepspeed.runtime.lr_schedules", "deepspeed")
    if not hasattr(schedules, section.get("type", "")):
        raise MupkitError(f"DeepSpeed has no scheduler {section.get('type')!r}.")
    return partial(getattr(schedules, section["type"]), **section.get("params", {}))


class Check:
    """A config's check. Making one refuses bad input, and `run` does the work."""

    def __init__(
        self,
        config: RunConfig,
        code: OwnCode,
        widths: Sequence[int],
        depths: Sequence[int],
        steps: int | None,
        engine: EngineOptions,
        out: str | None,
    ) -> None:
        self.code = code
        self.depths = depths
        self.steps = steps or STEPS
        if len(depths or widths) == 1:
            axis = "depth" if depths else "width"
            raise MupkitError(f"A check needs two or more different {axis}s.")
        if code.as_is and config.overrides.get("mup_fold"):
            raise MupkitError(
                "--fold needs mupkit's own patch, and this model is checked as it is."
            )
        if depths and "mupkit_model" in config.overrides:
            config = config.updated(num_layers=depths[0])
        inputs = _load_inputs(config, code, widths, steps or MOST_STEPS)
        self.batches = inputs.batches
        self.widths = inputs.widths[:1] if depths and not widths else inputs.widths
        base, base_notes = config.base_width(missing_ok=True)
        base = base or self.widths[0]
        self.notes = inputs.notes + base_notes
        if not config.mupkit_model:
            self.notes.append(
                "This checks mupkit's built-in model, and none of your code. For that, give your "
                "command after --."
            )
        unfit = base > self.widths[-1] or inputs.model.problem(base)
        if unfit and "mup_base_width" not in config.overrides:
            self.notes.append(f"The base width is shrunk from {base} to {self.widths[0]}.")
            base = self.widths[0]
        least_depth, most_depth = min(depths, default=None), max(depths, default=None)
        self.recipe = Recipe(inputs.model, inputs.config, base, least_depth, most_depth)
        self.folder = Path(out or RUNS / "check")
        self.engine, engine_notes = choose_engine(config, engine)
        largest = self.widths[-1], most_depth
        tokens = tokens_in(self.batches[0])
        require_memory(self.recipe, self.engine, *largest, tokens, stage_count(config, engine))
        self.notes += engine_notes + self.recipe.notes(self.widths)
        self.scheduler = code.scheduler or _deepspeed_scheduler(config)

    def run(
        self,
        seeds: int,
        schedule_steps: int | None,
        embedding_lr_exponent: float,
        progress: Progress,
        *,
        quick: bool = False,
        target_width: int | None = None,
    ) -> tuple[Report, bool]:
        """Return the report, and whether Ctrl-C cut it or its control short."""
        recipe, as_is = self.recipe, self.code.as_is
        grid = Grid(self.widths, self.depths)
        plan_notes: dict[tuple[int, int], Sequence[str]] = {}
        accepted = embedding_lr_exponent or recipe.config.mup_embedding_lr_exponent
        # Across depths alone, the control keeps the width rule.
        control = recipe.model.at if len(grid.axes) > 1 else partial(recipe.build, mup=False)

        def check(
            name: str, build: Callable[..., nn.Module], effort: Effort, **options: Any
        ) -> Report:
            return coord_check(
                build,
                effort.grid.widths,
                depths=effort.grid.depths,
                data=self.batches,
                loss=self.code.loss or recipe.loss,
                optimizer=self.code.optimizer or recipe.optimizer,
                scheduler=self.scheduler,
                schedule_steps=schedule_steps,
                steps=effort.steps,
                seeds=effort.seeds,
                engine=self.engine,
                progress=lambda size, seed: advance(f"{name}, {grid.axes[0]} {size}, seed {seed}"),
                embedding_lr_exponent=accepted,
                **options,
            )

        def build_in_mup(width: int, depth: int | None = None) -> nn.Module:
            model = recipe.build(width, depth, mup=True)
            plan_notes[width, depth or 0] = plan_of(model).notes
            return model

        def check_control(ran: dict[str, Any]) -> Report:
            """Check the control. It has only to fail, which one seed shows by default."""
            effort = Effort(Grid(ran["widths"], ran["depths"] or []), control_seeds, ran["steps"])
            report = check("control", control, effort)
            if report.findings or report.settings["interrupted"] or control_seeds == seeds:
                return report
            return check("control", control, effort._replace(seeds=seeds))

        control_seeds = 1 if quick or isinstance(seeds, Default) else seeds
        runs = len(grid.sizes) * ((1 if quick else seeds) + (0 if as_is else control_seeds))
        with progress(runs, 0) as advance:
            build = recipe.model.at if as_is else build_in_mup
            effort = Effort(grid, seeds, self.steps)
            report = check("muP", build, effort, quick=quick, target_width=target_width)
            interrupted = report.settings["interrupted"]
            if not (as_is or interrupted):
                try:
                    report.control = check_control(report.settings)
                    interrupted = report.control.settings["interrupted"]
                except KeyboardInterrupt:
                    interrupted = True
        if report.control and report.control.verdict == "pass":
            advice = f"Raise the largest {grid.axes[0]}."
            report.doubts.append(f"The control passed too, so this check tells nothing. {advice}")
        widest_notes = plan_notes[max(plan_notes)] if plan_notes else ()
        report.notes[:0] = [*self.notes, *widest_notes]
        report.settings["model"] = recipe.model.name
        if not as_is:
            name, lr = recipe.config.optimizer_name, recipe.config.lr
            report.settings |= {"base_width": recipe.base_width, "optimizer": name, "lr": lr}
            report.settings["folded"] = recipe.config.folds
        return report, interrupted


def run_doctor(config: RunConfig, code: OwnCode, width: int | None, steps: int | None) -> Report:
    """Run the doctor on a config's model, which is patched only if a flag gives a base width."""
    inputs = _load_inputs(config, code, [width] if width else [], 1, rows=4)
    width, base_width = inputs.widths[0], config.overrides.get("mup_base_width")
    recipe = Recipe(inputs.model, inputs.config, base_width or width)
    patched = bool(base_width) and not code.as_is
    configured = patched or config.overrides.keys() & {"optimizer", "lr"}
    engine = Engine(device=world.local_device())
    require_memory(recipe, engine, width, None, tokens_in(inputs.batches[0]))
    with engine.planning():
        report = doctor(
            lambda width: engine.place(require_module(recipe.build(width, mup=patched))),
            width,
            data=inputs.batches,
            loss=code.loss or recipe.loss,
            optimizer=code.optimizer or (recipe.optimizer if configured else None),
            steps=steps or 400,
        )
    report.notes[:0] = inputs.notes
    report.settings["model"] = inputs.model.name
    return report
