"""A subject and its training settings: makes models and optimizers, in muP or plain."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.optim import Optimizer

from mupkit.adapters.base_shapes import read_base_width
from mupkit.errors import MupkitError
from mupkit.job.subject import Subject
from mupkit.neox.resize import NeoXBuilder
from mupkit.neox.settings import Training
from mupkit.scaling.groups import resolve
from mupkit.scaling.muon import takes_muon
from mupkit.scaling.optimizers import make_optimizer
from mupkit.scaling.parametrize import apply_plan, parametrize, rescale_init
from mupkit.scaling.patch import is_patched, plan_of
from mupkit.scaling.plan import Plan
from mupkit.trace.state import forked_rng

# NeoX's and DeepSpeed's "Adam" decays as AdamW does; "adam_l2" is torch.optim.Adam.
OPTIMIZERS = {
    "adam": "adamw", "adamw": "adamw", "cpu_adam": "adamw", "adam_l2": "adam",
    "cpu_torch_adam": "adam", "sgd": "sgd", "muon": "muon",
}  # fmt: skip
DEFAULT_RATES = {"adamw": 2e-3, "adam": 2e-3, "sgd": 0.05, "muon": 4e-3}
_OPTIONS = {
    "adamw": ("betas", "eps"),
    "adam": ("betas", "eps"),
    "sgd": ("momentum",),
    "muon": ("betas", "eps", "momentum", "adjust_lr_fn"),
}
_BYTES_PER_WEIGHT = 18  # weights, gradients, two moments, and room to step


def configured_base_width(settings: Training, notes: list[str] | None) -> int | None:
    """A missing base-shape file is an error, unless there are `notes` to say so in."""
    file = settings.base_shapes_file
    if settings.mup_base_width or not file:
        return settings.mup_base_width
    # NeoX writes one file for each rank.
    path = next((p for p in (file, f"{file}.0") if Path(p).is_file()), None)
    if path is None and notes is not None:
        notes.append(f"base_shapes_file {file} is absent, so the base width is mupkit's choice.")
        return None
    return read_base_width(path or file)


def default_base_width(subject: Subject, width: int) -> int:
    for base in range(min(width, 256), 0, -1):
        if not (subject.problem(base) or subject.problem(2 * base)):
            return base
    return width


@dataclass
class Recipe:
    subject: Subject
    settings: Training
    base_width: int
    base_depth: int | None = None

    def __post_init__(self) -> None:
        self._plans: dict[tuple[int, int | None, bool], Plan] = {}
        if self.settings.optimizer.type not in OPTIMIZERS:
            raise MupkitError(
                f"The optimizer {self.settings.optimizer.type} has no muP rule here. Choose one "
                "with --optimizer: adamw, adam, sgd or muon."
            )

    @property
    def optimizer_name(self) -> str:
        return OPTIMIZERS[self.settings.optimizer.type]

    @property
    def lr(self) -> float:
        return self.settings.optimizer.params.lr or DEFAULT_RATES[self.optimizer_name]

    @property
    def optimizer_options(self) -> dict[str, Any]:
        params = self.settings.optimizer.params
        given = {key: getattr(params, key) for key in _OPTIONS[self.optimizer_name]}
        decay = self.settings.weight_decay if params.weight_decay is None else params.weight_decay
        return {"weight_decay": decay} | {k: v for k, v in given.items() if v is not None}

    def parametrized(self, width: int, depth: int | None, *, scale_depth: bool = True) -> nn.Module:
        """The model in muP. Its plan is worked out once for each size."""
        subject, settings, key = self.subject, self.settings, (width, depth, scale_depth)
        if key in self._plans:
            model = apply_plan(subject.at(width, depth), self._plans[key])
            rescale_init(model)
            return model
        positions = (
            isinstance(subject.build, NeoXBuilder) and subject.build.config.pos_emb == "learned"
        )
        deep = bool(scale_depth and self.base_depth)
        model = parametrize(
            subject.at if deep else lambda width: subject.at(width, depth),
            width,
            self.base_width,
            depth=(depth or subject.depth) if deep else None,
            base_depth=self.base_depth if deep else None,
            depth_alpha=settings.mup_depth_alpha,
            init_scale=settings.mup_init_scale,
            embedding_mult=settings.mup_embedding_mult,
            attention_mult=1 / settings.mup_attn_temp,
            output_mult=1 / settings.mup_output_temp,
            zero_readout=settings.mup_zero_readout,
            zero_query=settings.mup_zero_query,
            multipliers={"embed_pos": settings.mup_rp_embedding_mult} if positions else {},
        )
        self._plans[key] = plan_of(model)
        return model

    def model(self, width: int, depth: int | None, *, mup: bool) -> nn.Module:
        """The control for a depth rule is muP without it; for width, the plain model."""
        if mup or self.base_depth:
            return self.parametrized(width, depth, scale_depth=mup)
        return self.subject.at(width, depth)

    def optimizer(self, model: nn.Module) -> Optimizer:
        """As in GPT-NeoX, biases and norm gains do not decay."""
        trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trainable.values() if p.ndim > 1]},
            {"params": [p for p in trainable.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]
        name, options = self.optimizer_name, self.optimizer_options
        if is_patched(model):
            return make_optimizer(model, name, self.lr, groups=groups, **options)
        if name == "muon":
            groups = self._split_for_muon(trainable, groups)
        kind: Any = resolve(name, None)[0]
        return kind([group for group in groups if group["params"]], lr=self.lr, **options)

    def _split_for_muon(
        self, trainable: dict[str, Any], groups: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        if not self._plans:
            with forked_rng():
                self.parametrized(self.base_width, None)
        tensors = next(iter(self._plans.values())).tensors
        hidden = {id(p) for name, p in trainable.items() if takes_muon(name, tensors[name])}
        matrices = groups[0]["params"]
        return [
            {"params": [p for p in matrices if id(p) in hidden], "use_muon": True},
            {"params": [p for p in matrices if id(p) not in hidden]},
            groups[1],
        ]


def require_memory(subject: Subject, width: int, depth: int | None, *, shards: int = 1) -> None:
    """Refuse a size whose training state cannot fit, before anything is allocated."""
    try:
        with torch.device("meta"):
            weights = sum(p.numel() for p in subject.at(width, depth).parameters())
    except (RuntimeError, NotImplementedError) as error:
        if "overflow" not in str(error):
            return  # this builder does not run on the meta device
        weights = width**2
    cuda = torch.cuda.is_available()
    free = torch.cuda.mem_get_info()[0] if cuda else psutil.virtual_memory().available
    needed = weights * max(4, _BYTES_PER_WEIGHT / shards)
    if needed > free:
        raise MupkitError(
            f"Width {width} has {weights:,} weights and needs about {needed / 2**30:,.1f} GiB of "
            f"memory; {free / 2**30:.1f} GiB is free. Choose a smaller width."
        )
