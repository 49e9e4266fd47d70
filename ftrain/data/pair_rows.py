"""Rows of preference pairs, with what tells attention that the two replies share a prompt and do not see each other."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ftrain.data.rows import ExampleRows, Row
from ftrain.objectives.preferences import CHOSEN, PROMPT, REJECTED


@dataclass(frozen=True)
class PairRows(ExampleRows):
    """A pair that is longer than a row keeps its prompt and the start of each reply, the longer giving way first."""

    @property
    def more(self) -> dict[str, int | float]:
        return {"branches": PROMPT, "positions": 0, "ends": self.seq_len, "reference": 0.0}

    @cached_property
    def reference(self) -> np.ndarray:
        """[pair, 2]: the reference's log-probabilities of the two replies. They are NaN until they are computed."""
        return np.full((len(self._answered), 2), np.nan, np.float32)

    def fill(self, row: Row, number: int) -> None:
        at = 0
        for document, member in enumerate(self.members(number)):
            start, stop = self._pieces[member]
            parts = self._kept(start, stop)
            places, kept = np.concatenate(parts), [len(each) for each in parts]
            prompt, chosen, _ = kept
            row.put(at, self.examples.tokens[places], self.examples.targets[places], document)
            own = {name: array[at : at + len(places)] for name, array in row.more.items()}
            own["branches"][:] = self.examples.types[places]
            own["positions"][: prompt + chosen] = np.arange(prompt + chosen)
            own["positions"][prompt + chosen :] = np.arange(prompt, prompt + kept[2])
            own["ends"][:] = at + np.repeat([len(places), prompt + chosen, len(places)], kept)
            reference = self.reference[int(member)]
            own["reference"][[prompt, prompt + chosen]] = np.nan_to_num(reference)
            at += len(places)

    @cached_property
    def _answered(self) -> np.ndarray:
        spans = self.examples.spans
        overlong = np.flatnonzero(spans[:, 1] - spans[:, 0] > self.seq_len)
        return np.delete(spans, [n for n in overlong if not self._still_differs(*spans[n, :2])], 0)

    def _kept(self, start: int, stop: int) -> list[np.ndarray]:
        """Returns the places of the tokens that a row has of a pair's prompt, chosen reply and rejected reply."""
        sizes: list[int] = np.bincount(self.examples.types[start:stop], minlength=3).tolist()
        room = max(0, self.seq_len - sizes[PROMPT])
        chosen = min(sizes[CHOSEN], max(room - sizes[REJECTED], -(-room // 2)))
        kept = sizes[PROMPT], chosen, min(sizes[REJECTED], room - chosen)
        places = []
        for size, count in zip(sizes, kept, strict=True):
            places.append(np.arange(start, start + count))
            start += size
        return places

    def _still_differs(self, start: int, stop: int) -> bool:
        chosen, rejected = (self.examples.targets[places] for places in self._kept(start, stop)[1:])
        return bool((chosen[: len(rejected)] != rejected[: len(chosen)]).any())

    @cached_property
    def _pieces(self) -> np.ndarray:
        return self._answered[:, :2]
