"""Accounts for every key of an imported config: each is used, known to be harmless, reported or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ftrain.core import tree
from ftrain.core.errors import UserError


@dataclass(frozen=True)
class Keys:
    """The rules for the keys of a model's or an adapter's config."""

    used: Collection[str]
    inert: Collection[str]
    """Globs of the keys that change no output, whatever their value."""
    harmless: Mapping[str, tuple[object, ...]]
    """For keys that we do not implement, the values with which the outputs match ours. Null is always accepted."""
    refuses_unknown: bool = False
    """Whether an unknown key is an error, since its library may act on it. One that is false or empty never is."""

    def unknown_in(self, settings: Mapping[str, Any], owner: str) -> list[str]:
        """Returns the unknown keys that are set. Raises for a key that would change the outputs."""
        unknown = []
        for name, value in settings.items():
            if value is None or name in self.used or tree.matches(name, self.inert):
                continue
            if value not in self.harmless[name] if name in self.harmless else self.refuses_unknown and value:
                raise unsupported(owner, name, value)
            unknown += [name] * bool(name not in self.harmless and value)
        return unknown


def unsupported(owner: str, name: str, value: object) -> UserError:
    """Returns the error for a setting that changes the outputs and that ftrain does not implement."""
    return UserError(
        f"{owner} has {name} = {value!s:.200}, which changes the outputs and which ftrain does not implement. "
        "Use one without it."
    )
