"""A reference from a hook or a stand-in back to the model that holds it."""

import weakref
from typing import Any


class HoldsModel:
    """Weakly, so that deleting the model frees its memory at once. A copy holds a copy."""

    def __init__(self, model: Any = None) -> None:
        self._model = None if model is None else weakref.ref(model)

    @property
    def model(self) -> Any:
        return None if self._model is None else self._model()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (), {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HoldsModel.__init__(self, state["model"])
