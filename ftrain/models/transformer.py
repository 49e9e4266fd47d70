"""What the families share: their common sizes, and the chain embed, blocks, head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from ftrain import objectives
from ftrain.core import tree
from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param
from ftrain.core.tree import Tree

MAX_LAYERS = 4096
LayerNumbers = Annotated[tuple[int, ...], "layers"]
"""A setting that lists layers, from 0. A preset that is given fewer layers keeps those that are left."""
FAMILIES: dict[str, type["Transformer"]] = {}
"""The config class of each family, by its name. A subclass of Transformer registers itself with `family=`."""


@dataclass(frozen=True, kw_only=True)
class Config(ABC):
    """The settings that a trainer needs to know of any model that takes tokens.

    Args:
        vocab: The number of token ids.
        tie: Whether the head is the embedding.
        classes: A classifier's class names, in order. With these, the head is over them and not the vocabulary.
    """

    is_encoder: ClassVar[bool] = False

    vocab: int = 259
    tie: bool = False
    classes: tuple[str, ...] | None = None

    @property
    def is_classifier(self) -> bool:
        return self.is_encoder or self.classes is not None

    @abstractmethod
    def build(self) -> Model:
        """Returns the Model that these settings describe. It allocates no weights."""


@dataclass(frozen=True, kw_only=True)
class Transformer(Config):
    """The settings that all shipped families have. `build()` on a family's config makes the Model.

    Args:
        vocab: The number of token ids.
        tie: Whether the head is the embedding.
        classes: A classifier's class names, in order. With these, the head is over them and not the vocabulary.
        layers: The number of blocks, at most 4,096.
        width: The size of the residual stream.
        heads: The number of attention heads.
        ffn: The hidden size of the feed-forward layers. Each family has its own default.
        dropout: The rate of dropout on the embeddings and on each residual branch.
        norm_eps: What the norms add to the variance or the mean square.
    """

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The settings of each of the family's published sizes, by its name."""
    may_be_zero: ClassVar[tuple[str, ...]] = ("dropout",)

    layers: int = 4
    width: int = 256
    heads: int = 4
    ffn: int | None = None
    dropout: float = 0.0
    norm_eps: float = 1e-5

    def __init_subclass__(cls, family: str | None = None) -> None:
        if family:
            FAMILIES[family] = cls

    def at_layer(self, layer: int) -> Self:
        """Returns the settings of one block. Override it for layers of several kinds; each kind is compiled once."""
        return self

    def __post_init__(self) -> None:
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {self.dropout}.")
        for name, value in vars(self).items():
            if type(value) in (int, float) and not (value > 0 or (value == 0 and name in self.may_be_zero)):
                raise UserError(f"The model's {name} must be above 0, not {value}.")
        if self.layers > MAX_LAYERS:
            raise UserError(f"layers = {self.layers} is past the limit of {MAX_LAYERS}.")

    def work(self, param: Param) -> float:
        """Returns how many of a block's tensor's elements one token meets, by which pipeline stages are balanced."""
        return param.numel

    @property
    def head_size(self) -> int:
        if self.width % self.heads:
            raise UserError(f"heads = {self.heads} must divide width = {self.width}.")
        return self.width // self.heads


def chain(
    c: Transformer, params: dict[str, Tree], embed: Callable, block: Callable, head: Callable, ending: Tree[str]
) -> Model:
    """Joins a family's functions into a model. `head` reads `ending`, and `embed` all params before "blocks"."""
    tables = {name: name for name in list(params)[: list(params).index("blocks")]}
    pieces = [
        Piece(partial(embed, c), tables, cost=0),
        *(
            Piece(partial(block, c.at_layer(layer)), f"blocks.{layer}", sum(map(c.work, tree.leaves(own))))
            for layer, own in enumerate(params["blocks"])
        ),
        Piece(partial(head, c), ending),
    ]
    return Model(params, pieces, config=c, objective=objectives.classes if c.is_classifier else objectives.next_token)


def decoder(c: Transformer, params: dict[str, Tree[Param]], embed: Callable, block: Callable, head: Callable) -> Model:
    """Adds the head's weight, over classes or the vocabulary, and makes the chain. A tied head reads the embedding."""
    if c.classes:
        params = params | {"head": Param(classes=len(c.classes), embed=c.width)}
    elif not c.tie:
        params = params | {"head": Param(vocab=c.vocab, embed=c.width)}
    return chain(c, params, embed, block, head, {"norm": "norm", "head": "head" if "head" in params else "embed"})
