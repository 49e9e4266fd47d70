"""The reference's log-probabilities for preference pairs. They are computed once, ahead, and kept with the run."""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save
from torch import Tensor
from upath import UPath
from xxhash import xxh3_64_hexdigest

from ftrain.checkpoint import storage
from ftrain.core.state import State
from ftrain.data.mixture import Mixture
from ftrain.data.pair_rows import PairRows
from ftrain.data.rows import PADDING
from ftrain.objectives.preferences import CHOSEN, REJECTED
from ftrain.runtime.parameters import whole
from ftrain.runtime.step import Step
from ftrain.spec.job import Job

_SAVE_SECONDS = 60.0


@dataclass(frozen=True)
class Reference:
    """Fills in `PairRows.reference` for a job. On a mesh, all ranks make the same calls and get the same values."""

    job: Job
    step: Step
    file: UPath | None = None
    """Where the values are kept. Only rank 0 touches it."""

    @cached_property
    def is_needed(self) -> bool:
        """Whether the objective reads them, which a reference-free loss does not."""
        if not self.job.data.has_pairs:
            return False
        batch = cast(Mixture, self.job.data.valid or self.job.data.train).filled([], self.job.batch)
        last = self.step.passes.trace(batch, train=False)[-1].forward
        return last is not None and ("batch", list(batch).index("reference")) in last.reads

    def load(self) -> None:
        """Takes what the file has. Whatever is missing or damaged there is computed again."""
        if self.file is not None and self.is_needed:
            stored = self.job.from_rank_zero(self._stored)
            for key, part in self._parts.items():
                if key in stored and stored[key].shape == part.reference.shape:
                    part.reference[:] = stored[key]

    def missing(self, positions: range | None) -> list[tuple[Mixture, list[tuple[int, int]]]]:
        """Returns, in batches, the rows that lack values, among validation's and these positions of training."""
        if not self.is_needed:
            return []
        spec, data = self.job.spec, self.job.data
        wanted = [(data.valid, data.valid.rows(spec.eval.rows))] if data.valid else []
        if positions is not None:
            positions = range(self.job.batch) if spec.train.overfit else positions
            is_all = len(positions) > 2 * data.train.count
            some = data.train.rows() if is_all else data.train.rows_at(positions, spec.seed, spec.data.shuffle)
            wanted.append((data.train, some))
        batches = []
        for mixture, rows in wanted:
            parts = cast(Sequence[PairRows], mixture.parts)
            lacking = iter(
                [
                    (n, row)
                    for n, row in dict.fromkeys(rows)
                    if np.isnan(parts[n].reference[parts[n].members(row)]).any()
                ]
            )
            while batch := list(islice(lacking, self.job.batch)):
                batches.append((mixture, batch))
        return batches

    def compute(
        self, state: State, batches: Sequence[tuple[Mixture, list[tuple[int, int]]]]
    ) -> Generator[int, None, None]:
        """Scores these batches under `state`, and yields how many are done. Closing it early keeps what it has."""
        saved = time.monotonic()
        try:
            for done, (mixture, rows) in enumerate(batches, 1):
                batch = mixture.filled(rows, self.job.batch)
                log_probs = cast(Tensor, whole(self.step.log_probs(state, batch))).cpu().numpy()
                for index, (number, row) in enumerate(rows):
                    documents, branches = (batch[name][index].numpy() for name in ("documents", "branches"))
                    part, real = cast(PairRows, mixture.parts[number]), documents != PADDING
                    totals = np.bincount(3 * documents[real] + branches[real], log_probs[index, real]).reshape(-1, 3)
                    part.reference[part.members(row)] = totals[:, [CHOSEN, REJECTED]]
                if time.monotonic() - saved > _SAVE_SECONDS:
                    self._save()
                    saved = time.monotonic()
                yield done
        finally:
            self._save()

    @cached_property
    def _parts(self) -> dict[str, PairRows]:
        """Each source's rows, by a name that changes with anything that would change its pairs or their order."""
        data = self.job.spec.data
        share = data.valid if isinstance(data.valid, float) else 0
        splits = {"valid": self.job.data.valid} | ({"train": self.job.data.train} if self.job.is_training else {})
        return {
            f"{split} {number} {part.fingerprint} {share} {data.seq_len}": cast(PairRows, part)
            for split, mixture in splits.items()
            for number, part in enumerate(mixture.parts if mixture else ())
        }

    def _stored(self) -> dict[str, np.ndarray]:
        assert self.file is not None
        try:
            named = {name.rpartition(" "): x for name, x in load(self.file.read_bytes()).items()}
        except (FileNotFoundError, SafetensorError):
            return {}
        return {key: x for (key, _, checksum), x in named.items() if checksum == xxh3_64_hexdigest(x.tobytes())}

    def _save(self) -> None:
        if self.file is not None and self.job.is_training and self.step.world.rank == 0:
            named = {f"{key} {xxh3_64_hexdigest(p.reference.tobytes())}": p.reference for key, p in self._parts.items()}
            storage.make_folder(self.file.parent)
            storage.write_atomically(self.file, save(named))
