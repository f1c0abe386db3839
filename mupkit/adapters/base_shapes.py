"""The base-shape files of the `mup` package."""

from collections import Counter
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from mupkit.errors import MupkitError
from mupkit.scaling.plan import Plan
from mupkit.util import files
from mupkit.util.fields import Count, as_option
from mupkit.util.yaml_file import read_mapping

BaseShapes = dict[str, list[int | None]]
_SHAPES = TypeAdapter(dict[str, list[Count | None]])


def read_base_shapes(path: files.PathLike) -> BaseShapes:
    """Read one of `mup`'s base-shape files.

    Args:
        path: The file.

    Returns:
        By parameter name, each dimension's base size; None where it does not grow.

    Raises:
        MupkitError: If the file cannot be read, or holds anything else.

    Example:
        >>> with open("model.bsh", "w") as file:
        ...     print("{head.weight: [null, 32]}", file=file)
        >>> read_base_shapes("model.bsh")
        {'head.weight': [None, 32]}
    """
    shapes = read_mapping(path, fold_keys=False)
    try:
        return _SHAPES.validate_python({name: as_option(shape) for name, shape in shapes.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise MupkitError(
            f"{path}: {name} must be a list of sizes and nulls, not {shapes[name]!r}."
        ) from error


def read_base_width(path: files.PathLike) -> int:
    """Read the base model's width from one of `mup`'s base-shape files.

    Args:
        path: The file.

    Returns:
        The size that the most tensors have.

    Raises:
        MupkitError: If the file cannot be read, or has no width dimension.

    Example:
        >>> with open("model.bsh", "w") as file:
        ...     print("{head.weight: [null, 32]}", file=file)
        >>> read_base_width("model.bsh")
        32
    """
    shapes = read_base_shapes(path).values()
    counts = Counter(size for shape in shapes for size in set(shape) if size)
    if not counts:
        raise MupkitError(f"{path} has no width dimension: it was made from one width alone.")
    return max(counts, key=lambda size: (counts[size], -size))


def base_shapes_text(plan: Plan) -> bytes:
    shapes = {
        name: [size if axis in t.width_axes else None for axis, size in enumerate(t.base_shape)]
        for name, t in plan.tensors.items()
    }
    return yaml.safe_dump(shapes).encode()


def write_base_shapes(plan: Plan, path: files.PathLike) -> None:
    """Write a file that `mup.set_base_shapes` takes.

    Args:
        plan: From `plan_of`.
        path: The file.

    Returns:
        Nothing. An earlier file is replaced only by a complete one.

    Raises:
        MupkitError: If it cannot be written.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> write_base_shapes(mupkit.plan_of(mupkit.parametrize(build, 128, 32)), "model.bsh")
    """
    files.write_files(Path(path).parent, {Path(path).name: base_shapes_text(plan)})
