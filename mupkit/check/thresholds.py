"""Every number that a verdict depends on. A report stores them."""

from mupkit.util.stored import Data


class Thresholds(Data):
    """An exponent is a log-log slope against the width or the depth."""

    # Multiplier, init and learning rate
    exponent_tolerance: float = 0.2
    """For an exponent that is read roughly, or whose fit is poor. Usual faults are 0.5 or more."""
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
    """Below this, a bias's size says nothing about its init, and a share is mostly chance."""
    init_noise_errors: float = 4.0
    """Standard errors of sampling by which an init may be off. A model has hundreds."""
    min_missed_constant: float = 0.4
    """Constants come in halves, so one that the trace missed cannot explain a smaller error."""

    # Shares of the loss change
    share_margin: float = 0.3
    """Correct models' shares still drift this much at narrow widths."""
    wider_share_margins: dict[str, float] = {"muon": 0.35, "sgd": 0.45}
    """A small batch limits Muon's rank, and SGD's share goes as the gradient squared."""
    late_margin_factor: float = 1.5
    """A first update that a zero readout or query delayed depends on the steps before it."""
    attention_share_slack: float = 0.15
    """Queries' and keys' gradients approach their limit slowly."""
    bottleneck_exponent: float = 0.97
    """Outputs that grow slower than this do not keep pace with the width."""
    max_latents: int = 2
    """Each lowers the shares' bands. More are side by side, as a mean and a variance are."""
    min_scatter: float = 0.25
    """A share varies by about this much between seeds; a few points can line up by chance."""
    two_point_scatter: float = 0.1
    """Assumed where a line through two points leaves nothing to estimate it from."""
    max_scatter: float = 0.5
    """Twice the usual. A share that varies more cannot speak against constants that are right."""
    overruling_excess: float = 0.2
    """How far beyond chance a share must leave its band to overrule constants that are right."""
    gradient_floor: float = 1e-5
    """Of the median gradient. Below it is only rounding, as for a bias before a batch norm."""
    vector_gradient_floor: float = 1e-4
    """The same for a vector, whose gradient sums more rounding, or comes from a norm's eps."""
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
    """Beyond this, a fit cannot tell 0 from 0.5. One tensor alone may have twice as much."""
    min_span: float = 2.0
    """The largest size over the smallest. Below this, noise swamps every slope."""
    max_output_growth: float = 0.3
    """An output's exponent at initialization: above the noise, and below a missing square root."""
    mask_level: float = -9e3
    """Masks are -1e4 or lower, and no activation is."""

    # Progress
    min_progress: float = 2e-5
    """Of the loss, in one step. With less, every curve is flat in any parametrization."""
    min_hidden_progress: float = 1e-3
    """Of that progress. With less, the hidden weights stand still."""
    learned_loss: float = 0.25
    """Of the loss of guessing. Softmax before cross-entropy stops at 0.45 or more."""
    stalled_gain: float = 0.02
    """Of the loss of guessing, in the doctor's last quarter of steps. With more it still learns."""

    # The optimizer
    proportional_growth: float = 4.0
    """Of a step, for 16 times the gradient: midway between 1 and 16."""
    proportional_cosine: float = 0.9999
    """A clipped step hides the gradient's size, but keeps its direction."""
    orthogonal_uphill_fraction: float = 0.02
    """Orthogonalizing turns some entries uphill; a step entry by entry turns none."""
    even_step: float = 0.9
    """A step's mean size over its RMS: 1 for signs, and 0.8 for normal entries."""
    steady_cosine: float = 0.97
    """Between two steps on one gradient. Newton-Schulz in bf16 gives 0.99 or more."""
    coupled_decay_growth: float = 2.0
    """Of a step of decay alone, for 4 times the weight: midway between 1 and 4."""
    max_decay_growth: float = 0.4
    """The exponent of lr times decay: two tolerances. No published rule lets it grow."""
    min_undamped_step: float = 0.6
    """The part of the widest model's step that eps must leave, if that part shrinks."""
    late_gradient_growth: float = 100.0
    """Behind a zero init, a gradient grows with each step. Eps is held to that of this step."""
    undamped_step: float = 0.9
    """If the narrowest model keeps this much, a wrong forward pass explains small gradients."""
    joint_gradient_error: float = 1e-6
    """Over all tensors, where one small tensor's error is diluted. Near float64's limit."""
    gradient_error: float = 1e-2
    """For one tensor: above what kinks cause, and below any real multiplier."""

    # The schedule
    schedule_drift: float = 0.1
    """Half a tolerance, since learning rates are read exactly."""
    negligible_lr: float = 1e-7
    """ReduceLROnPlateau stops cutting near 1e-8, and loses the groups' ratio."""
    warmup_start: float = 0.3
    """Of the peak. From a lower start, updates are too small to measure."""
    warmup_end: float = 0.999
    """Of the peak, allowing for rounding."""
    max_boosted_peak: float = 3e-2
    """A script's warm-up is skipped towards its optimizer's own lr, which may be a placeholder."""
    min_audit_steps: int = 10_000
    """Covers usual warm-ups, in a fraction of a second."""
    max_blind_audit_steps: int = 80_000
    """For a schedule of unknown length that keeps changing: a few seconds."""
    max_audit_steps: int = 5_000_000
    """For a schedule that states its length: a few minutes."""


THRESHOLDS = Thresholds()
