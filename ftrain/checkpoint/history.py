"""A run's numbered checkpoints. Their order is by step, never by a file's time."""

import re
from itertools import count

from upath import UPath

from ftrain.checkpoint import storage
from ftrain.checkpoint.manifest import NAME, read_manifest
from ftrain.core.errors import UserError
from ftrain.files.run_names import BEST, home_of

_STEP = re.compile(r"step-(\d{8,})")


class History:
    """The checkpoints in a run's folder, and the tokenizers and frozen weights that they share."""

    def __init__(self, run: UPath) -> None:
        self.folder = run / "checkpoints"

    def tokenizer_at(self, name: str) -> UPath:
        """Returns the folder of the run's own copy of a tokenizer, which outlives the original."""
        return self._shared("tokenizers", name)

    def frozen_at(self, name: str) -> UPath:
        """Returns the folder of the frozen weights that the run has saved under `name`."""
        return self._shared("frozen", name)

    def reference_at(self, name: str) -> UPath:
        """Returns the file of a preference run's reference log-probabilities."""
        return self._shared("reference", name)

    def best(self) -> UPath:
        """Returns the checkpoint with the lowest validation loss, as the newest one names it."""
        steps = self.committed()
        best = read_manifest(self.at(steps[-1])).run.get("best") if steps else None
        if not best or best["step"] not in steps:
            raise UserError(
                f"{self.folder.parent} keeps no best checkpoint. That takes data.valid, a validation after the first "
                "step, and checkpoint.best = true. Name the run itself, or one of its checkpoints."
            )
        return self.at(best["step"])

    def at(self, step: int) -> UPath:
        """Returns the folder of the checkpoint for `step`, which may not exist."""
        return self.folder / f"step-{step:08}"

    def steps(self) -> list[int]:
        """Returns the steps of all checkpoints, finished or not, oldest first."""
        return sorted(int(found[1]) for path in storage.children(self.folder) if (found := _STEP.fullmatch(path.name)))

    def committed(self) -> list[int]:
        """Returns the steps of the finished checkpoints, which have a manifest, oldest first."""
        return [step for step in self.steps() if (self.at(step) / NAME).exists()]

    def set_aside(self, step: int) -> UPath:
        """Renames a damaged checkpoint to *.damaged, and returns its new path."""
        names = (f"{self.at(step).name}{f'.{n}' if n > 1 else ''}.damaged" for n in count(1))
        target = next(self.folder / name for name in names if not (self.folder / name).exists())
        storage.move(self.at(step), target)
        return target

    def _shared(self, kind: str, name: str) -> UPath:
        return home_of(self.folder.parent) / kind / UPath(name).name


def require_checkpoint(run: str) -> UPath:
    """Returns the checkpoint at `run`, or the newest in that run's folder. Raises if there is none."""
    if (checkpoint := newest_checkpoint(storage.locate(run))) is None:
        raise UserError(f"There is no checkpoint at {run}. Give a run's folder, or one of its checkpoints.")
    return checkpoint.absolute() if storage.is_local(checkpoint) else checkpoint


def newest_checkpoint(path: UPath) -> UPath | None:
    """Returns `path` if it is a checkpoint, its newest finished checkpoint if it is a run, and otherwise None."""
    if (path / NAME).exists() or _STEP.fullmatch(path.name):
        return path
    if path.name == BEST and not path.exists() and History(path.parent).steps():
        return History(path.parent).best()
    history = History(path)
    return next(map(history.at, reversed(history.committed())), None)
