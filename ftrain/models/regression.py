"""A small MLP for regression. Its batches are {"x": [batch, inputs], "y": [batch, outputs]}."""

from torch import Tensor
from torch.nn.functional import gelu

from ftrain.core.errors import UserError
from ftrain.core.model import Model, Piece
from ftrain.core.param import Param, normal
from ftrain.core.tree import Tree
from ftrain.nn import constrain, linear, rms_norm


def mlp(inputs: int, outputs: int = 1, width: int = 64, layers: int = 2) -> Model:
    """Builds residual blocks between two linear maps, trained by the mean squared error.

    Args:
        inputs: The size of a row of the batch's `x`.
        outputs: The size of a row of its `y`.
        width: The size of the residual stream.
        layers: The number of blocks.

    Returns:
        A model whose outputs are its predictions, [batch, outputs].
    """

    def dense(**axes: int) -> Tree[Param]:
        (out, size), (_, fan_in) = axes.items()
        return {"weight": Param(normal(max(fan_in, 1) ** -0.5), **axes), "bias": Param(0.0, **{out: size})}

    inner = {
        "norm": Param(1.0, embed=width),
        "up": dense(mlp=2 * width, embed=width),
        "down": dense(embed=width, mlp=2 * width),
    }
    params = {
        "first": dense(embed=width, inputs=inputs),
        "blocks": [inner] * layers,
        "head": dense(outputs=outputs, embed=width),
    }
    blocks = (Piece(block, f"blocks.{layer}") for layer in range(layers))
    return Model(params, [Piece(first, "first"), *blocks, Piece(head, "head")], objective=squared_error)


def first(p: Tree, x: None, batch: Tree, key: Tensor | None) -> Tensor:
    return linear(batch["x"], p["weight"], p["bias"])


def block(p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    hidden = gelu(linear(rms_norm(x, p["norm"]), p["up"]["weight"], p["up"]["bias"]))
    return x + constrain(linear(hidden, p["down"]["weight"], p["down"]["bias"]), "batch embed")


def head(p: Tree, x: Tensor, batch: Tree, key: Tensor | None) -> Tensor:
    return linear(x, p["weight"], p["bias"]).float()


def squared_error(predicted: Tensor, batch: Tree) -> tuple[Tensor, int]:
    if predicted.shape != batch["y"].shape:
        raise UserError(f"The batch's y must be [rows, {predicted.shape[1]}], and has {batch['y'].ndim} dimensions.")
    return (predicted - batch["y"]).square().sum(), predicted.numel()
