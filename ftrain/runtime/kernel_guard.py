"""Keeps every fast kernel out of a run's graphs until it has passed the self-check, on all ranks alike."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from operator import or_

from torch import fx

from ftrain.backends import Backend
from ftrain.backends.checking.checker import Checker
from ftrain.backends.checking.child import longest_wait
from ftrain.backends.checking.verdicts import Check, Status, Verdict, checks_for
from ftrain.compiler.pieces import PieceGraphs
from ftrain.core.errors import RunError
from ftrain.plan.plan import Plan
from ftrain.runtime.hosts import Hosts

Tracer = Callable[[Plan], list[PieceGraphs]]
Requests = dict[str, tuple[int, set[Check]]]
"""For each fingerprint of a device and its software, the first rank that has it, and what all such ranks need."""


class KernelGuard:
    """Traces a plan's pieces, has the fast kernels in them checked, and traces again without those that fail.

    No kernel changes a graph's collectives, so a rank may also do without one that the others use.
    """

    def __init__(self, backend: Backend, device_index: int | None) -> None:
        self._backend = backend
        self._device_index = device_index
        self._passed: set[Check] = set()
        self._refused: set[str] = set()

    def trace(self, plan: Plan, tracer: Tracer, hosts: Hosts) -> list[PieceGraphs]:
        """Returns graphs whose kernels have passed on every rank's device. All ranks must call it together."""
        while True:
            pieces, checks = self._trace_without(self._refused, plan, tracer)
            if not self._backend.self_checks:
                return pieces
            refused_before = len(self._refused)
            self._note(self._objections(checks - self._passed, hosts), checks, is_loud=hosts.rank == 0)
            if len(self._refused) == refused_before:
                return pieces

    def trace_alone(self, plan: Plan, tracer: Tracer) -> list[PieceGraphs]:
        """Returns graphs that the other ranks may not need. They keep to kernels that have passed already."""
        excluded = set(self._refused)
        while True:
            pieces, checks = self._trace_without(excluded, plan, tracer)
            unproven = {check.kernel for check in checks - self._passed}
            if not unproven:
                return pieces
            excluded |= unproven

    def _trace_without(self, names: set[str], plan: Plan, tracer: Tracer) -> tuple[list[PieceGraphs], set[Check]]:
        backend = replace(plan.backend, refused=plan.backend.refused | names)
        with backend.computing():
            pieces = tracer(replace(plan, backend=backend) if names else plan)
        if not self._backend.self_checks:
            return pieces, set()
        checks = checks_for(backend.kernels, _nodes(pieces))
        for check in checks:
            if check.kernel in names:
                raise RunError(f'The kernel "{check.kernel}" has not passed its self-check, but is called even so.')
        return pieces, checks

    @cached_property
    def _checker(self) -> Checker:
        return Checker(self._backend, self._device_index)

    def _objections(self, checks: set[Check], hosts: Hosts) -> dict[Check, Verdict]:
        """Returns the verdicts that did not pass on some rank. One rank checks for all that have its kind of device."""
        requests = hosts.combine({self._checker.fingerprint: (hosts.rank, checks)}, _merged)
        checking_rank, wanted = requests[self._checker.fingerprint]
        verdicts = self._checker.verdicts(wanted) if hosts.rank == checking_rank else {}
        objections = {check: verdict for check, verdict in verdicts.items() if verdict.status != Status.PASSED}
        # The run's own timeout is for steps, and may be shorter than a check.
        usual_timeout = hosts.timeout
        hosts.timeout += timedelta(seconds=max(longest_wait(len(wanted)) for _, wanted in requests.values()))
        try:
            return hosts.combine(objections, or_)
        finally:
            hosts.timeout = usual_timeout

    def _note(self, objections: dict[Check, Verdict], checks: set[Check], is_loud: bool) -> None:
        self._passed |= checks - objections.keys()
        for check, verdict in objections.items():
            if is_loud and check.kernel not in self._refused:
                logging.getLogger("ftrain").warning(_refusal(check, verdict))
            self._refused.add(check.kernel)


def _nodes(pieces: list[PieceGraphs]) -> Iterator[fx.Node]:
    graphs = set()
    for piece in pieces:
        graphs |= {piece.constants, piece.prepare, piece.common, piece.forward, piece.backward, piece.backward_weights}
    for graph in graphs:
        if graph is not None:
            yield from graph.nodes.nodes


def _merged(ours: Requests, theirs: Requests) -> Requests:
    merged = dict(ours)
    for fingerprint, (rank, checks) in theirs.items():
        other_rank, other_checks = merged.get(fingerprint, (rank, checks))
        merged[fingerprint] = min(rank, other_rank), checks | other_checks
    return merged


def _refusal(check: Check, verdict: Verdict) -> str:
    outcome = "failed its self-check" if verdict.status == Status.FAILED else "could not be checked"
    return (
        f'The kernel "{check.kernel}" ({check.description}) {outcome}: {verdict.reason}. '
        "This run uses the plain one, which is slower. `ftrain doctor` checks it again."
    )
