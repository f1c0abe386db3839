"""The base of everything that mupkit stores as JSON: frozen, validated and versioned."""

import math
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from mupkit.errors import MupkitError
from mupkit.util import files, migrations

Measured = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]
"""A number that may not be finite. JSON stores it as null."""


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
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "its top"
            raise MupkitError(f"{source} is damaged at {place}: {first['msg']}.") from error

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
        return {"format": f"mupkit-{self.FORMAT}", "version": self.VERSION} | super().to_dict()

    @classmethod
    def from_dict(cls, content: dict[str, Any], source: files.PathLike = "The plan") -> Self:
        if not isinstance(content, dict) or content.get("format") != f"mupkit-{cls.FORMAT}":
            raise MupkitError(f"{source} is not a mupkit {cls.FORMAT}.")
        version = content.get("version")
        if not isinstance(version, int) or version < 1:
            raise MupkitError(f"{source} has no valid format version: {version!r}.")
        if version > cls.VERSION:
            raise MupkitError(
                f"{source} has format version {version}, newer than this mupkit's {cls.VERSION}. "
                "Upgrade mupkit."
            )
        rest = {key: value for key, value in content.items() if key not in ("format", "version")}
        return super().from_dict(migrations.upgrade(cls.FORMAT, version, rest), source)
