"""Carry a sweep's settings to a target, and write the files that its trainer needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.scaling.model.patch import plan_of
from mupkit.scaling.plan import Plan
from mupkit.transfer import settings
from mupkit.transfer.patterns import rules_of
from mupkit.transfer.planning import Base, plan_target
from mupkit.transfer.proxy import Proxy, choose_optimizer, mismatches, read_proxy
from mupkit.transfer.run_size import Sizes
from mupkit.transfer.setup_file import setup_text
from mupkit.transfer.setup_template import Rule
from mupkit.transfer.target import RunSize, Target, Written, agreed
from mupkit.tuning.batch_rules import BATCH_RULES, Values
from mupkit.tuning.tuned import Tuned
from mupkit.util import files, redaction
from mupkit.util.folders import OutputFolder, locked

SETUP = "mup_setup.py"
_FROM_SWEEP = "carried from the sweep"
_FILES = (SETUP, "plan.json", "config.yml", "config.json", "training_args.json")


class Carried(NamedTuple):
    """One setting on its way."""

    stated: float | None
    """In the user's config."""
    before: float
    """At the proxy's batch and length."""
    after: float
    rule: str


@dataclass(frozen=True)
class Handoff:
    plan: Plan
    base: Base
    sizes: Sizes
    optimizer: str
    settings: dict[str, Carried]
    other_changes: list[tuple[str, str, str, str]]
    rules: list[Rule]
    files: dict[str, bytes]
    notes: list[str]
    warnings: list[str]


def _sources(
    tuned: Values, proxy: Proxy, target: Target, kind: str
) -> dict[str, tuple[float, str]]:
    """Each setting's value at the proxy's size, and where it comes from."""
    defaults = {"weight_decay": 0.0} | settings.DEFAULTS[kind]
    defaults |= dict.fromkeys(settings.CONSTANTS, 1.0)
    held = settings.stated_in(proxy.config) if proxy.config else {}
    if target.optimizer:  # the config decides how to train, even by leaving a default
        held = {name: value for name, value in held.items() if name in settings.CONSTANTS}
    layers = {"default": defaults, "the config's": target.stated, "as in the trials": held}
    found = {name: (value, source) for source, d in layers.items() for name, value in d.items()}
    found |= {name: (value, _FROM_SWEEP) for name, value in tuned.items()}
    if "lr" not in found:
        raise MupkitError("Neither the sweep nor the config has an lr.")
    return {name: found[name] for name in settings.names_for(kind)}


def _base(
    tuned: Tuned, proxy: Proxy, target: Target, depth: int | None, heads: int | None
) -> tuple[Base, list[str]]:
    width, model, warnings = tuned.base_width, target.model, []
    depth = agreed("--base-depth", depth, tuned.base_depth, "the sweep")
    if proxy.model and not (heads and proxy.warnings):  # a proxy in doubt yields to the flag
        heads = agreed("--base-heads", heads, proxy.model.heads_at(width), "the sweep")
    if not depth:
        warnings.append(
            f"The sweep does not record its depth, which is taken to be the target's, "
            f"{model.depth}. If it was not, give --base-depth."
        )
    if not heads:
        heads = model.heads_at(width) or model.heads
        warnings.append(
            f"The sweep does not record its heads, which set the attention scale. It is taken to "
            f"have {heads} at width {width}. If it did not, give --base-heads."
        )
    if width < 1 or width % heads:
        raise MupkitError(
            f"The base width, {width}, does not divide into {heads} heads. Give --base-heads, the "
            "proxy's own count."
        )
    init = proxy.model.init if proxy.model and proxy.model.family == model.family else {}
    return Base(width, depth or model.depth, heads, init, proxy.config or target.config), warnings


def _clipping_notes(proxy: Proxy, plan: Plan) -> list[str]:
    notes, config = [], proxy.config
    absorbs = any(tensor.absorbed != 1 for tensor in plan.tensors.values())
    if config and config.gradient_clipping and not config.mup_fold and absorbs:
        notes.append(
            "Folding changes the gradient's norm, so clipping differs from the sweep's. A folded "
            "sweep clips as the target will."
        )
    return notes


def _without_credentials(written: Written) -> Written:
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
    batch_rule: str | None = None,
    optimizer: str | None = None,
    base_depth: int | None = None,
    base_heads: int | None = None,
    branches: Sequence[str] = (),
) -> Handoff:
    """Work out all that `mupkit transfer` writes and shows. The target is never allocated."""
    proxy = read_proxy(tuned)
    kind = choose_optimizer(proxy, target, optimizer, tuned.settings.get("weight_decay") != 0)
    sources = _sources(settings.tuned_values(tuned, kind), proxy, target, kind)
    before = {name: value for name, (value, _) in sources.items()}
    proxy_size = RunSize(tuned.batch_size, tuned.seq_length, tuned.steps)
    sizes = Sizes(proxy_size, target.size, settings.tuned_exponents(tuned))
    try:
        scaled = sizes.apply(batch_rule or "none", before, kind)
    except MupkitError as error:
        raise MupkitError(f"Cannot apply --batch-rule {batch_rule}. {error}") from error
    after = before | scaled
    carried = {}
    for name, (value, source) in sources.items():
        rule = f"{source}, then {BATCH_RULES[batch_rule or 'none'].title}"
        rule = rule if name in scaled else source
        carried[name] = Carried(target.stated.get(name), value, after[name], rule)

    base, base_warnings = _base(tuned, proxy, target, base_depth, base_heads)
    try:
        model, plan_warnings = plan_target(target.model, base, after, branches)
    except MupkitError as error:
        raise MupkitError(
            f"Cannot plan the target from base width {base.width}. {error} (Of the keywords of "
            "mupkit.parametrize, this command takes --branches, and always folds.)"
        ) from error
    plan, rules = plan_of(model), target.named(rules_of(model, kind))
    written = _without_credentials(target.write(after, kind))
    warnings = [
        *(f"From the sweep: {warning}" for warning in tuned.warnings),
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
    texts = written.files | {
        SETUP: setup_text(plan, rules, kind, settings.optimizer_options(after))
    }
    contents = {name: text.encode() for name, text in texts.items()} | {"plan.json": plan.to_json()}
    return Handoff(
        plan, base, sizes, kind, carried, written.changes, rules, contents, notes, warnings
    )


def save(handoff: Handoff, folder: Path) -> None:
    """Replace only an earlier transfer's files, and only if they are as it left them."""
    files.prepare_folder(folder)
    with locked(folder):
        output = OutputFolder(folder)
        earlier = output.record.keys() & _FILES
        if earlier and SETUP not in earlier:
            raise MupkitError(
                f"{folder} holds the {', '.join(sorted(earlier))} of another command. Choose "
                "another --out."
            )
        output.require_ours(sorted({*earlier, *handoff.files}))
        output.write(handoff.files)
        output.remove(earlier - handoff.files.keys())
