"""What the user should know about a source before training on it. Data that goes unused is reported, or refused."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ftrain.core.errors import UserError
from ftrain.data.columns import Columns, plain
from ftrain.data.formats.record import Record
from ftrain.data.template import REASONING, Chat
from ftrain.data.tokenizers import Tokenizer

_FEW, _SMALL_SHARE, _PLACES, _COLUMNS = 10, 0.05, 3, 40
_OF_EXAMPLES = {"weight", "image", "images", "video", "videos", "audio", "audios"}
_CHECKED = {*REASONING, "tools", "tool_calls", "tool_call_id"}
_MASKS = {"completion_mask", "assistant_masks", "loss_mask", "seq_lengths"}


class _Tally:
    """A count of occurrences, with the places of the first few."""

    def __init__(self) -> None:
        self.count, self.places = 0, list[str]()

    def add(self, place: object) -> None:
        self.count += 1
        self.places += [str(getattr(place, "place", place))] if self.count <= _PLACES else []

    def __str__(self) -> str:
        return "; ".join([*self.places, *["and more"] * (self.count > _PLACES)])


class Findings:
    """A collector of a source's unusable records, unread fields and texts that spell a special token."""

    def __init__(self, columns: Columns, tokenizer: Tokenizer, are_examples: bool) -> None:
        self._ignored, self._vital = {*map(plain, columns.ignored)}, _MASKS | (_OF_EXAMPLES if are_examples else set())
        spellings = [re.escape(tokenizer.decode([id])) for id in sorted(tokenizer.specials)]
        self._special = re.compile("|".join(filter(None, spellings)) or "(?!)").search if spellings else lambda _: None
        self._template = (tokenizer.template or "") if are_examples else ""
        self._records, self._unread, self._with_specials = 0, dict[str, None](), _Tally()
        self._lacks: dict[str, _Tally] = defaultdict(_Tally)

    def add(self, record: Record, lack: str | None, unread: Sequence[str], texts: Iterable[str]) -> None:
        """Counts a record, which is unusable if `lack` is set. Raises if an unread field affects what is learned."""
        self._records += 1
        if lack:
            self._lacks[lack].add(record)
        for name in [name for name in unread if name not in self._unread and plain(name) not in self._ignored]:
            if plain(name) in self._vital:
                raise record.fault(
                    f"its field {name!r} bears on what is learned, and ftrain does not read it. Remove it, or if "
                    "it does not matter, list it in data.ignore."
                )
            self._unread[name] = None
        self.add_texts(record, texts)

    def unread_in(self, chat: Chat) -> list[str]:
        """Returns the chat's keys that the template never names.

        Tool calls and reasoning are exempt, since their text is looked for in the rendered chat instead.
        """
        keys = [*(key for each in chat.messages for key in each.more), *chat.arguments]
        return [key for key in keys if key not in _CHECKED and key not in self._template]

    def add_texts(self, place: object, texts: Iterable[str]) -> None:
        """Notes `place` if any of the texts spells a special token."""
        if any(map(self._special, texts)):
            self._with_specials.add(place)

    def notes(self) -> list[str]:
        """Returns the findings as sentences for the user. Raises if too many records are unusable."""
        notes = [
            f"{each.count:,} records have {lack}, and are left out ({each})." for lack, each in self._lacks.items()
        ]
        require_few(sum(each.count for each in self._lacks.values()), self._records, " ".join(notes), "Mend them")
        if names := [f"{name:.40}" for name in self._unread]:
            notes += [f"These fields are not read: {', '.join(names[:_COLUMNS])}{', ...' * (len(names) > _COLUMNS)}."]
        if (tally := self._with_specials).count:
            notes += [f"{tally.count:,} texts spell a special token, which is read as that token ({tally})."]
        return notes


def require_few(count: int, total: int, notes: str, mend: str) -> None:
    """Raises if `count` unusable records are too many: all of `total`, or more than both 10 and 5% of it."""
    if count > max(_FEW, _SMALL_SHARE * total) or count == total > 0:
        told = notes.replace(", and are left out", "")
        raise UserError(f"Too many of {total:,} records cannot be used: {told} {mend}, or remove them.")
