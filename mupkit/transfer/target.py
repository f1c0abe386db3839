"""The run that settings are carried to, whichever trainer it is for."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

from mupkit.errors import MupkitError
from mupkit.proxy.config import RunConfig
from mupkit.standalone.rule import Rule
from mupkit.transfer.model_description import ModelDescription
from mupkit.transfer.run_size import RunSize
from mupkit.tuning.batch_rules import Values

CLIPPED_SGD = "with folded weights, clipping would shrink SGD's steps as the model widens"


class TargetFlags(NamedTuple):
    """What the user adds to a config that does not say."""

    size: RunSize = RunSize()
    data_parallel: int | None = None
    vocab_size: int | None = None


class ConfigFiles(NamedTuple):
    """The target's config as it is to be written, by file name."""

    files: dict[str, str]
    changes: list[tuple[str, str, str, str]]
    """Beyond the tuned settings: the key, its old and its new value, and the reason."""
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Target(ABC):
    """A model and its run, as the user's config describes them."""

    model: ModelDescription
    size: RunSize
    config: RunConfig = field(default_factory=RunConfig)
    optimizer: str | None = None
    """None if the config has no place for one."""
    stated: Values = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @abstractmethod
    def write(self, values: Values, optimizer: str) -> ConfigFiles:
        """Return the user's config with these settings."""

    def named(self, rules: list[Rule]) -> list[Rule]:
        """Return the rules under all of the names that the target's trainers give their tensors."""
        return rules


def agreed(flag: str, given: int | None, stated: int | None, source: str) -> int | None:
    """Return the value that a flag or a file gives, and raise if they differ.

    A flag cannot overrule a file, which the run would still read.
    """
    if given and stated and given != stated:
        raise MupkitError(f"{flag} is {given}, but {source} has {stated}. Drop the flag.")
    return stated or given
