"""Every key of a model's or an adapter's settings is used, or known to be harmless, or told of, or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ftrain.core import tree
from ftrain.core.errors import UserError


@dataclass(frozen=True)
class Keys:
    used: Collection[str]
    inert: Collection[str]
    """Globs of the keys that change no output, whatever their value."""
    harmless: Mapping[str, tuple[object, ...]]
    """The values that leave the outputs as ours are. Null does too."""
    refuses_unknown: bool = False
    """For a library that knows keys which we do not. An unset one is still harmless."""

    def unknown_in(self, settings: Mapping[str, Any], owner: str) -> list[str]:
        """It raises for a key that would change the outputs."""
        unknown = []
        for name, value in settings.items():
            if value is None or name in self.used or tree.matches(name, self.inert):
                continue
            if value not in self.harmless[name] if name in self.harmless else self.refuses_unknown and value:
                raise unsupported(owner, name, value)
            unknown += [name] * bool(name not in self.harmless and value)
        return unknown


def unsupported(owner: str, name: str, value: object) -> UserError:
    return UserError(
        f"{owner} has {name} = {value!s:.200}, which changes the outputs and which ftrain does not implement. "
        "Use one without it."
    )
