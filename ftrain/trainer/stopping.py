"""Decides when a run stops on request, such that all ranks stop after the same step."""

from ftrain.launch.signals import StopRequest
from ftrain.trainer.report.meter import Meter

# Ranks exchange their stop requests about this often, since doing so at each step would slow a small model.
_AGREE_SECONDS = 0.25


class Stopping:
    """The ranks' agreement on whether to stop. `is_agreed` turns true on all of them at the same point."""

    def __init__(self, request: StopRequest, meter: Meter) -> None:
        self.request, self.meter = request, meter
        self.is_agreed = False
        self._steps_to_skip = 0

    def after_step(self, seconds: float) -> None:
        """Asks the ranks whether to stop, if enough steps have passed. `seconds` is the last step's duration."""
        self._steps_to_skip -= 1
        if self._steps_to_skip <= 0:
            self.ask(seconds)

    def ask(self, step_seconds: float = _AGREE_SECONDS) -> bool:
        """Returns whether any rank has been told to stop. All ranks call it at the same points."""
        is_requested, slowest = self.meter.share(bool(self.request), max(step_seconds, self.meter.device_seconds))
        self.is_agreed = bool(is_requested)
        self._steps_to_skip = int(_AGREE_SECONDS / slowest) if self.meter.plan.mesh.size > 1 else 0
        return self.is_agreed
