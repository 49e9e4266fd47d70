"""The settings of rotary embeddings in a Hugging Face config."""

from typing import Any

from ftrain.core.errors import UserError
from ftrain.interop.accounting import unsupported
from ftrain.nn.rotary import RopeScaling, yarn_gain

KEYS = ("rope_theta", "rope_scaling", "rope_parameters")

_CONTEXT = "original_max_position_embeddings"
_NAMES = {
    "linear": {"factor": "factor"},
    "llama3": {"factor": "factor", "low": "low_freq_factor", "high": "high_freq_factor", "context": _CONTEXT},
    "yarn": {"factor": "factor", "low": "beta_slow", "high": "beta_fast", "context": _CONTEXT},
}


def rope_of(config: Any) -> dict[str, Any]:
    """Returns a config's rotary table, as transformers 4 or 5 wrote it."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(rope: Any, config: Any, source: str, base: float) -> dict[str, Any]:
    """Returns `rope_base` and `rope_scaling` for a rotary table. `base` is the family's default."""
    kind, owner = rope.get("rope_type", rope.get("type", "default")), f"The config of {source}"
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported(owner, "partial_rotary_factor", rope["partial_rotary_factor"])
    found = {"rope_base": float(rope.get("rope_theta") or config.get("rope_theta") or base), "rope_scaling": None}
    if kind == "default":
        return found
    assumed = (
        {"beta_slow": 1, "beta_fast": 32, _CONTEXT: config.get("max_position_embeddings")} if kind == "yarn" else {}
    )
    settings: Any = {ours: rope.get(name) or assumed.get(name) for ours, name in _NAMES.get(kind, {}).items()}
    if not (settings and all(isinstance(x, int | float) for x in settings.values()) and rope.get("truncate", True)):
        raise unsupported(owner, "rope_scaling", dict(rope))
    if kind == "yarn":
        strengths = rope.get("mscale"), rope.get("mscale_all_dim")
        ratio = all(strengths) and yarn_gain(rope["factor"], strengths[0]) / yarn_gain(rope["factor"], strengths[1])
        settings["amplitude"] = rope.get("attention_factor") or ratio
    return found | {"rope_scaling": RopeScaling(**settings, kind=kind)}


def written_rope(base: float, scaling: RopeScaling | None, hints: Any, **more: float) -> dict[str, Any]:
    """Returns the rotary keys of a config, and its longest context."""
    table, stretched = None, 0
    if scaling:
        table = {"rope_type": scaling.kind} | {
            name: getattr(scaling, ours) for ours, name in _NAMES[scaling.kind].items()
        }
        stretched = int(scaling.context * scaling.factor) * (scaling.kind != "linear")
        if scaling.amplitude != RopeScaling(scaling.factor, kind=scaling.kind).amplitude and not more:
            if scaling.kind != "yarn":
                raise UserError(f"Hugging Face's {scaling.kind} scaling has no amplitude, so this cannot be exported.")
            more = {"attention_factor": scaling.amplitude}
        table |= more
    return {
        "max_position_embeddings": max(hints.get("max_position_embeddings", 2048), stretched),
        # transformers 4 reads the first two, and 5 the third.
        "rope_theta": base,
        "rope_scaling": table,
        "rope_parameters": (table or {"rope_type": "default"}) | {"rope_theta": base},
    }
