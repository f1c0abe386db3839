"""Carry a sweep's settings to a target, and write the files that its trainer needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.plan import Plan
from mupkit.standalone.rule import Rule
from mupkit.standalone.writer import SETUP
from mupkit.transfer import hyperparameters
from mupkit.transfer.mismatches import Proxy, choose_optimizer, mismatches, read_proxy
from mupkit.transfer.planning import ProxyBase, plan_target, proxy_base
from mupkit.transfer.run_size import RunSize, SizeChange
from mupkit.transfer.setup_file import rules_of, transfer_setup
from mupkit.transfer.target import ConfigFiles, Target
from mupkit.tuning.batch_rules import BATCH_RULES, Values
from mupkit.tuning.drift import follow_drifts
from mupkit.tuning.tuned import Tuned
from mupkit.util import redaction
from mupkit.util.folders import replace_outputs

_FROM_SWEEP = "carried from the sweep"
_CONFIG_FILES = ("config.yml", "config.json", "training_args.json")


class CarriedSetting(NamedTuple):
    """One setting's values, from the user's config to the target."""

    stated: float | None
    """The value in the user's config."""
    before: float
    """The value for the target's model, at the proxy's batch and length."""
    after: float
    rule: str


@dataclass(frozen=True)
class Handoff:
    """All that `mupkit transfer` writes and shows."""

    plan: Plan
    base: ProxyBase
    sizes: SizeChange
    optimizer: str
    settings: dict[str, CarriedSetting]
    other_changes: list[tuple[str, str, str, str]]
    rules: list[Rule]
    files: dict[str, bytes]
    notes: list[str]
    warnings: list[str]


def _sources(
    tuned: Values, proxy: Proxy, target: Target, kind: str
) -> dict[str, tuple[float, str]]:
    """Return each setting's value at the proxy's size, and where it comes from."""
    defaults = {"weight_decay": 0.0} | hyperparameters.DEFAULTS[kind]
    defaults |= dict.fromkeys(hyperparameters.CONSTANTS, 1.0)
    held = hyperparameters.stated_in(proxy.config) if proxy.config else {}
    if target.optimizer:  # the config decides how to train, even by leaving a default
        held = {name: value for name, value in held.items() if name in hyperparameters.CONSTANTS}
    layers = {"default": defaults, "the config's": target.stated, "as in the trials": held}
    layers[_FROM_SWEEP] = tuned
    found: dict[str, tuple[float, str]] = {}
    for source, values in layers.items():
        found |= {name: (value, source) for name, value in values.items()}
    if "lr" not in found:
        raise MupkitError("Neither the sweep nor the config has an lr.")
    return {name: found[name] for name in hyperparameters.names_for(kind)}


def _clipping_notes(proxy: Proxy, plan: Plan) -> list[str]:
    """Return a note if the sweep clipped an unfolded model's gradients."""
    config = proxy.config
    absorbs = any(tensor.absorbed != 1 for tensor in plan.tensors.values())
    if config and config.gradient_clipping and not config.mup_fold and absorbs:
        return [
            "Folding changes the gradient's norm, so clipping differs from the sweep's. A folded "
            "sweep clips as the target will."
        ]
    return []


def _without_credentials(written: ConfigFiles) -> ConfigFiles:
    """Return the files with their URLs' logins and queries masked, and a warning if any were."""
    texts = {name: redaction.without_credentials(text) for name, text in written.files.items()}
    warnings = [
        f"{name} has {redaction.MASK} for the login or query of a URL. Put that back before you "
        "train, or give it through the environment."
        for name in texts
        if texts[name] != written.files[name]
    ]
    return written._replace(files=texts, warnings=written.warnings + warnings)


def hand_off(
    tuned: Tuned,
    target: Target,
    *,
    as_tuned: bool = False,
    batch_rule: str | None = None,
    optimizer: str | None = None,
    base_depth: int | None = None,
    base_heads: int | None = None,
    branches: Sequence[str] = (),
) -> Handoff:
    """Work out all that `mupkit transfer` writes and shows. The target is never allocated."""
    proxy = read_proxy(tuned)
    kind = choose_optimizer(proxy, target, optimizer, tuned.settings.get("weight_decay") != 0)
    followed = follow_drifts(tuned, target.model.width, target.model.depth, as_tuned=as_tuned)
    at_base = hyperparameters.tuned_values(tuned, kind)
    sources = _sources(hyperparameters.tuned_values(followed.tuned, kind), proxy, target, kind)
    before = {name: value for name, (value, _) in sources.items()}
    proxy_size = RunSize(tuned.batch_size, tuned.seq_length, tuned.steps)
    sizes = SizeChange(proxy_size, target.size, hyperparameters.tuned_exponents(tuned))
    try:
        scaled = sizes.apply(batch_rule or "none", before, kind)
    except MupkitError as error:
        raise MupkitError(f"Cannot apply --batch-rule {batch_rule}. {error}") from error
    after = before | scaled
    carried = {}
    for name, (value, rule) in sources.items():
        if at_base.get(name, value) != value:
            rule = f"forecast from the sweep's {at_base[name]:g}"
        if name in scaled:
            rule += f", then {BATCH_RULES[batch_rule or 'none'].title}"
        carried[name] = CarriedSetting(target.stated.get(name), value, after[name], rule)

    base, base_warnings = proxy_base(tuned, proxy, target, base_depth, base_heads)
    try:
        model, plan_warnings = plan_target(target.model, base, after, branches)
    except MupkitError as error:
        raise MupkitError(
            f"Cannot plan the target from base width {base.width}. {error} (Of the keywords of "
            "mupkit.parametrize, this command takes --branches, and always folds.)"
        ) from error
    plan = plan_of(model)
    options = hyperparameters.optimizer_options(after)
    for_muon = hyperparameters.muon_options(base.config, after) if kind == "muon" else {}
    rules = target.named(rules_of(model, kind, for_muon))
    written = _without_credentials(target.write(after, kind))
    warnings = [
        *(f"From the sweep: {warning}" for warning in tuned.warnings),
        *followed.warnings,
        *mismatches(proxy, target, tuned, kind),
        *base_warnings,
        *plan_warnings,
        *written.warnings,
        *sizes.warnings(batch_rule, scaled),
    ]
    if sources["lr"][1] != _FROM_SWEEP:
        warnings.append(f"The sweep did not tune lr, and is taken to have used {before['lr']:g}.")
    notes = [note for note in plan.notes if note not in plan_warnings]
    notes += [*target.notes, *_clipping_notes(proxy, plan)]
    record = [f"{name}: {c.before!r} -> {c.after!r} ({c.rule})" for name, c in carried.items()]
    plan = plan.model_copy(update={"notes": (*record, *notes, *warnings)})
    if for_muon:
        options["adjust_lr_fn"] = for_muon["adjust_lr_fn"]
    contents = {name: text.encode() for name, text in written.files.items()}
    contents[SETUP] = transfer_setup(plan, rules, kind, options).encode()
    contents["plan.json"] = plan.to_json()
    return Handoff(
        plan, base, sizes, kind, carried, written.changes, rules, contents, notes, warnings
    )


def save(handoff: Handoff, folder: Path) -> None:
    """Write the files. Only an earlier transfer's are replaced, and only if they are unedited."""
    replace_outputs(folder, handoff.files, marker=SETUP, alternatives=_CONFIG_FILES)
