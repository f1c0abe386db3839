"""Settings as people type them: a quoted value is converted where its field needs that."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)
from pydantic_core import PydanticUseDefault


def _lower(value: Any) -> Any:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    try:
        # One of GPT-NeoX's own configs has 1.0e_8 for 1.0e-8.
        return float(value.replace("e_", "e-")) if isinstance(value, str) else value
    except ValueError:
        return value


def as_option(value: Any) -> Any:
    """Return the number, switch or null that a word spells, if it spells one."""
    if isinstance(value, list):
        return [as_option(item) for item in value]
    if not isinstance(value, str):
        return value
    if isinstance(number := _number(value), float):
        return int(number) if number.is_integer() and "." not in value else number
    return {"true": True, "false": False, "none": None, "null": None}.get(_lower(value), value)


def not_used(settings: Iterable[str], instead: str) -> list[str]:
    """Return a note that names settings which a command does not follow; none if there are none."""
    listed = ", ".join(settings)
    return [f"Not used: {listed} ({instead})."] if listed else []


Choice = BeforeValidator(_lower)
Count = Annotated[int, Field(gt=0, lt=2**40), BeforeValidator(_number)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Option = Annotated[Any, BeforeValidator(as_option)]
"""A number, a switch or a keyword for another program. It is never a name or a path."""


class Settings(BaseModel):
    """Frozen settings from a file, in which a quoted null restores a field's default."""

    model_config = ConfigDict(frozen=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def _quoted_null(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        try:
            return validate(value)
        except ValidationError:
            if as_option(value) is None:
                raise PydanticUseDefault from None
            raise
