"""What a checkpoint says of the run that wrote it."""

from typing import Any, TypedDict


class RunRecord(TypedDict, total=False):
    """`ft.save` writes an empty one, and earlier releases lack some of the keys."""

    spec: dict[str, Any]
    """The resolved spec."""
    identity: dict[str, Any]
    """What a run must share with this one to resume it, by the keys that set each."""
    model: dict[str, Any]
    """The family and its config."""
    lora: dict[str, Any] | None
    base: dict[str, Any] | None
    """Where the frozen weights are, as `frozen.Base` has it."""
    weights: dict[str, Any] | None
    """A mark by which the starting weights are recognized."""
    tokenizer: str | None
    tokenizer_copy: str | None
    """The name of the run's own copy of the tokenizer."""
    chat: bool | None
    template: str | None
    hints: dict[str, Any]
    """Keys for an exported config."""
    first_batch: int
    """The rows of the run's first step, in which its schedule counts."""
    rows: int
    """The rows consumed, which is the place in the data."""
    tokens: int
    sound: bool
    """False after a skipped step or a failure."""
