"""A run's numbered checkpoints. Their order is by step, never by a file's time."""

import re
from itertools import count

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.manifest import NAME
from ftrain.core.errors import UserError
from ftrain.files.run_names import home_of

_STEP = re.compile(r"step-(\d{8,})")


class History:
    def __init__(self, run: UPath) -> None:
        self.folder = run / "checkpoints"

    def tokenizer_at(self, name: str) -> UPath:
        """The run's own copy, so that it outlives the original."""
        return self._shared("tokenizers", name)

    def frozen_at(self, name: str) -> UPath:
        return self._shared("frozen", name)

    def at(self, step: int) -> UPath:
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Oldest first, finished or not."""
        return sorted(int(found[1]) for path in storage.children(self.folder) if (found := _STEP.fullmatch(path.name)))

    def committed(self) -> list[int]:
        return [step for step in self.steps() if (self.at(step) / NAME).exists()]

    def set_aside(self, step: int) -> UPath:
        names = (f"{self.at(step).name}{f'.{n}' if n > 1 else ''}.damaged" for n in count(1))
        target = next(self.folder / name for name in names if not (self.folder / name).exists())
        storage.move(self.at(step), target)
        return target

    def _shared(self, kind: str, name: str) -> UPath:
        return home_of(self.folder.parent) / kind / UPath(name).name


def require_checkpoint(run: str) -> UPath:
    if (checkpoint := newest_checkpoint(storage.locate(run))) is None:
        raise UserError(f"There is no checkpoint at {run}. Give a run's folder, or one of its checkpoints.")
    return checkpoint.absolute() if storage.is_local(checkpoint) else checkpoint


def newest_checkpoint(path: UPath) -> UPath | None:
    """`path` if it is a checkpoint, its newest if it is a run, and else None."""
    if (path / NAME).exists() or _STEP.fullmatch(path.name):
        return path
    history = History(path)
    return next(map(history.at, reversed(history.committed())), None)
