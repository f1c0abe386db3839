"""What one run at one size showed: statistics only, as frozen, versioned, plain data."""

import math
import re
from array import array
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from mupkit.check.update_models import DEFAULT_UPDATE_MODEL, UPDATE_MODELS, UpdateModel
from mupkit.util.plain_data import Measured, Plain, ReadBy

Axis = Literal["width", "depth"]
Ending = Literal["checkpoint", "exit", "graph"]
ROOT = "(model)"
"""The label of the model's own output."""
LOGITS = ":logits"
"""Ends the label of a module's attention logits."""


def module_of(label: str) -> str:
    """Return an output's label without its call number or its path in the output."""
    return re.split(r"[\[#:]", label)[0]


def _doubles(values: Any) -> Any:
    try:
        return values if isinstance(values, array) else array("d", values)
    except TypeError as error:
        raise ValueError("Input should be a list of numbers") from error


# A schedule can have millions of steps, too many to keep as Python floats.
Series = Annotated[Any, ReadBy(_doubles)]


@dataclass(frozen=True, kw_only=True)
class UseReading(Plain):
    """One meeting of a parameter with data."""

    kind: Literal["matmul", "lookup", "bias", "gain", "opaque"]
    module: str
    fan_in: int = 1
    multiplier: Measured = 1.0
    terms: Measured = 1.0
    """What the multiplier must divide by, to make means of the sums beside the layer."""
    holds: Measured = 1.0
    """For a norm's tensors: its gain's size, if that counts as the constant of what follows."""
    input: Measured = 1.0
    """The root mean square of what a matmul multiplies, before any constant."""
    direct: bool = True
    """A change of the parameter arrives as it is, apart from a constant factor."""
    computed: Measured | None = None
    """For a reparametrized matrix: its size over the parameter's, which is in `multiplier`."""
    density: Measured = 1.0
    """The fraction of its entries that a mask leaves."""
    magnitude: str | None = None
    """For the direction of a weight-normed layer: the parameter that holds its length."""
    norm: int | None = None
    """If a normalization discards its result's scale: a number for the place where it does."""
    later_weights: tuple[int, ...] = ()
    """The different sizes of the matmul weights that its result reaches."""
    next_fan_ins: tuple[int, ...] = ()
    """The different fan-ins of the first matmuls that it reaches."""
    norm_before: tuple[str, ...] = ()
    """For a tied readout: the gain and the biases that its input comes straight from."""
    before_curve: bool = False
    """Its result goes straight into a curve, such as tanh, through which no factor passes."""

    def is_last(self, name: str, narrower: "Structure | None") -> bool:
        """Whether no matmul weight follows, or none that is smaller in the `narrower` model."""
        uses = narrower.tensors[name].uses if narrower and name in narrower.tensors else ()
        return self.later_weights in [(), *(u.later_weights for u in uses if u.kind == self.kind)]


@dataclass(frozen=True, kw_only=True)
class TensorReading(Plain):
    shape: tuple[int, ...]
    rms: Measured
    trainable: bool = True
    uses: tuple[UseReading, ...] = ()
    """The first of each kind."""
    scores_only: bool = False
    """It reaches the loss through attention's queries and keys alone."""
    constant: bool = False
    """All of its entries start alike."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class AttentionReading(Plain):
    module: str
    head_size: int
    scale: Measured
    """0 if it could not be read."""
    projections: tuple[str, ...] = ()
    """The weights that the logits are proportional to."""
    outputs: tuple[str, ...] = ()
    """The weights that read its result."""
    normalizer: str = "_softmax"
    gains: tuple[str, ...] = ()
    """The last gain on the queries, and that on the keys, of those that have one."""
    head_attributes: dict[str, int] = field(default_factory=dict)
    """In the user's own loop: the nearest numbers about heads, by their paths in the model."""


@dataclass(frozen=True, kw_only=True)
class ProductReading(Plain):
    """A sum of products of two activations that is no attention's logits."""

    module: str
    length: int
    constant: Measured
    """All that multiplies it on its way to the next layer; 0 if a norm comes first."""
    left: Measured
    right: Measured
    """The mean absolute value of each factor, before any constant."""
    weighs_values: bool = False
    """Another such product takes its result, as in linear attention."""
    projections: tuple[str, ...] = ()
    """The weights that make its factors."""
    outputs: tuple[str, ...] = ()
    """The weights that read its result."""


