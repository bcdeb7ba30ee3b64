"""Every field of a checkpoint's JSON files is honoured, known to be harmless, or refused."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..storage import CheckpointError, read_optional_json

Fields = dict[str, Any]


@dataclass(frozen=True)
class Known:
    """
    Attributes:
        honoured: fields that the caller reads.
        fixed: fields that change the result, with the only value that is implemented.
        harmless: fields that do not.
    """

    honoured: Collection[str] = ()
    fixed: Fields = field(default_factory=dict)
    harmless: Collection[str] = ()

    def __or__(self, other: "Known") -> "Known":
        return Known({*self.honoured, *other.honoured}, self.fixed | other.fixed, {*self.harmless, *other.harmless})

    def check(self, place: str, fields: Fields) -> None:
        for name, value in fields.items():
            if value is None or name in self.honoured or name in self.harmless:
                continue
            if name not in self.fixed:
                raise refusal(f"{place} has the unknown field {name}, which may change the result", name)
            if value != self.fixed[name] and not (self.fixed[name] is None and value in ([], {})):
                raise refusal(f"{place} sets {name} to {value!r}, which is not implemented", name)


def refusal(problem: str, name: str) -> CheckpointError:
    return CheckpointError(f"{problem}; load(..., ignore=[{name!r}]) goes on without it")


@dataclass(frozen=True)
class Description:
    """A checkpoint's JSON files, without the fields that the user chose to ignore."""

    folder: Path
    ignored: Collection[str] = ()

    def read(self, name: str, known: Known | None = None) -> Fields:
        """An absent file has no fields."""
        fields = {
            key: value for key, value in read_optional_json(self.folder / name).items() if key not in self.ignored
        }
        if known is not None:
            known.check(name, fields)
        return fields
