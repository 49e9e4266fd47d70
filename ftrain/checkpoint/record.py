"""What a checkpoint says of the run that wrote it."""

from typing import Any, TypedDict


class Best(TypedDict):
    """The lowest validation loss so far."""

    step: int
    loss: float
    since: int
    """How many validations have come after it."""
    data: str
    """What tells the validation data from other data, whose losses would not compare."""


class RunRecord(TypedDict, total=False):
    """A manifest's description of its run. `ft.save` writes an empty one, and earlier releases lack some keys."""

    spec: dict[str, Any]
    """The resolved spec."""
    identity: dict[str, Any]
    """The values that a run must share with this one to resume it, by the spec keys that set them."""
    model: dict[str, Any]
    """The model's family and config."""
    lora: dict[str, Any] | None
    base: dict[str, Any] | None
    """The location of the frozen weights, as the fields of `frozen.Base`."""
    weights: dict[str, Any] | None
    """A fingerprint by which the starting weights are recognized."""
    tokenizer: str | None
    tokenizer_copy: str | None
    """The name of the run's own copy of the tokenizer."""
    chat: bool | None
    template: str | None
    hints: dict[str, Any]
    """The extra keys for an exported Hugging Face config."""
    first_batch: int
    """The batch size of the run's first step, in rows. The schedule counts steps of this size."""
    rows: int
    """The number of rows consumed, which is the run's position in the data."""
    tokens: int
    sound: bool
    """Whether the checkpoint was saved normally, and not after a skipped step or a failure."""

    best: Best | None
    only_best: bool
    """Whether it was saved only because it was the best, and so is removed once another is."""
    reference: str | None
    """The name of the file that holds a preference run's reference log-probabilities."""
