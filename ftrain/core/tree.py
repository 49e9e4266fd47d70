"""Pytrees whose leaves are named by dotted paths, such as "blocks.0.mlp.up". None does not count as a leaf."""

# torch's own pytrees are private, and their paths cost more than a small model's whole update.

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache, reduce
from typing import Any

type Tree[Leaf] = Leaf | Any


class Node:
    """The base of dataclasses that count as branches of a tree, as mappings, lists and tuples do."""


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
    """Lists a tree's leaves by their dotted paths: `{"a": [x, y]}` gives `{"a.0": x, "a.1": y}`.

    Args:
        tree: Nested dicts, lists and tuples.
        prefix: A path to put in front of every leaf's own.

    Returns:
        A dict from path to leaf, in the tree's order and without any None.
    """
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
    """Builds a tree from dotted paths: `{"a.b": x}` gives `{"a": {"b": x}}`.

    Args:
        flat: Leaves by path, as `flatten` returns them.

    Returns:
        Nested dicts. What was a list becomes a dict with the keys "0", "1" and so on.
    """
    root: dict[str, Tree] = {}
    for path, leaf in flat.items():
        *branches, name = path.split(".")
        reduce(lambda inner, branch: inner.setdefault(branch, {}), branches, root)[name] = leaf
    return root


def leaves(tree: Tree) -> list[Any]:
    """Lists a tree's leaves.

    Args:
        tree: Nested dicts, lists and tuples.

    Returns:
        The leaves in the order of `flatten`, without any None.
    """
    return list(flatten(tree).values())


def map(fn: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    """Applies a function to each leaf of a tree.

    Args:
        fn: Is called as `fn(leaf, *others)`, where `others` are the values at the same path in `rest`.
        tree: Nested dicts, lists and tuples. A None in it stays None.
        *rest: Further trees, which have at least the paths of `tree`.

    Returns:
        A tree like `tree` that holds the results.

    Example:
        >>> ft.tree.map(lambda x, y: x + y, {"a": 1, "b": [2, None]}, {"a": 10, "b": [20, 30]})
        {'a': 11, 'b': [22, None]}
    """
    return map_with_path(lambda _, *values: fn(*values), tree, *rest)


def map_with_path(fn: Callable[..., Any], tree: Tree, *rest: Tree, prefix: str = "") -> Tree:
    """Applies a function to each leaf of a tree and its path.

    Args:
        fn: Is called as `fn(path, leaf, *others)`, where `others` are the values at the same path in `rest`.
        tree: Nested dicts, lists and tuples. A None in it stays None.
        *rest: Further trees, which have at least the paths of `tree`.
        prefix: A path to put in front of every leaf's own.

    Returns:
        A tree like `tree` that holds the results.
    """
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
    """Returns a copy of `tree` that has `value` at `path`, and shares all other branches with it."""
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
    """Puts new values in place of a tree's leaves. It undoes `leaves`.

    Args:
        tree: Gives the structure.
        values: One for each leaf, in the order of `leaves`.

    Returns:
        A tree like `tree` that holds `values`.
    """
    remaining = iter(values)
    return map(lambda _: next(remaining), tree)


def subtree(tree: Tree, path: str) -> Tree:
    """Looks up a dotted path in a tree.

    Args:
        tree: Nested dicts, lists and tuples.
        path: A path such as "blocks.3", or "" for the tree itself.

    Returns:
        The branch or leaf at `path`.
    """
    for key in filter(None, path.split(".")):
        tree = tree[key] if isinstance(tree, Mapping) else tree[int(key)]
    return tree


def matches(path: str, globs: Iterable[str]) -> bool:
    """Tests a path against shell-style patterns.

    Args:
        path: A dotted path, such as "blocks.0.mlp.up".
        globs: Case-sensitive patterns, such as `["*.mlp.*"]`. A `*` matches dots too.

    Returns:
        Whether any of them matches all of `path`.
    """
    return any(fnmatchcase(path, glob) for glob in globs)