@dataclass(frozen=True, kw_only=True)
class LooseConstant(Plain):
    """A constant factor that belongs to no layer, such as one after an activation function."""

    module: str
    factor: Measured
    input: Measured
    """The root mean square of what it multiplies."""
    behind: str
    """The weight of the last layer before it."""
    terms: Measured = 1.0
    """What it must divide by, to make a mean of the sum beside it."""
    stream: Measured = 0.0
    """The root mean square of the activation that its result is added to, if there is one."""


@dataclass(frozen=True, kw_only=True)
class Structure(Plain):
    """The model at initialization. Tensors are in the order of their first use."""

    tensors: dict[str, TensorReading]
    attention: dict[str, AttentionReading]
    matmuls: dict[str, list[int]]
    """By module, the head sizes of attention kernels that cannot be read."""
    branches: dict[str, Measured]
    """By module, the constant on a residual branch."""
    products: dict[str, ProductReading] = field(default_factory=dict)
    loose: dict[str, LooseConstant] = field(default_factory=dict)
    onward: dict[str, Measured] = field(default_factory=dict)
    """By output, the constant on it before the next layer: 0 for a norm, and 1 if left out."""
    error: str | None = None
    """What kept the forward pass from being traced."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.tensors.items()}

    @property
    def normalizers(self) -> dict[str, str]:
        """By attention module, the operator that takes its logits."""
        return {site.module: site.normalizer for site in self.attention.values()}


def _known_model(key: Any) -> str:
    if not isinstance(key, str) or key not in UPDATE_MODELS:
        raise ValueError(f"Input should be one of {', '.join(UPDATE_MODELS)}")
    return key


@dataclass(frozen=True, kw_only=True)
class Behaviour(Plain):
    """What the optimizer did to one tensor, given made-up gradients."""

    update_model: Annotated[str, ReadBy(_known_model)]
    """A key of `UPDATE_MODELS`."""
    coupled_decay: bool = False
    """Decay goes through the normalization, as L2 does in Adam."""
    fixed_norm: bool = False
    """An orthogonalized step is rescaled to one Frobenius norm, whatever the gradient's rank."""
    stacked: bool = False
    """Its last two axes are orthogonalized, apart for each index of the others."""
    iterates: bool = False
    """It becomes orthogonal only over several steps, as under Dion's power iteration."""
    rank_unread: bool = False
    """Such a step was read as if it had full rank, as in records of version 1."""
    uneven: bool = False
    """It steps entry by entry, but not each by the same amount, as Adafactor does."""
    shaped_decay: bool = False
    """The factor that an orthogonalized step gets for its shape is on its decay too."""
    keeps_small_steps: bool = False
    """Steps under bf16's spacing add up, as with stochastic rounding or Kahan summation."""

    @property
    def model(self) -> UpdateModel:
        return UPDATE_MODELS[self.update_model]


DEFAULT_BEHAVIOUR = Behaviour(update_model=DEFAULT_UPDATE_MODEL)


@dataclass(frozen=True, kw_only=True)
class GroupReading(Plain):
    """A tensor's parameter group, before any scheduler has written to it."""

    index: int
    lr: float
    eps: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Update(Plain):
    """A tensor's first real update, without its weight decay."""

    step: int = 1
    share: Measured
    """The first-order fall in the loss that it brings: gradient times update."""
    lr: Measured
    """The learning rate that explains it."""
    damping: Measured = 1.0
    """The part of the step that eps leaves."""
    gradient: Measured
    resolved: bool = True
    """Whether it stands clear of the weights' rounding."""
    rounding: Measured = 0.0
    """That rounding, as a fraction of the update."""
    has_momentum: bool = False
    """Earlier gradients, taken at a learning rate of zero, blur `lr`."""
    precision: float | None = None
    """The machine epsilon of the weights that the optimizer updates."""
    decay: Measured | None = None
    """The fraction of each weight that decay took, if that stands clear of the rest of the step."""
    over_eps: tuple[Measured, ...] = ()
    """Quantiles of the clipped gradient's entries over eps, weighed by their size."""
    growth: Measured = 1.0
    """The largest gradient of the later steps over this one."""


@dataclass(frozen=True, kw_only=True)
class Schedule(Plain):
    lrs: tuple[Series, ...]
    """By group, the learning rate at each step."""
    overwrites: bool = False
    """The scheduler ignores the learning rates that the groups came with."""
    key: str | None = None
    """The groups' key, such as `lr_scale`, from which it takes their learning rates instead."""
    stated_steps: int | None = None
    """The length that the user or the scheduler gave."""
    audited: bool = True
    """False if these are only the steps that were watched, as of a hand-written schedule."""

    @property
    def steps(self) -> int:
        return len(self.lrs[0]) - 1


