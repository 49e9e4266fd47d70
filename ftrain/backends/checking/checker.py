"""Gives verdicts on one device's kernels, and stores them for as long as its software stays the same."""

import hashlib
import inspect
import json
import os
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import torch

from ftrain.backends.base import Backend
from ftrain.backends.checking.child import run_in_child
from ftrain.backends.checking.verdicts import Check, Status, Verdict
from ftrain.core import torch_internals
from ftrain.files.cache_root import cache_root

_remembered: dict[Path, Verdict] = {}
"""This process's verdicts by their files, for where the cache cannot be written."""


class Checker:
    """The self-check of one device. Its cache only saves time: a file that cannot be used counts as missing."""

    def __init__(self, backend: Backend, device_index: int | None) -> None:
        self._backend = backend
        self._device_index = device_index
        software = torch.__version__, backend.versions(), _code_version(type(backend))
        self.fingerprint = _digest(repr((backend.device_name(device_index), backend.capability, software)))
        """Equal for devices on which a kernel does the same."""
        self._folder = cache_root() / "kernels" / self.fingerprint

    def verdicts(self, checks: Iterable[Check]) -> dict[Check, Verdict]:
        """Returns the verdict on each of `checks`, and runs those that have none yet."""
        verdicts = {}
        missing = []
        for check in checks:
            verdict = self._stored(check)
            if verdict is None or verdict.status == Status.UNCHECKED:
                missing.append(check)
            else:
                verdicts[check] = verdict
        return verdicts | self.run(missing)

    def run(self, checks: Iterable[Check]) -> dict[Check, Verdict]:
        """Runs `checks` in a child process, and stores their verdicts in place of any earlier ones."""
        ordered = sorted(checks, key=repr)
        if not ordered:
            return {}
        verdicts = run_in_child(self._backend, self._device_index, ordered)
        for check, verdict in verdicts.items():
            self._store(check, verdict)
        return verdicts

    def checks_asked_for(self) -> list[Check]:
        """Returns every check that is in the cache, those that could not be completed included."""
        checks = []
        with suppress(OSError):
            for file in self._folder.glob("*.json"):
                entry = self._read(file)
                if entry:
                    checks.append(entry[0])
        return checks

    def _stored(self, check: Check) -> Verdict | None:
        file = self._file(check)
        entry = self._read(file)
        return entry[1] if entry else _remembered.get(file)

    def _read(self, file: Path) -> tuple[Check, Verdict] | None:
        try:
            entry = json.loads(file.read_bytes())
            check = Check.of(entry.pop("kernel"), entry.pop("variant"))
            verdict = Verdict(Status(entry.pop("status")), **entry)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None
        return (check, verdict) if self._file(check) == file else None

    def _store(self, check: Check, verdict: Verdict) -> None:
        file = self._file(check)
        entry = {"kernel": check.kernel, "variant": dict(check.settings), **asdict(verdict)}
        # Other runs may read or write the same file meanwhile.
        partial = file.with_suffix(f".{secrets.token_hex(4)}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(entry))
            os.replace(partial, file)
        except OSError:
            _remembered[file] = verdict
            with suppress(OSError):
                partial.unlink()

    def _file(self, check: Check) -> Path:
        return self._folder / f"{_digest(repr(check))}.json"


def _code_version(backend_type: type) -> str:
    """Returns a digest of all code that a kernel or its cases may consist of."""
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), Path(torch_internals.__file__)]
    with suppress(OSError, TypeError):
        files.append(Path(inspect.getfile(backend_type)))
    sources = [file.read_bytes() for file in files if file.is_file()]
    return _digest(repr((backend_type.__qualname__, sources)))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
