"""Pure layers. Each takes its parameters as an argument and means what it says on whole tensors."""

from ftrain.core.primitive import constrain
from ftrain.nn.attention import attention, positions
from ftrain.nn.dropout import dropout
from ftrain.nn.linear import embedding, linear
from ftrain.nn.loss import classify, cross_entropy
from ftrain.nn.norms import layer_norm, rms_norm
from ftrain.nn.rotary import RopeScaling, rotary

__all__ = [
    "RopeScaling",
    "attention",
    "classify",
    "constrain",
    "cross_entropy",
    "dropout",
    "embedding",
    "layer_norm",
    "linear",
    "positions",
    "rms_norm",
    "rotary",
]
