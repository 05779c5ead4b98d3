"""The functions of `jax.nn`, and layers and losses.

A layer is a dataclass of arrays, so a dataclass or a dict of layers is a model. The first axis of an input
counts examples, and the last one features.
"""

from shoal._core import Pass
from shoal.nn import initializers
from shoal.nn._functions import (
    Loss,
    binary_cross_entropy,
    cross_entropy,
    dot_product_attention,
    elu,
    gelu,
    leaky_relu,
    log_sigmoid,
    log_softmax,
    logsumexp,
    one_hot,
    relu,
    resize,
    selu,
    sigmoid,
    silu,
    softmax,
    softplus,
    squared_error,
)
from shoal.nn._layers import (
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    Lstm,
    MultiHeadAttention,
    RmsNorm,
    avg_pool,
    max_pool,
)
from shoal.nn._lora import add_lora, merge_lora
from shoal.numpy import tanh

swish = silu

__all__ = [
    "BatchNorm", "Conv", "Dense", "Dropout", "Embedding", "LayerNorm", "Loss", "Lstm", "MultiHeadAttention",
    "Pass", "RmsNorm", "add_lora", "avg_pool", "binary_cross_entropy", "cross_entropy",
    "dot_product_attention", "elu", "gelu", "initializers", "leaky_relu", "log_sigmoid", "log_softmax",
    "logsumexp", "max_pool", "merge_lora", "one_hot", "relu", "resize", "selu", "sigmoid", "silu", "softmax",
    "softplus", "squared_error", "swish", "tanh",
]  # fmt: skip
