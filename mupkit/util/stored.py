"""The base of everything that mupkit stores as JSON: frozen, validated and versioned."""

from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from mupkit.errors import MupkitError
from mupkit.util import files, migrations
from mupkit.util.plain_data import format_header

Kind = TypeVar("Kind")

_adapter: Any = cache(TypeAdapter)


def validated(kind: type[Kind], content: Any, source: files.PathLike) -> Kind:
    """Return stored content as a model or a dataclass. Damage raises, and names `source`."""
    try:
        return _adapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its top"
        raise MupkitError(f"{source} is damaged at {place}: {first['msg']}.") from error


def upgraded(kind: Any, content: Any, source: files.PathLike) -> dict[str, Any]:
    """Return a file's content in today's form, without its header. Raise if that is another's."""
    if not isinstance(content, dict) or content.get("format") != format_header(kind)["format"]:
        raise MupkitError(f"{source} is not a mupkit {kind.FORMAT}.")
    version = content.get("version")
    if not isinstance(version, int) or version < 1:
        raise MupkitError(f"{source} has no valid format version: {version!r}.")
    if version > kind.VERSION:
        raise MupkitError(
            f"{source} has format version {version}, newer than this mupkit's {kind.VERSION}. "
            "Upgrade mupkit."
        )
    rest = {key: value for key, value in content.items() if key not in ("format", "version")}
    return migrations.upgrade(kind.FORMAT, version, rest)


class Data(BaseModel):
    """Frozen, plain data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.with_added_fields(type(self), state))

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which has JSON's types only."""
        return self.model_dump(mode="json")

    @classmethod
    def from_dict(cls, content: dict[str, Any], source: files.PathLike = "The plan") -> Self:
        """Read what `to_dict` returned. Damage raises a `MupkitError` that names `source`."""
        return validated(cls, content, source)

    def to_json(self) -> bytes:
        """Return the stored form as JSON."""
        return files.to_json(self.to_dict())

    def save(self, path: files.PathLike) -> None:
        """Write a JSON file. A failed write raises `MupkitError`, and keeps any earlier file."""
        files.write_files(Path(path).parent, {Path(path).name: self.to_json()})

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read what `save` wrote. A damaged or newer file raises `MupkitError`."""
        return cls.from_dict(files.read_json(path), path)


class Versioned(Data):
    """Data whose stored form opens with the name and the version of its format."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def to_dict(self) -> dict[str, Any]:
        return format_header(self) | super().to_dict()

    @classmethod
    def from_dict(cls, content: dict[str, Any], source: files.PathLike = "The plan") -> Self:
        return super().from_dict(upgraded(cls, content, source), source)
