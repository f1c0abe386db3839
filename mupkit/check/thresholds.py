"""Every number that a verdict depends on. A report stores them."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Thresholds:
    """An exponent is a log-log slope against the width or the depth."""

    # Multiplier, init and learning rate
    exponent_tolerance: float = 0.2
    """How far a roughly read or poorly fitted exponent may be off. Usual faults are 0.5 or more."""
    min_tolerance: float = 0.05
    """The least that counts as off: a factor of 1.26 at 100 times the size."""
    max_drift: float = 0.1
    """What a constant may drift over the sizes checked, as terms that fade with size do."""
    constant_errors: float = 3.0
    """Standard errors of its own fit by which such an exponent may be off besides."""
    eps_uncertainty: float = 30.0
    """Some Adams add eps before the bias correction, where it weighs this much more."""
    max_tolerance: float = 0.35
    """The most with a known bias, or for the init of a small tensor. Still tells 0 from 0.5."""
    tiny_tensor_entries: int = 16
    """A tensor with fewer entries is tiny: its size and its share are mostly chance."""
    init_noise_errors: float = 4.0
    """Standard errors of sampling by which an init may be off. A model has hundreds."""
    min_missed_constant: float = 0.4
    """Constants come in halves, so one that the trace missed cannot explain a smaller error."""

    # Shares of the loss change
    share_margin: float = 0.3
    """How far a share's exponent may be off. Correct models drift this much at narrow widths."""
    wider_share_margins: dict[str, float] = field(
        default_factory=lambda: {"muon": 0.35, "sgd": 0.45}
    )
    """That margin by optimizer.

    A small batch limits Muon's rank, and SGD's share goes as the gradient squared.
    """
    late_margin_factor: float = 1.5
    """Widens the margin of an update that a zero init delayed, which depends on earlier steps."""
    attention_share_slack: float = 0.15
    """The extra margin of queries and keys, whose gradients approach their limit slowly."""
    bottleneck_exponent: float = 0.97
    """Outputs that grow slower than this do not keep pace with the width."""
    max_latents: int = 2
    """The most latents that lower the bands. More are side by side, like a mean and variance."""
    min_scatter: float = 0.25
    """The least scatter assumed of a share, since a few points can line up by chance."""
    two_point_scatter: float = 0.1
    """The scatter assumed of a line through two points, which leaves none to measure."""
    max_scatter: float = 0.5
    """The most scatter with which a share can overrule right constants: twice the usual."""
    overruling_excess: float = 0.2
    """How far beyond chance a share must leave its band to overrule constants that are right."""
    gradient_floor: float = 1e-5
    """The part of the median gradient that may be only rounding, as before a batch norm."""
    vector_gradient_floor: float = 1e-4
    """The same for a vector, whose gradient sums more rounding, or comes from a norm's eps."""
    starting_growth: float = 4.0
    """A gradient that grows this much in its first steps was held back. Batches differ less."""
    like_init: float = 1.3
    """The most by which like tensors' inits differ: below a missing root of twice the width."""
    min_gradient: float = 1e-28
    """Below this a gradient counts as zero, and the update is read on a later step."""

    # How much evidence is enough
    errors_to_fail: float = 2.0
    """Standard errors outside a band that chance rarely gives."""
    errors_to_doubt: float = 1.0
    """Standard errors outside a band that call for more seeds."""
    errors_to_corroborate: float = 0.5
    """Standard errors that suffice when the trace has already read a wrong constant."""
    max_standard_error: float = 0.25
    """The largest error at which a fit tells 0 from 0.5. One tensor alone may have twice that."""
    min_span: float = 2.0
    """The largest size over the smallest. Below this, noise swamps every slope."""
    max_output_growth: float = 0.3
    """An output's exponent at initialization: above the noise, and below a missing square root."""
    mask_level: float = -9e3
    """A value below this is a mask. Masks are -1e4 or lower, and no activation is."""

    # Progress
    min_progress: float = 2e-5
    """The least part of the loss that a step must remove. With less, all curves are flat anyway."""
    min_hidden_progress: float = 1e-3
    """The least part of that progress that the hidden weights must bring, or they stand still."""
    learned_loss: float = 0.25
    """A learned batch's loss over that of guessing. Softmax before cross-entropy stops at 0.45."""
    stalled_gain: float = 0.02
    """The most that a stalled run gains in its last quarter of steps, over the loss of guessing."""

    # The optimizer
    proportional_growth: float = 4.0
    """How much SGD's step grows at least, for 16 times the gradient: midway between 1 and 16."""
    proportional_cosine: float = 0.9999
    """The least cosine of SGD's step with the gradient. Clipping hides size, and not direction."""
    rounded_proportional_cosine: float = 0.95
    """The same in a real step, which the weights round. Signs of normal entries give 0.8."""
    orthogonal_uphill_fraction: float = 0.02
    """The least part of an orthogonalized step that goes uphill. A step entry by entry has none."""
    even_step: float = 0.9
    """A step's mean size over its RMS: 1 for signs, and 0.8 for normal entries."""
    steady_cosine: float = 0.97
    """The least cosine between two steps on one gradient. Newton-Schulz in bf16 gives 0.99."""
    coupled_decay_growth: float = 2.0
    """The most that a step of coupled decay grows for 4 times the weight: between 1 and 4."""
    same_decay: float = 0.01
    """How far decay may be from lr times decay, as a part of that, with no factor of its own."""
    kept_steps: float = 2.0
    """How much further small steps go in bf16 if rounding keeps them than if it does not."""
    orthogonal_descent: float = 0.62
    """The least part of the steepest descent that Muon's step by hand makes: 0.8; SOAP's 0.4."""
    same_rate: float = 1e-4
    """How far float32 sets apart the rates of two updates by hand that share a learning rate."""
    decay_errors: float = 8.0
    """Standard errors by which a step shows its decay. A model has hundreds of tensors."""
    max_decay_growth: float = 0.4
    """The largest exponent of lr times decay: two tolerances. No published rule lets it grow."""
    min_undamped_step: float = 0.6
    """The part of the step that eps must leave, if that part shrinks with the size."""
    shrunk_step: float = 0.7
    """The most that it then is of the narrowest model's: damping that is alike is no fault."""
    late_gradient_growth: float = 100.0
    """How much a gradient behind a zero init is taken to grow in a step, when eps is judged."""
    undamped_step: float = 0.9
    """If eps leaves this part of the narrowest model's step, a wrong forward pass is blamed."""
    joint_gradient_error: float = 1e-6
    """The error allowed in all gradients together: near float64's limit, as one's is diluted."""
    gradient_error: float = 1e-2
    """The error allowed in one gradient: above what kinks cause, and below any real multiplier."""

    # Projections to a larger width
    max_decay_shift: float = 4.0
    """The factor by which lr times decay may move from the widest width checked: two octaves."""
    min_decay_effect: float = 0.1
    """The sum of lr times decay over a run below which decay does nothing that needs tuning."""
    max_logit: float = 10.0
    """The mean attention logit at which a softmax has all but become an arg max."""
    unclipped: float = 0.99
    """A factor on the gradients above this is rounding, and no clipping."""
    same_limit: float = 1.05
    """How far sampling sets the norms of runs apart that are clipped to the same one."""
    min_clipped_step: float = 0.5
    """The part of the narrowest model's step that clipping must leave under SGD: an octave."""
    min_rounded_step: float = 0.5
    """The part of the weights that a first update must still move in bf16."""

    # The schedule
    schedule_drift: float = 0.1
    """How far a rate's exponent may vary over the schedule: half a tolerance, as it is exact."""
    negligible_lr: float = 1e-7
    """Rates below this are not compared: ReduceLROnPlateau stops cutting near 1e-8."""
    warmup_start: float = 0.3
    """The part of the peak rate below which a warm-up's updates are too small to measure."""
    warmup_end: float = 0.999
    """The part of the peak rate at which a warm-up is over, allowing for rounding."""
    warmup_growth: float = 1.4
    """How much a step by hand grows if it warms up. One of Adam's shrinks, or stays as it is."""
    max_boosted_peak: float = 3e-2
    """The highest peak to which a script's warm-up is skipped. Its own lr may be a placeholder."""
    min_audit_steps: int = 10_000
    """The fewest steps audited. They cover usual warm-ups, in a fraction of a second."""
    max_blind_audit_steps: int = 80_000
    """The most steps audited of a changing schedule of unknown length: a few seconds."""
    max_audit_steps: int = 5_000_000
    """The most steps audited of a schedule that states its length: a few minutes."""


THRESHOLDS = Thresholds()