@dataclass(frozen=True, kw_only=True)
class GradientCheck(Plain):
    """The backward pass against finite differences."""

    wrong: dict[str, Measured] = field(default_factory=dict)
    """By tensor, the computed gradient over the true one, where they disagree."""
    rescaled: tuple[str, ...] = ()
    """Those of them whose gradient is the true one times that number."""
    error: str | None = None
    """What kept the model from running in float64."""


@dataclass(frozen=True, kw_only=True)
class Watched(Plain):
    """What is peculiar to a run in the user's own loop."""

    setup: str
    """The ranks, the device and the engine, in a few words."""
    lr_boosts: tuple[float, ...] = ()
    """For each optimizer step, the factor on all learning rates that skipped the warm-up."""
    warming_up: bool = False
    """The learning rates were seen to be on their way up."""
    peak_fraction: float = 1.0
    """The first update's learning rate over the highest that the loop is known to reach."""
    resumed: bool = False
    """The optimizer had taken steps before."""
    unjudged: int = 0
    """The number of matrices that the loop trains outside the model of its first pass."""
    takes_turns: bool = False
    """Some steps of the model have no optimizer in common, as a GAN's two have not."""
    is_split: bool = False
    """Other ranks hold other weights, as under tensor or expert parallelism."""
    by_hand: tuple[str, ...] = ()
    """The tensors that moved though no torch optimizer held them. Their kind is read off that."""
    ending: Ending | None = None
    """What cut the run short, if anything did."""

    @property
    def first_boost(self) -> float:
        return self.lr_boosts[0] if self.lr_boosts else 1.0


@dataclass(frozen=True, kw_only=True)
class RunRecord(Plain):
    """One run at one size. Whatever is left out is reported as not examined."""

    FORMAT: ClassVar[str] = "record"
    VERSION: ClassVar[int] = 2

    width: int
    depth: int | None = None
    seed: int = 0
    structure: Structure
    groups: dict[str, GroupReading]
    behaviours: dict[str, Behaviour] | None = None
    probe_error: str | None = None
    """What kept the optimizer from stepping on made-up gradients."""
    gradients: GradientCheck | None = None
    schedule: Schedule | None = None
    first_step: int = 0
    """The scheduler's step at which training began."""
    losses: tuple[Measured, ...] = ()
    activations: tuple[dict[str, Measured], ...] = ()
    """For each step, the mean absolute value of each output."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Outputs that were not measured, each with the reason."""
    updates: dict[str, Update] = field(default_factory=dict)
    rates: dict[str, Measured] = field(default_factory=dict)
    """By tensor, its group's lr as it was inside the first step."""
    decays: dict[str, Measured] = field(default_factory=dict)
    """The same for lr times decay."""
    clipping: tuple[Measured, ...] = ()
    """For each optimizer step, the factor that clipping put on the gradients."""
    base_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """By tensor, the shape that mupkit's plan or `mup` says it is scaled from."""
    stale_graphs: tuple[tuple[str, str], ...] = ()
    """The modules and attributes whose stale graphs ended the run."""
    upcast_matmuls: bool = False
    """Half-precision matmuls went through float32."""
    watched: Watched | None = None

    def size(self, axis: Axis) -> int:
        return int(getattr(self, axis))

    def repeats(self, other: "RunRecord") -> bool:
        """Whether two runs came out the same, whatever their seeds are called."""
        runs = self, other
        starts = {(r.width, r.depth, *(t.rms for t in r.structure.tensors.values())) for r in runs}
        return len(starts) == 1 and self.losses[:1] == other.losses[:1]

    def behaviour(self, name: str) -> Behaviour:
        return (self.behaviours or {}).get(name) or DEFAULT_BEHAVIOUR

    def may_hide_clipping(self, name: str) -> bool:
        """Whether a tensor steps as under SGD by hand, where clipping reads as part of its rate."""
        by_hand = self.watched is not None and name in self.watched.by_hand
        return by_hand and self.behaviour(name).model.power == 2

    @property
    def first_non_finite(self) -> tuple[int, str] | None:
        """The first step with a NaN or an infinity, and the output that had it."""
        for t, values in enumerate(self.activations, 1):
            losses = [("the loss", loss) for loss in self.losses[t - 1 : t]]
            for label, value in [*values.items(), *losses]:
                if not math.isfinite(value):
                    return t, label
        return None
