"""The errors that mupkit raises on purpose."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

_diagnoses = 0  # not by thread, since autograd runs hooks on threads of its own


class MupkitError(ValueError):
    """Input that mupkit cannot work with.

    Args:
        message: Names the cause.

    Example:
        >>> import mupkit
        >>> from torch import nn
        >>> mupkit.plan_of(nn.Linear(8, 4))
        Traceback (most recent call last):
        mupkit.errors.MupkitError: This model has no muP plan. Build it with mupkit.parametrize.
    """


class MupkitWarning(UserWarning):
    """A set-up that runs, but probably does not do what was meant.

    Args:
        message: Names the cause.

    Example:
        >>> import mupkit, warnings
        >>> from torch import nn
        >>> build = lambda w: nn.Sequential(nn.Linear(8, w), nn.Linear(w, w), nn.Linear(w, 4))
        >>> with warnings.catch_warnings(action="error", category=MupkitWarning):
        ...     mupkit.make_optimizer(mupkit.parametrize(build, 128, 32), "adam", weight_decay=0.1)
        Traceback (most recent call last):
        mupkit.errors.MupkitWarning: Adam's L2 weight decay does not transfer across width. ...
    """


@contextmanager
def diagnosing() -> Iterator[None]:
    """Inside, a fault is left for the report to name, and the guard does not raise."""
    global _diagnoses
    _diagnoses += 1
    try:
        yield
    finally:
        _diagnoses -= 1


def is_diagnosing() -> bool:
    return _diagnoses > 0


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MupkitError(
            f"This needs {module}, which did not import ({error}). Install it with "
            f"`pip install {module.partition('.')[0]}`, or "
            f"`pip install '.[{extra}]'` in mupkit's checkout."
        ) from error


def describe(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
