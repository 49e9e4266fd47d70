"""The optimizer's half of a step, written on whole trees: average, update, and skip what is not finite."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ftrain.compiler.trace_errors import explaining_errors
from ftrain.compiler.treewise import RankPlace, Slot, TreeProgram, compile_treewise
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.result import is_averaged, statistics_for
from ftrain.core.torch_internals import FakeTensorMode
from ftrain.core.tree import Tree
from ftrain.optim import Transform, global_norm
from ftrain.plan.plan import Plan, TensorPlan

# The scale multiplies the loss's sum, not its mean, so it is small beside other trainers'.
_FIRST_SCALE, _STEPS_TO_GROW = 16.0, 200


def first_counters(plan: Plan) -> dict[str, float]:
    """Returns the starting values of the metrics that carry over from step to step, such as the loss scale."""
    scaling = {"loss_scale": _FIRST_SCALE, "steps_at_scale": 0.0} if plan.precision.scales_loss else {}
    return {"skipped": 0.0, "skipped_in_a_row": 0.0, **scaling}


def first_metrics(plan: Plan) -> dict[str, float]:
    """Returns the metrics of a state that has taken no step."""
    return {"loss": float("nan"), "grad_norm": float("nan"), **first_counters(plan)}


def compile_init(plan: Plan, optimizer: Transform, where: RankPlace) -> TreeProgram:
    """Compiles the optimizer's `init` for this rank."""
    inputs = {"params": _trainable(plan)}
    return compile_treewise(partial(_init, optimizer), inputs, partial(_slot_for, plan), where)


def optimizer_slots(plan: Plan, optimizer: Transform) -> Tree[Slot]:
    """Returns the shape and layout of each tensor of the optimizer's state. It needs no process group."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        params = tree.map(lambda slot: torch.empty(slot.shape, dtype=slot.dtype), _trainable(plan))
        return tree.map_with_path(partial(_slot_for, plan), _init(optimizer, {"params": params}))["opt"]


def _init(optimizer: Transform, given: Tree) -> Tree:
    with explaining_errors("The optimizer's init"):
        state = {"opt": optimizer.init(_widened(given["params"]))}
    for path, leaf in tree.flatten(state).items():
        if not isinstance(leaf, Tensor):
            raise UserError(
                f"The optimizer's {path} is {leaf!r}, which a compiled step would never change. Make it a tensor."
            )
    return state


def compile_update(
    plan: Plan,
    optimizer: Transform,
    opt: Tree[Slot],
    terms: Mapping[str, tuple[int, ...]],
    where: RankPlace,
    writes_copies: bool,
) -> TreeProgram:
    """Compiles the update for this rank: it averages the gradients, runs the optimizer, and computes the metrics.

    `terms` has the shapes of the sums that the loss returns. With `writes_copies`, it also writes the compute copies
    that the plan keeps.
    """
    kept = {path for path, tensor in plan.tensors.items() if writes_copies and plan.keeps_copy(tensor)}

    def update(given: Tree) -> Tree:
        totals, before = given["totals"], given["metrics"]
        params, state = _widened(given["params"]), _widened(given["opt"])
        count = torch.where(totals["count"] > 0, totals["count"], 1)
        share = 1 / (count * before.get("loss_scale", 1))
        grads = tree.map(lambda g: g.float() * share, given["grads"])
        norm = global_norm(grads)
        finite = norm.isfinite()
        with explaining_errors("The optimizer's update"):
            updates, following = optimizer.update(grads, state, params)
        if tree.flatten(updates).keys() != tree.flatten(params).keys():
            raise UserError("The optimizer's update must return (updates, state), with an update for each gradient.")
        if tree.flatten(following).keys() != tree.flatten(state).keys():
            raise UserError("The optimizer's update must return a state with the same paths as its init gave.")
        _require_room(tree.flatten(state), tree.flatten(following))
        updated = tree.map(lambda p, u: torch.where(finite, p + u, p), params, updates)
        rates = [rate for path, rate in tree.flatten(following).items() if tree.matches(path, ["lr", "*.lr"])]
        return {
            "params": updated,
            "tracked": {
                path: torch.where(finite, _tracked(plan, path, x, totals), x) for path, x in given["tracked"].items()
            },
            "opt": tree.map(lambda old, new: torch.where(finite, new, old), state, following),
            "metrics": {
                **{name: total / count for name, total in totals.items() if is_averaged(name)},
                **({"lr": rates[0]} if rates else {}),
                "count": totals["count"],
                "grad_norm": norm,
                **_counters(before, finite),
                **(_norms(plan, grads, params, updated) if plan.norms else {}),
            },
            "copies": {path: x.to(plan.precision.compute) for path, x in tree.flatten(updated).items() if path in kept},
        }

    scalar = Slot((), torch.float32)
    inputs = {
        "params": _trainable(plan),
        "grads": _trainable(plan),
        "tracked": {path: _like(each, each.dtype) for path, each in plan.tensors.items() if each.is_tracked},
        "opt": opt,
        "totals": {name: Slot(shape, torch.float32) for name, shape in terms.items()},
        "metrics": dict.fromkeys(first_counters(plan), scalar),
    }
    return compile_treewise(update, inputs, partial(_slot_for, plan), where)


def _norms(plan: Plan, grads: Tree[Tensor], before: Tree[Tensor], after: Tree[Tensor]) -> dict[str, Tensor]:
    """Returns the norms of each piece's gradient, new weights and update. A tied weight counts for its first piece."""
    trees = {"grad_norm": grads, "weight_norm": after, "update_norm": tree.map(torch.sub, after, before)}
    flat, pieces = {kind: tree.flatten(each) for kind, each in trees.items()}, defaultdict(list)
    names = [plan.model.piece_name(piece) for piece in range(len(plan.reads))]
    for path in flat["grad_norm"]:
        pieces[names[plan.tensors[path].readers[0]]].append(path)
    return {
        f"{kind}/{piece}": global_norm([tensors[path] for path in paths])
        for piece, paths in pieces.items()
        for kind, tensors in flat.items()
    }


