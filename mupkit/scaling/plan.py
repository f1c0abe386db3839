"""The plan: every scaling fact about one model, as plain data keyed by name."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from mupkit import files
from mupkit.errors import MupkitError
from mupkit.scaling.rules import RULES, Role, depth_factor, muon_adjustment

VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Columns(_Record):
    """Entries `start` to `start + length` of every run of `period`, along an axis of `size`."""

    size: int
    period: int
    start: int
    length: int


class Part(_Record):
    """A parameter, or some of its output columns."""

    parameter: str
    axis: int = 0
    columns: Columns | None = None
    offset: float = 0.0
    """The parameter acts as `offset + w`, like Gemma's norm gains."""
    power: float = 1.0
    """The power of a multiplier that this part takes when the multiplier is folded away."""


class Multiplier(_Record):
    """A constant factor in the forward pass."""

    reason: Literal["embedding", "readout", "router", "attention", "branch", "custom"]
    module: str
    site: Literal["input", "output", "attribute", "parameters"]
    factor: float
    attribute: str | None = None
    columns: Columns | None = None
    folds: tuple[Part, ...] = ()
    """The weights that can absorb the factor; empty if none can."""


class TensorPlan(_Record):
    """What one parameter is, and how it differs from the base model's."""

    role: Role
    shape: tuple[int, ...]
    base_shape: tuple[int, ...]
    width_axes: tuple[int, ...]
    m_in: PositiveFloat
    m_out: PositiveFloat
    m_depth: PositiveFloat = 1.0
    std: float
    """The std that muP asks for, before `init_scale`; 0 for a constant, which is left alone."""
    init_factor: float
    """What the model's own init is expected to need to reach `std`."""
    tied_readout: bool = False


class Plan(_Record):
    """How one model is scaled from its base. See docs/formats.md."""

    width: PositiveInt
    base_width: PositiveInt
    depth: PositiveInt | None = None
    base_depth: PositiveInt | None = None
    depth_alpha: float = 1.0
    init_scale: float = 1.0
    tensors: dict[str, TensorPlan]
    multipliers: tuple[Multiplier, ...] = ()
    zeroed: tuple[Part, ...] = ()
    notes: tuple[str, ...] = ()

    def factor(self, name: str, quantity: str, muon_adjust: str | None = None) -> float:
        """The rule table's factor on one tensor's `adam`, `sgd` or `muon` rate, or its `eps`."""
        tensor = self.tensors[name]
        factor: float = getattr(RULES[tensor.role], quantity).at(tensor.m_in, tensor.m_out)
        if quantity == "muon":
            base = muon_adjustment(muon_adjust, tensor.base_shape)
            factor *= base / muon_adjustment(muon_adjust, tensor.shape)
        return factor * depth_factor(quantity, tensor.m_depth, self.depth_alpha)

    def to_dict(self) -> dict[str, Any]:
        """The stored form: JSON types only, with a format version."""
        return files.stamp("plan", VERSION) | self.model_dump(mode="json")

    @classmethod
    def from_dict(cls, content: dict[str, Any], source: files.PathLike = "The plan") -> Self:
        try:
            return cls.model_validate(files.unstamp(content, "plan", VERSION, source))
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            raise MupkitError(f"{source} is damaged at {place}: {first['msg']}.") from error

    def save(self, path: files.PathLike) -> None:
        files.write_files(Path(path).parent, {Path(path).name: files.to_json(self.to_dict())})

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        return cls.from_dict(files.read_json(path), path)
