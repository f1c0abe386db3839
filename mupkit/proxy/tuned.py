"""The tuned settings of the command's sweep, and reading any sweep's from its folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.proxy.trial_settings import default_settings
from mupkit.tuning.design import Design
from mupkit.tuning.result import as_tuned
from mupkit.tuning.runs import Identity
from mupkit.tuning.stages import Findings, run_stages
from mupkit.tuning.sweep_folder import SweepFolder
from mupkit.tuning.sweep_runner import FolderRunner, Measurement, Report
from mupkit.tuning.trials import Trial
from mupkit.tuning.tuned import Tuned

_RENAMED = {"mup_init_scale": "init_scale", "mup_embedding_mult": "embedding_mult"}
_INVERTED = {"mup_attn_temp": "attention_mult", "mup_output_temp": "output_mult"}


def of_command(found: Findings, identity: Identity, depth: int | None) -> Tuned:
    """Under the keywords of `parametrize`, where a multiplier is 1 / temperature."""
    tuned = as_tuned(found, identity["base_width"])
    settings: dict[str, Any] = {}
    intervals = {}
    for key, value in tuned.settings.items():
        name, interval = _RENAMED.get(key, key), tuned.intervals.get(key)
        if key in _INVERTED:
            name, value = _INVERTED[key], 1 / value
            interval = interval and (1 / interval[1], 1 / interval[0])
        settings[name] = value
        if interval:
            intervals[name] = interval
    proxy = {"base_depth": depth, "seq_length": identity["seq_length"], "proxy": identity}
    return tuned.model_copy(update={"settings": settings, "intervals": intervals} | proxy)


def read_tuned(path: Path) -> Tuned:
    """A sweep by an earlier mupkit has no tuned.json, and is fitted from its trials."""
    if (path / "tuned.json").exists():
        return Tuned.load(path / "tuned.json")
    folder = SweepFolder(path)
    if folder.stored is None:
        raise MupkitError(f"{path} holds no sweep. Name the --out of `mupkit sweep`.")

    def refuse(trial: Trial, report: Report) -> Measurement:
        raise MupkitError(f"The sweep in {path} has not finished. Run it again to resume it.")

    identity, grid = folder.stored.identity, folder.stored.grid
    if "function" in identity or not all(map(folder.has, grid.all_keys())):
        raise MupkitError(
            f"The sweep in {path} has not finished, or found nothing. Run it again to resume it."
        )
    config = RunConfig.model_validate({k: v for k, v in identity.items() if v is not None})
    design = Design(grid=grid, defaults=default_settings(config))
    design = replace(design, batch_size=config.train_batch_size, steps=config.train_iters)
    found = run_stages(design, FolderRunner(folder, refuse))
    if not found.best:
        raise MupkitError(f"The sweep in {path} found nothing: {found.warnings[0]}")
    return of_command(found, identity, min(grid.depths, default=config.num_layers))
