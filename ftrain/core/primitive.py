"""Primitives: functions defined on unsharded tensors, with rules by which interpreters run them in other ways."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from typing import Any, ClassVar, TypeVar, cast

from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

Rule = TypeVar("Rule", bound=Callable[..., Any])


class Primitive[**Arguments, Returned]:
    """A decorator for a function of unsharded tensors, which lets an `Interpreter` run a rule in its place.

    The function is the definition: every layout must give its result. A rule is called with the interpreter and
    then with all arguments by name, defaults included, however the model wrote the call.
    """

    def __init__(self, definition: Callable[Arguments, Returned]) -> None:
        update_wrapper(self, definition)
        self.definition, self.name = definition, definition.__name__.lstrip("_")
        self.rules: dict[str, Callable[..., Any]] = {}
        self.crosses_positions = False
        """Whether a token's result depends on other tokens in its row, or on its position there."""
        self._signature = inspect.signature(definition)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if not has_torch_function((*args, *kwargs.values())):
            return self.definition(*args, **kwargs)
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return handle_torch_function(cast(Any, self), bound.arguments.values(), **bound.arguments)

    def rule(self, role: str) -> Callable[[Rule], Rule]:
        """Returns a decorator that registers the rule for interpreters with this role."""

        def register(rule: Rule) -> Rule:
            self.rules[role] = rule
            return rule

        return register


def crossing_positions[**Arguments, Returned](
    definition: Callable[Arguments, Returned],
) -> Primitive[Arguments, Returned]:
    """Decorates a primitive that mixes or counts a row's positions. Its rules must handle cp and decoding."""
    made = Primitive(definition)
    made.crosses_positions = True
    return made


class Interpreter(TorchFunctionMode):
    """A context inside which each primitive runs its rule for the first of `roles` that it has one for."""

    roles: ClassVar[Sequence[str]] = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, Primitive):
            return self.primitive(func, kwargs)
        return self.operator(func, args, kwargs or {})

    def rule_for(self, primitive: Primitive) -> Callable[..., Any] | None:
        return next((primitive.rules[role] for role in self.roles if role in primitive.rules), None)

    def primitive(self, primitive: Primitive, arguments: Mapping[str, Any]) -> Any:
        """Runs a primitive. Without a rule, the call goes on to the next interpreter, or to the definition."""
        rule = self.rule_for(primitive)
        return rule(self, **arguments) if rule else primitive(**arguments)

    def operator(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs one of torch's own functions."""
        return func(*args, **kwargs)
