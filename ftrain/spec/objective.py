"""The objective that a spec trains by: the model's own, DPO for preference pairs, or a user's."""

import inspect
from dataclasses import replace
from functools import partial

from ftrain import objectives
from ftrain.core.errors import UserError
from ftrain.core.model import Model
from ftrain.core.outputs import Objective
from ftrain.files.named_code import load_object, short_name
from ftrain.interop.trust import trust
from ftrain.models import on_pairs
from ftrain.spec.schema import DpoSpec, ObjectiveSpec, Spec


def with_objective(model: Model, spec: Spec, has_pairs: bool) -> Model:
    """Returns `model` with the loss that the spec and the form of its data ask for."""
    if spec.dpo and (spec.objective or not has_pairs):
        cause = "[objective] names another loss" if spec.objective else "data.train has no `chosen` and `rejected`"
        raise UserError(f"The spec has [dpo], but {cause}. Remove one or the other.")
    if spec.objective:
        own = _loaded(spec.objective)
        return on_pairs(model, own) if has_pairs else replace(model, objective=own)
    return on_pairs(model, partial(objectives.dpo, beta=(spec.dpo or DpoSpec()).beta)) if has_pairs else model


def _loaded(spec: ObjectiveSpec) -> Objective:
    found = load_object(spec.name)
    try:
        inspect.signature(found).bind("outputs", "batch", **spec.settings)
    except TypeError as error:
        raise UserError(
            f"{short_name(spec.name)} must take (outputs, batch) and the other keys of [objective]: {error}."
        ) from None
    trust(spec.name)
    return partial(found, **spec.settings)
