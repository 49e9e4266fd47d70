"""The spec's [optimizer] as a Transform."""

from typing import Any

from ftrain import optim
from ftrain.core.errors import UserError
from ftrain.trainer.spec import OptimizerSpec

_OWN_KEYS: dict[str, dict[str, Any]] = {
    "adamw": {"betas": [0.9, 0.95], "eps": 1e-8},
    "sgd": {"momentum": 0.0},
}


def own_settings(spec: OptimizerSpec) -> dict[str, Any]:
    """The keys that only some optimizers have, with this one's defaults."""
    own = _OWN_KEYS[spec.name]
    given = spec.model_dump(include={key for keys in _OWN_KEYS.values() for key in keys}, exclude_none=True)
    for key in sorted(given.keys() - own.keys()):
        raise UserError(f"optimizer.{key} is no setting of {spec.name}. Remove it, or choose another optimizer.")
    if spec.floor is not None and spec.schedule == "constant":
        raise UserError("optimizer.floor is where a decay ends, and the constant schedule has none. Remove it.")
    return own | given


def make_optimizer(spec: OptimizerSpec, steps: int) -> optim.Transform:
    settings = own_settings(spec)
    if spec.schedule == "constant":
        rate = optim.constant(spec.lr, spec.warmup)
    else:
        rate = getattr(optim, spec.schedule)(spec.lr, steps, spec.warmup, spec.floor or 0.0)
    descent = getattr(optim, spec.name)(rate, weight_decay=spec.weight_decay, no_decay=spec.no_decay, **settings)
    return optim.chain(*([optim.clip_by_global_norm(spec.clip)] if spec.clip else []), descent)
