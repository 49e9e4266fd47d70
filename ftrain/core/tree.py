"""Pytrees whose leaves are named by dotted paths, such as "blocks.0.mlp.up". None is no leaf."""

# torch's own pytrees are private, and their paths cost more than a small model's whole update.

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache, reduce
from typing import Any, TypeAlias, TypeVar

Leaf = TypeVar("Leaf")
Tree: TypeAlias = Leaf | Any


class Node:
    """Mappings, lists and tuples are branches, and so is a dataclass that derives from this."""


@cache
def _opener(kind: type) -> Callable[[Tree], Mapping[Any, Tree]] | None:
    if issubclass(kind, list | tuple):
        return lambda items: dict(enumerate(items))
    if issubclass(kind, Node):
        return lambda node: {field.name: getattr(node, field.name) for field in fields(node)}
    return (lambda mapping: mapping) if issubclass(kind, Mapping) else None


def _children(tree: Tree) -> Mapping[Any, Tree] | None:
    opener = _opener(type(tree))  # type: ignore[arg-type]
    return opener(tree) if opener else None


def flatten(tree: Tree, prefix: str = "") -> dict[str, Any]:
    """The leaves by path: `{"a": [x, y]}` gives `{"a.0": x, "a.1": y}`."""
    found: dict[str, Any] = {}
    _collect(tree, prefix, found)
    return found


def _collect(tree: Tree, path: str, found: dict[str, Any]) -> None:
    # Not a closure: one that calls itself is a cycle, and would keep a step's gradients alive.
    if (children := _children(tree)) is None:
        found |= {} if tree is None else {path: tree}
        return
    stem = f"{path}." if path else ""
    for key, child in children.items():
        if _opener(type(child)):  # type: ignore[arg-type]
            _collect(child, f"{stem}{key}", found)
        elif child is not None:
            found[f"{stem}{key}"] = child


def nested(flat: Mapping[str, Any]) -> dict[str, Tree]:
    """Dicts in dicts, whose leaves have these paths."""
    root: dict[str, Tree] = {}
    for path, leaf in flat.items():
        *branches, name = path.split(".")
        reduce(lambda inner, branch: inner.setdefault(branch, {}), branches, root)[name] = leaf
    return root


def leaves(tree: Tree) -> list[Any]:
    return list(flatten(tree).values())


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """`fn(leaf, *matching leaves of rest)` at each leaf of `tree`."""
    return map_with_path(lambda _, *values: fn(*values), tree, *rest)


def map_with_path(fn: Callable[..., Any], tree: Tree, *rest: Tree, prefix: str = "") -> Tree:
    """As `map`, with the leaf's path as the first argument."""
    if (children := _children(tree)) is None:
        return None if tree is None else fn(prefix, tree, *rest)
    others: list[Any] = [_children(other) for other in rest]
    mapped = {
        key: map_with_path(fn, child, *(o[key] for o in others), prefix=f"{prefix}.{key}" if prefix else str(key))
        for key, child in children.items()
    }
    return _rebuilt(tree, mapped)


def _rebuilt(tree: Tree, children: dict[Any, Tree]) -> Tree:
    if isinstance(tree, Mapping):
        return children
    return type(tree)(children.values()) if type(tree) in (list, tuple) else type(tree)(*children.values())


def replaced(tree: Tree, path: str, value: Any) -> Tree:
    """A tree with `value` at `path`, which shares all other branches with `tree`."""
    if (children := _children(tree)) is None:
        return value
    return _rebuilt(
        tree,
        {
            key: replaced(child, path[len(f"{key}.") :], value) if f"{path}.".startswith(f"{key}.") else child
            for key, child in children.items()
        },
    )


def refill(tree: Tree, values: Iterable[Any]) -> Tree:
    """A tree of the same structure that holds `values`, in the order of `leaves`."""
    remaining = iter(values)
    return map(lambda _: next(remaining), tree)


def subtree(tree: Tree, path: str) -> Tree:
    """What lies at `path`; "" is the whole tree."""
    for key in filter(None, path.split(".")):
        tree = tree[key] if isinstance(tree, Mapping) else tree[int(key)]
    return tree


def matches(path: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(path, glob) for glob in globs)
