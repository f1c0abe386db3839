"""The errors that mupkit raises on purpose."""

import importlib
from types import ModuleType


class MupkitError(ValueError):
    """Input that mupkit cannot work with. The message names the cause."""


class MupkitWarning(UserWarning):
    """A set-up that runs, but probably does not do what was meant."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MupkitError(
            f"This needs {module}, which did not import ({error}). Install it with "
            f"`pip install {module}`, or `pip install '.[{extra}]'` in mupkit's checkout."
        ) from error


def describe(error: BaseException) -> str:
    """Someone else's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
