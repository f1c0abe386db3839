"""The scaled step: groups hold the base model's settings, and muP's factors act only in step()."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Callable

from mupkit.errors import MupkitError


class _Method:
    """Stands in for a bound method. A subclass would not do, since ZeRO checks the class."""

    def __init__(self, optimizer: Any, function: Callable[..., Any]) -> None:
        # Weakly, so that a dropped optimizer frees its state at once.
        self._optimizer = weakref.ref(optimizer)
        self.__func__ = function
        self.__signature__ = inspect.signature(functools.partial(function, None))
        self.__name__ = function.__name__

    @property
    def __self__(self) -> Any:
        return self._optimizer()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.__self__ is None:
            raise MupkitError("This optimizer has been freed. Keep it, and not only its method.")
        return self.__func__(self.__self__, *args, **kwargs)


class ScaledStep:
    """Calls `scale` as one optimizer's step begins, and `restore` however that ends."""

    def scale(self, optimizer: Any) -> None:
        raise NotImplementedError

    def restore(self, optimizer: Any) -> None:
        raise NotImplementedError

    def attach(self, optimizer: Any) -> Any:
        has_hooks = hasattr(optimizer, "register_step_pre_hook")  # from torch 2.0
        if has_hooks:
            optimizer.register_step_pre_hook(self.before_step)
            optimizer.register_step_post_hook(self.after_step)

        @functools.wraps(type(optimizer).step)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            optimizer.mup_keep_alive = None
            try:
                if has_hooks:
                    return type(optimizer).step(optimizer, *args, **kwargs)
                args, kwargs = self.before_step(optimizer, (optimizer, *args), kwargs)
                return type(optimizer).step(*args, **kwargs)
            finally:  # a step that raises never reaches its post-hook
                self.restore(optimizer)

        self.stand_in(optimizer, "step", step)
        optimizer.mup_keep_alive = optimizer  # or `Adam(...).step()` would free it before the call
        return optimizer

    def keep_in_copies(self, optimizer: Any) -> None:
        """Make this step a part of the optimizer's copies and pickles."""

        def reduce(optimizer: Any, protocol: int) -> tuple[Any, ...]:
            return _copied, (type(optimizer), optimizer.__getstate__(), self)

        self.stand_in(optimizer, "__reduce_ex__", reduce)

    @staticmethod
    def stand_in(optimizer: Any, name: str, function: Callable[..., Any]) -> None:
        vars(optimizer)[name] = _Method(optimizer, function)

    def before_update(self, optimizer: Any) -> None:
        """Called once the gradients are complete and the groups are scaled."""

    def before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.scale(optimizer)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self.before_update(optimizer)
            return args, kwargs

        def with_base_settings() -> Any:
            """Run the closure unscaled: it may read or write a rate, as Lightning's does."""
            self.restore(optimizer)
            loss = closure()
            self.scale(optimizer)
            self.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": with_base_settings}
        return (args[0], with_base_settings, *args[2:]), kwargs

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self.restore(optimizer)


def _copied(kind: Any, state: dict[str, Any], step: ScaledStep) -> Any:
    """Rebuild a copied or pickled optimizer, which would otherwise lose its scaling."""
    optimizer = kind.__new__(kind)
    optimizer.__setstate__(state)
    step.keep_in_copies(optimizer)
    return step.attach(optimizer)
