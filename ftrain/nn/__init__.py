"""Pure layers and the primitives. Each takes its parameters as arguments, and is defined on unsharded tensors."""

from ftrain.nn.dropout import dropout as dropout
from ftrain.nn.norms import layer_norm as layer_norm
from ftrain.nn.norms import rms_norm as rms_norm
from ftrain.nn.rotary import RopeScaling as RopeScaling
from ftrain.nn.rotary import rotary as rotary
from ftrain.nn.routing import Balance as Balance
from ftrain.nn.routing import Routing as Routing
from ftrain.nn.routing import balance as balance
from ftrain.nn.routing import balancing_bias as balancing_bias
from ftrain.nn.routing import route as route
from ftrain.primitives.along_row import along_row as along_row
from ftrain.primitives.attention import attention as attention
from ftrain.primitives.classify import classify as classify
from ftrain.primitives.constrain import constrain as constrain
from ftrain.primitives.embedding import embedding as embedding
from ftrain.primitives.experts import experts as experts
from ftrain.primitives.linear import linear as linear
from ftrain.primitives.logits import Logits as Logits
from ftrain.primitives.logits import Scores as Scores
from ftrain.primitives.logits import cross_entropy as cross_entropy
from ftrain.primitives.logits import log_probs as log_probs
from ftrain.primitives.masks import AttentionOptions as AttentionOptions
from ftrain.primitives.positions import positions as positions