def _tracked(plan: Plan, path: str, value: Tensor, totals: Mapping[str, Tensor]) -> Tensor:
    """Applies a parameter's own update rule."""
    rule, statistics = plan.tensors[path].param.update, statistics_for(path, totals)
    if rule is None or statistics is None:
        raise UserError(
            f"{path} has an update rule, and no statistics for it. Have its piece return them in a Result; "
            "and give step.update the metrics of step.value_and_grad."
        )
    with explaining_errors(f"The update rule of {path}"):
        return rule(value, statistics).to(value.dtype)


def _require_room(state: Mapping[str, Tensor], following: Mapping[str, Tensor]) -> None:
    """Raises if a tensor of the new state cannot be written over the old one, as steps and checkpoints do."""
    for path, old in state.items():
        new = torch.as_tensor(following[path])
        if not torch.can_cast(new.dtype, old.dtype) or torch.broadcast_shapes(new.shape, old.shape) != old.shape:
            raise UserError(
                f"The optimizer's init makes {path} {old.dtype} of shape {list(old.shape)}, and its update makes it "
                f"{new.dtype} of shape {list(new.shape)}. Make them agree."
            )


def _counters(before: dict[str, Tensor], finite: Tensor) -> dict[str, Tensor]:
    counters = {
        "skipped": before["skipped"] + ~finite,
        "skipped_in_a_row": torch.where(finite, 0, before["skipped_in_a_row"] + 1),
    }
    if "loss_scale" in before:
        steady = before["steps_at_scale"] + 1
        grows = steady >= _STEPS_TO_GROW
        counters["loss_scale"] = before["loss_scale"] * torch.where(finite, 1.0 + grows, 0.5)
        counters["steps_at_scale"] = torch.where(finite & ~grows, steady, 0)
    return counters


def _widened(values: Tree[Tensor]) -> Tree[Tensor]:
    return tree.map(lambda x: x.float() if x.dtype == torch.bfloat16 else x, values)


def _like(tensor: TensorPlan, dtype: torch.dtype) -> Slot:
    return Slot(tensor.shape, dtype, tensor.optimizer, tensor.owners, tensor.readers)


def _trainable(plan: Plan) -> Tree[Slot]:
    """Returns the Slots of the parameters as the optimizer sees them, with None for those that it does not train."""
    return tree.map_with_path(
        lambda path, _: _like(plan.tensors[path], plan.tensors[path].dtype) if plan.tensors[path].trainable else None,
        plan.model.params,
    )


def _slot_for(plan: Plan, path: str, result: Tensor) -> Slot:
    parts = path.split(".")
    endings = (".".join(parts[start:]) for start in range(1, len(parts))) if parts[0] != "metrics" else ()
    tensor = next((plan.tensors[ending] for ending in endings if ending in plan.tensors), None)
    if tensor is None:
        return Slot(tuple(result.shape), result.dtype)
    if tuple(result.shape) == tensor.shape:
        return _like(tensor, tensor.dtype if result.dtype == torch.float32 else result.dtype)
    if parts[0] in ("params", "tracked"):
        raise UserError(f"The optimizer's update for {path} has shape {tuple(result.shape)}, not {tensor.shape}.")
    return Slot(tuple(result.shape), result.dtype, (), tensor.owners, tensor.readers)
