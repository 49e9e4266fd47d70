"""Works out what kind of record a file holds from the names of its columns."""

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
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "messages": ("messages", "conversations", "conversation"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "template_arguments": ("chat_template_kwargs",),
    "tokens": ("input_ids", "tokens"),
    "labels": ("labels",),
    "attention_mask": ("attention_mask",),
}
"""For each role that a column can play, the column names that are recognized for it, in order of preference."""

Form = Literal["stream", "examples", "classes", "pairs"]


@dataclass(frozen=True)
class Kind:
    """A kind of record: the form of its data, the column roles that it needs, and the optional ones that it takes."""

    form: Form
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


_OF_CHATS = ("system", "history", "tools", "template_arguments", "label")
KINDS = (
    Kind("examples", ("tokens", "labels"), ("attention_mask",)),
    Kind("pairs", ("chosen", "rejected"), ("messages", "prompt", "instruction", "input", *_OF_CHATS[:-1])),
    Kind("examples", ("messages",), _OF_CHATS),
    Kind("examples", ("instruction", "output"), ("input", *_OF_CHATS)),
    Kind("examples", ("prompt", "completion"), ("input", *_OF_CHATS)),
    Kind("classes", ("text_a", "text_b", "label")),
    Kind("classes", ("text", "label")),
    Kind("stream", ("tokens",), ("attention_mask",)),
    Kind("stream", ("text",)),
)
"""The kinds of record. The first that fits is used, since an earlier kind often has a later kind's columns too."""

Match = tuple[Kind, dict[str, str]]
"""A kind of record, and the name of the column that plays each of its roles."""


@dataclass(frozen=True)
class Columns:
    """The user's settings for reading records: the columns chosen for roles, and the columns to ignore."""

    chosen: Mapping[str, str] = field(default_factory=dict)
    classify: bool | None = None
    """Whether records are read as texts with class labels. With None, the column names decide."""
    ignored: Sequence[str] = ()

    def __post_init__(self) -> None:
        for role in self.chosen.keys() - ROLES.keys():
            raise unknown("role in data.columns", role, ROLES)

    @property
    def kinds(self) -> list[Kind]:
        """The kinds of record that agree with `classify` and have a role for every chosen column."""
        allowed = [kind for kind in KINDS if self.classify in (None, kind.form == "classes")]
        return [kind for kind in allowed if self.chosen.keys() <= {*kind.needs, *kind.takes}]

    def match(self, names: Iterable[str]) -> Match | None:
        """Returns the first kind whose needed roles are all among these columns, or None."""
        # A quick rejection, since each row at the top of each text file is tried as a header.
        if self._spellings.isdisjoint(map(plain, names := list(names))):
            return None
        return next((found for found in self.partial_matches(names) if not lacking(found)), None)

    @cached_property
    def _spellings(self) -> set[str]:
        return {*map(plain, self.chosen.values()), *(name for each in ROLES.values() for name in each)}

    def partial_matches(self, names: Iterable[str]) -> list[Match]:
        """Returns a match for every allowed kind, including those that lack needed columns."""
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
    """Returns the needed roles for which a match has no column."""
    return [role for role in match[0].needs if role not in match[1]]


def plain(name: str) -> str:
    """Normalizes a column's name to lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())
