"""The spec's [optimizer] as a Transform."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ftrain import optim
from ftrain.core import tree
from ftrain.core.errors import UserError, unknown
from ftrain.core.model import Model
from ftrain.files.named_code import call_with, names_code
from ftrain.plan.sharding import require_matches
from ftrain.spec.schema import OptimizerSpec

_ADAMW = {"betas": [0.9, 0.95], "eps": 1e-8}
_OWN_KEYS: dict[str, dict[str, Any]] = {
    "adamw": _ADAMW,
    "sgd": {"momentum": 0.0},
    "agd": {"betas": [0.9, 0.999], "delta": 1e-5},
    "muon": _ADAMW | {"momentum": 0.95},
}
Clock = Callable[[Tensor], Tensor]
_DECAY = ("weight_decay", "no_decay")


def own_settings(spec: OptimizerSpec) -> dict[str, Any]:
    """Returns the settings that only some optimizers have, such as betas, with this one's defaults filled in.

    It raises for a setting that does not apply.
    """
    given = spec.model_dump(include={key for keys in _OWN_KEYS.values() for key in keys}, exclude_none=True)
    if spec.floor is not None and spec.schedule == "constant":
        raise UserError("optimizer.floor is where a decay ends, and the constant schedule has none. Remove it.")
    if spec.cooldown and spec.schedule != "wsd":
        raise UserError('optimizer.cooldown is the decaying share of wsd. Set schedule = "wsd", or remove it.')
    if names_code(spec.name):
        return given
    if spec.name not in _OWN_KEYS:
        raise unknown("optimizer", spec.name, _OWN_KEYS)
    for key in sorted((given.keys() - _OWN_KEYS[spec.name].keys()) | (spec.settings or {}).keys()):
        raise UserError(f"optimizer.{key} is no setting of {spec.name}. Remove it, or choose another optimizer.")
    return _OWN_KEYS[spec.name] | given


def make_optimizer(
    spec: OptimizerSpec, steps: int, model: Model, clock: Clock = lambda count: count
) -> optim.Transform:
    """Builds the optimizer, with its clipping and parameter groups.

    `steps` is the length of the learning-rate schedule, in the units that `clock` makes of a count of updates.
    """
    descent = _descent(spec, steps, model, clock)
    if spec.groups:
        require_matches("optimizer.groups", spec.groups, tree.flatten(model.params))
        changed = {
            glob: spec.model_copy(update=each.model_dump(exclude_none=True)) for glob, each in spec.groups.items()
        }
        descent = optim.by_path({glob: _descent(each, steps, model, clock) for glob, each in changed.items()}, descent)
    return optim.chain(*([optim.clip_by_global_norm(spec.clip)] if spec.clip else []), descent)


def _descent(spec: OptimizerSpec, steps: int, model: Model, clock: Clock) -> optim.Transform:
    settings, decay = own_settings(spec), spec.model_dump(include=set(_DECAY))
    warmup = spec.warmup if isinstance(spec.warmup, int) else round(spec.warmup * steps)
    if spec.schedule == "constant":
        schedule = optim.constant(spec.lr, warmup)
    else:
        more = {"decay": spec.cooldown} if spec.cooldown else {}
        schedule = getattr(optim, spec.schedule)(spec.lr, steps, warmup, spec.floor or 0.0, **more)

    def rate(count: Tensor) -> Tensor:
        return schedule(clock(count))

    if names_code(spec.name):
        # The user's optimizer must accept each setting that the spec changes, so that none is silently ignored.
        changed = _changed(spec, ("lr", "schedule", "warmup", "cooldown", "floor", *_DECAY))
        needed = {key: decay[key] for key in _DECAY if key in changed} | ({"lr": rate} if changed - {*_DECAY} else {})
        offered: Mapping[str, Any] = {"lr": rate, "model": model, **decay}
        return call_with(spec.name, "optimizer", settings | needed | (spec.settings or {}), offered, optim.Transform)
    if spec.name == "muon":
        momentum = settings.pop("momentum")
        return optim.muon(model, rate, momentum, **decay, rest=optim.adamw(rate, **decay, **settings))
    return getattr(optim, spec.name)(rate, **decay, **settings)


def _changed(spec: OptimizerSpec, keys: tuple[str, ...]) -> set[str]:
    return {key for key in keys if getattr(spec, key) != OptimizerSpec.model_fields[key].default}
