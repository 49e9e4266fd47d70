"""What a record is, told by the names of its columns."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ftrain.core.errors import unknown

ROLES = {
    "text": ("text", "content", "sentence", "document", "review", "tweet_text"),
    "text_a": ("text_a", "text1", "sentence1", "premise", "question1", "question", "query", "text"),
    "text_b": ("text_b", "text2", "sentence2", "hypothesis", "question2", "text_pair", "passage", "sentence"),
    "label": ("label", "class", "sentiment", "kto_tag"),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "prompt": ("prompt", "question"),
    "completion": ("completion", "response", "answer", "output"),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "template_arguments": ("chat_template_kwargs",),
    "tokens": ("input_ids", "tokens"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
}

Form = Literal["stream", "examples", "classes"]


@dataclass(frozen=True)
class Kind:
    form: Form
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


_OF_CHATS = ("system", "history", "tools", "template_arguments", "label")
KINDS = (
    Kind("examples", ("tokens", "labels"), ("attention_mask",)),
    Kind("examples", ("messages",), _OF_CHATS),
    Kind("examples", ("instruction", "output"), ("input", *_OF_CHATS)),
    Kind("examples", ("prompt", "completion"), ("input", *_OF_CHATS)),
    Kind("classes", ("text_a", "text_b", "label")),
    Kind("classes", ("text", "label")),
    Kind("stream", ("tokens",), ("attention_mask",)),
    Kind("stream", ("text",)),
)
"""The first that fits is taken, since the later ones' columns often come along with the earlier."""

Match = tuple[Kind, dict[str, str]]
"""A kind, and the column for each of its roles."""


@dataclass(frozen=True)
class Columns:
    chosen: Mapping[str, str] = field(default_factory=dict)
    classify: bool | None = None
    """None leaves it to the columns."""
    ignored: Sequence[str] = ()

    def __post_init__(self) -> None:
        for role in self.chosen.keys() - ROLES.keys():
            raise unknown("role in data.columns", role, ROLES)

    @property
    def kinds(self) -> list[Kind]:
        """Those with a place for every chosen column."""
        allowed = [kind for kind in KINDS if self.classify in (None, kind.form == "classes")]
        return [kind for kind in allowed if self.chosen.keys() <= {*kind.needs, *kind.takes}]

    def match(self, names: Iterable[str]) -> Match | None:
        # Each row at the top of each text file is tried as a header.
        if self._spellings.isdisjoint(map(plain, names := list(names))):
            return None
        return next((found for found in self.partial_matches(names) if not lacking(found)), None)

    @cached_property
    def _spellings(self) -> set[str]:
        return {*map(plain, self.chosen.values()), *(name for each in ROLES.values() for name in each)}

    def partial_matches(self, names: Iterable[str]) -> list[Match]:
        present = {plain(name): name for name in reversed(list(names))}
        for ignored in self.ignored:
            present.pop(plain(ignored), None)

        def column(role: str) -> str | None:
            spellings = [self.chosen[role]] if role in self.chosen else ROLES[role]
            return next((present[each] for each in map(plain, spellings) if each in present), None)

        matches = []
        for kind in self.kinds:
            found = {role: name for role in (*kind.needs, *kind.takes) if (name := column(role)) is not None}
            matches.append((kind, found))
        return matches


def lacking(match: Match) -> list[str]:
    return [role for role in match[0].needs if role not in match[1]]


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())
