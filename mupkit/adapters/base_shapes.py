"""The base-shape files of the `mup` package."""

from collections import Counter
from pathlib import Path

import yaml

from mupkit import files
from mupkit.errors import MupkitError
from mupkit.scaling.plan import Plan
from mupkit.yaml_file import read_mapping

BaseShapes = dict[str, list[int | None]]


def read_base_shapes(path: files.PathLike) -> BaseShapes:
    """By parameter name, each dimension's base size; None where it does not grow."""
    shapes = read_mapping(path, fold_keys=False)
    for name, shape in shapes.items():
        sizes = isinstance(shape, list) and all(
            size is None or (type(size) is int and size > 0) for size in shape
        )
        if not sizes:
            raise MupkitError(f"{path}: {name} must be a list of sizes and nulls, not {shape!r}.")
    return shapes


def read_base_width(path: files.PathLike) -> int:
    """The width of the base model in a file: the size that the most tensors have."""
    shapes = read_base_shapes(path).values()
    counts = Counter(size for shape in shapes for size in set(shape) if size)
    if not counts:
        raise MupkitError(f"{path} has no width dimension: it was made from one width alone.")
    return max(counts, key=lambda size: (counts[size], -size))


def write_base_shapes(plan: Plan, path: files.PathLike) -> None:
    """Write a file that `mup.set_base_shapes` takes."""
    shapes = {
        name: [size if axis in t.width_axes else None for axis, size in enumerate(t.base_shape)]
        for name, t in plan.tensors.items()
    }
    files.write_files(Path(path).parent, {Path(path).name: yaml.safe_dump(shapes).encode()})
