"""Where calls run. A pool calls one function, and knows each call by a name."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, NoReturn, TypeVar

from mupkit.errors import MupkitError, describe
from mupkit.util.redaction import without_credentials

Result = TypeVar("Result")
Calls = Mapping[str, tuple[Any, ...]]
"""By name, the arguments of each call."""


@dataclass(frozen=True)
class Failure:
    """What a call gives in place of a result. The function may return one itself."""

    problem: str
    """A sentence or two."""
    details: str = ""
    """The end of the output, or a traceback."""
    is_final: bool = False
    """Whether another attempt would end in the same way."""
    error: BaseException | None = field(default=None, compare=False)

    @classmethod
    def of(cls, error: BaseException, details: str = "") -> "Failure":
        problem = f"It raised {without_credentials(describe(error))}"
        return cls(problem, without_credentials(details), error=error)


class Stopped(SystemExit):
    """Raised inside a call whose process was told to end, so that the call cleans up."""


def stop(number: int, _: object) -> NoReturn:
    """A signal's handler, which raises `Stopped` once."""
    signal.signal(number, lambda *_: None)
    raise Stopped(128 + number)


class Pool(ABC, Generic[Result]):
    """A `MupkitError` in a call is bad input, and so is raised. Close a pool after use."""

    room = 1
    """How many calls may be under way at once."""

    @abstractmethod
    def start(self, calls: Calls) -> None: ...

    @abstractmethod
    def wait(self) -> Mapping[str, Result | Failure]:
        """Wait for at least one call to end, and return the outcomes by name."""

    def withdraw(self) -> list[str]:
        """Take back the calls that have not begun, and return their names."""
        return []

    @abstractmethod
    def close(self) -> None:
        """Cancel the calls that have not ended."""


class InProcess(Pool[Result]):
    """Makes one call at a time, here. Whatever a call raises passes through."""

    def __init__(self, function: Callable[..., Result | Failure]) -> None:
        self._function = function
        self._calls: Calls = {}

    def start(self, calls: Calls) -> None:
        self._calls = calls

    def wait(self) -> Mapping[str, Result | Failure]:
        return {name: self._function(*arguments) for name, arguments in self._calls.items()}

    def close(self) -> None:
        self._calls = {}


class OnExecutor(Pool[Result]):
    """Hands the calls to a `concurrent.futures` executor, which it does not shut down."""

    room = 1000

    def __init__(self, function: Callable[..., Result | Failure], executor: Executor) -> None:
        self._function, self._executor = function, executor
        self._names: dict[Future[Result | Failure], str] = {}
        self._ended: SimpleQueue[Future[Result | Failure]] = SimpleQueue()

    def _submit(self, arguments: tuple[Any, ...]) -> Future[Result | Failure]:
        try:
            return self._executor.submit(self._function, *arguments)
        except BrokenExecutor as error:
            raise MupkitError(f"The executor takes no more work: {describe(error)}") from error

    def start(self, calls: Calls) -> None:
        for name, arguments in calls.items():
            future = self._submit(arguments)
            self._names[future] = name
            future.add_done_callback(self._ended.put)

    def wait(self) -> Mapping[str, Result | Failure]:
        while (future := self._ended.get()) not in self._names:
            pass  # it was withdrawn
        name = self._names.pop(future)
        if future.cancelled():
            return {name: Failure("It was cancelled.")}
        error = future.exception()
        if isinstance(error, MupkitError | KeyboardInterrupt):
            raise error
        return {name: future.result() if error is None else self._failure(error)}

    def _failure(self, error: BaseException) -> Failure:
        return Failure.of(error)

    def withdraw(self) -> list[str]:
        return [self._names.pop(future) for future in [*self._names] if future.cancel()]

    def close(self) -> None:
        self.withdraw()
