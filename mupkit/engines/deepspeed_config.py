"""DeepSpeed's config: reading its file, and reading its keys as DeepSpeed does."""

from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from mupkit.errors import MupkitError
from mupkit.util.fields import Count, NonNegative, Option, Settings
from mupkit.util.files import PathLike
from mupkit.util.yaml_file import read_mapping

_Auto = Literal["auto"] | None
_Section = dict[str, Option] | None
_AUTOCAST_TYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16"}
_SWITCH = TypeAdapter(bool)


class _Named(Settings):
    model_config = ConfigDict(extra="allow")

    type: str | None = None
    params: dict[str, Option] = {}


class _File(Settings):
    """The sections that hold no names or paths at their top. DeepSpeed converts the others."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Option]

    train_batch_size: Count | _Auto = None
    train_micro_batch_size_per_gpu: Count | _Auto = None
    gradient_accumulation_steps: Count | _Auto = None
    gradient_clipping: NonNegative | _Auto = None
    optimizer: _Named | None = None
    scheduler: _Named | None = None
    zero_optimization: _Section = None
    fp16: _Section = None
    bf16: _Section = None
    bfloat16: _Section = None
    torch_autocast: _Section = None
    tensor_parallel: _Section = None
    activation_checkpointing: _Section = None
    pipeline: _Section = None
    checkpoint: _Section = None


def read_deepspeed(path: PathLike, encoding: str | None = None) -> dict[str, Any]:
    try:
        content = _File.model_validate(read_mapping(path, encoding=encoding))
    except ValidationError as error:
        first = error.errors()[0]
        raise MupkitError(
            f"{path}: {first['loc'][0]} = {first['input']!r:.80} is not supported: {first['msg']}."
        ) from error
    return content.model_dump(exclude_unset=True, exclude_none=True)


def zero_stage(config: dict[str, Any]) -> int:
    return int(config.get("zero_optimization", {}).get("stage", 0))


def _enabled(config: dict[str, Any], key: str) -> bool:
    value = config.get(key, {}).get("enabled")
    try:
        return value not in (None, "auto") and _SWITCH.validate_python(value)
    except ValidationError as error:
        raise MupkitError(f"{key}.enabled must be true or false, not {value!r}.") from error


def precision_of(config: dict[str, Any]) -> str:
    """Return the type that DeepSpeed keeps the weights in."""
    bf16 = _enabled(config, "bf16" if "bf16" in config else "bfloat16")
    fp16 = _enabled(config, "fp16")
    if bf16 and fp16:
        raise MupkitError("The config enables both fp16 and bf16. Choose one.")
    return "bf16" if bf16 else "fp16" if fp16 else "fp32"


def with_precision_sections(config: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the config with its precision under `fp16` or `bf16` alone, and notes."""
    rest = {k: v for k, v in config.items() if k not in ("bfloat16", "torch_autocast")}
    if "bfloat16" in config:
        rest.setdefault("bf16", config["bfloat16"])
    if not _enabled(config, "torch_autocast"):
        return rest, []
    dtype = str(config["torch_autocast"].get("dtype")).lower().removeprefix("torch.")
    if dtype not in _AUTOCAST_TYPES:
        raise MupkitError(f"torch_autocast.dtype must be bfloat16 or float16, not {dtype}.")
    if precision_of(rest) == "fp32":
        rest[_AUTOCAST_TYPES[dtype]] = {"enabled": True}
    mode = precision_of(rest)
    return rest, [f"torch_autocast is not used; DeepSpeed's own {mode} mode stands in for it."]
