from . import reference
from .ops.attention import attention
from .ops.backends import backend
from .ops.cross_entropy import linear_cross_entropy
from .ops.feed_forward import feed_forward
from .ops.norm import layer_norm, rms_norm
