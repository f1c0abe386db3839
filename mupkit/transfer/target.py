"""The run that settings are carried to, whichever trainer it is for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.transfer.architecture import Described
from mupkit.transfer.setup_template import Rule
from mupkit.tuning.batch_rules import Values

CLIPPED_SGD = "with folded weights, clipping would shrink SGD's steps as the model widens"


class RunSize(NamedTuple):
    """None stands for what is not known."""

    batch_size: int | None = None
    seq_length: int | None = None
    steps: int | None = None


class Given(NamedTuple):
    """What the user adds to a config that does not say."""

    size: RunSize = RunSize()
    data_parallel: int | None = None
    vocab_size: int | None = None


class Written(NamedTuple):
    files: dict[str, str]
    changes: list[tuple[str, str, str, str]]
    """Beyond the tuned settings: the key, its old and its new value, and the reason."""
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    model: Described
    size: RunSize
    config: RunConfig = field(default_factory=RunConfig)
    optimizer: str | None = None
    """None if the config has no place for one."""
    stated: Values = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @abstractmethod
    def write(self, values: Values, optimizer: str) -> Written:
        """The user's config, with these settings."""

    def named(self, rules: list[Rule]) -> list[Rule]:
        """The rules, under all of the names that the target's trainers give their tensors."""
        return rules


def agreed(flag: str, given: int | None, stated: int | None, source: str) -> int | None:
    """A flag says what a file does not. It cannot overrule one, which the run would still read."""
    if given and stated and given != stated:
        raise MupkitError(f"{flag} is {given}, but {source} has {stated}. Drop the flag.")
    return stated or given
