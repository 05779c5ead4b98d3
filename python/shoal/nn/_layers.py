"""The layers of the C++ library as dataclasses, with its paths and its first weights for a key."""

from dataclasses import dataclass, field
from typing import Any, Self

from shoal import _core
from shoal._convert import ArrayLike, Shape, integers, operand, optional
from shoal._core import Array, Pass
from shoal.lax._windows import Padding, engine_padding
from shoal.nn.initializers import Initializer
from shoal.numpy import ones, zeros

_STATIC = {"static": True}
_LECUN: Initializer = _core.lecun_normal()
_UNIT: Initializer = _core.normal(1)


def _frozen(padding: Padding) -> Any:
    """Static fields are hashed."""
    return padding if isinstance(padding, str) else tuple(tuple(pair) for pair in padding)


def _affine(layer: "Dense | Conv") -> tuple[Array, Array | None]:
    whole = layer.merged() if isinstance(layer, LoraDense) else layer
    return operand(whole.weight), optional(whole.bias)


@dataclass(eq=False)
class Dense:
    """[..., inputs] to [..., outputs]."""

    weight: Array
    bias: Array | None

    @classmethod
    def init(
        cls, key: Array, inputs: int, outputs: int, *, initializer: Initializer = _LECUN, bias: bool = True
    ) -> Self:
        """A bias starts at zero."""
        return cls(*_core.init_dense(key, inputs, outputs, initializer, bias))

    def __call__(self, x: ArrayLike) -> Array:
        return _core.dense(_affine(self), operand(x))


@dataclass(eq=False)
class LowRank:
    """An adapter of LoRA, which acts as if `scale * a @ b` were added to a weight."""

    a: Array
    b: Array
    scale: float = field(metadata=_STATIC)


@dataclass(eq=False)
class LoraDense(Dense):
    """What `add_lora` makes of a Dense."""

    lora: LowRank

    def __call__(self, x: ArrayLike) -> Array:
        adapter = operand(self.lora.a), operand(self.lora.b), self.lora.scale
        return _core.adapted_dense((operand(self.weight), optional(self.bias)), adapter, operand(x))

    def merged(self) -> Dense:
        return Dense(self.weight + self.lora.a * self.lora.scale @ self.lora.b, self.bias)


@dataclass(eq=False)
class Conv:
    """A convolution of [batch, width, inputs] or [batch, height, width, inputs]."""

    weight: Array
    bias: Array | None
    stride: tuple[int, ...] = field(default=(1,), metadata=_STATIC)
    padding: Padding = field(default="VALID", metadata=_STATIC)
    dilation: tuple[int, ...] = field(default=(1,), metadata=_STATIC)
    groups: int = field(default=1, metadata=_STATIC)

    @classmethod
    def init(
        cls,
        key: Array,
        inputs: int,
        outputs: int,
        window: Shape,
        *,
        stride: Shape = 1,
        padding: Padding = "VALID",
        dilation: Shape = 1,
        groups: int = 1,
        initializer: Initializer = _LECUN,
        bias: bool = True,
    ) -> Self:
        """`window` has one extent for a 1-D convolution, and two for a 2-D one."""
        strides, dilations = tuple(integers(stride)), tuple(integers(dilation))
        options = _core.ConvOptions(strides, engine_padding(padding), dilations, groups)
        arrays = _core.init_conv(key, inputs, outputs, integers(window), options, initializer, bias)
        return cls(*arrays, strides, _frozen(padding), dilations, groups)

    def __call__(self, x: ArrayLike) -> Array:
        options = _core.ConvOptions(self.stride, engine_padding(self.padding), self.dilation, self.groups)
        return _core.conv(_affine(self), options, operand(x))


def _pooling(window: Shape, stride: Shape, padding: Padding) -> _core.PoolOptions:
    return _core.PoolOptions(integers(window), integers(stride), engine_padding(padding))


def max_pool(x: ArrayLike, window: Shape = 2, stride: Shape = (), padding: Padding = "VALID") -> Array:
    """Pools the axes between batch and channels. The stride is the window by default."""
    return _core.max_pool(operand(x), _pooling(window, stride, padding))


def avg_pool(x: ArrayLike, window: Shape = 2, stride: Shape = (), padding: Padding = "VALID") -> Array:
    """The same with the mean, toward which padding does not count."""
    return _core.avg_pool(operand(x), _pooling(window, stride, padding))


@dataclass(eq=False)
class Embedding:
    """Integers [...] to vectors [..., width]. An id past the table gives NaN."""

    table: Array

    @classmethod
    def init(cls, key: Array, count: int, width: int, *, initializer: Initializer = _UNIT) -> Self:
        """`count` vectors."""
        return cls(_core.init_embedding(key, count, width, initializer))

    def __call__(self, ids: ArrayLike) -> Array:
        return _core.take(operand(self.table), operand(ids), 0)

    def attend(self, x: ArrayLike) -> Array:
        """The product of `x` with every vector: an output layer tied to the table."""
        return _core.attend(operand(self.table), operand(x))


@dataclass(eq=False)
class Dropout:
    """In a training pass, zeroes each element with probability `rate`, and scales the others."""

    rate: float = field(default=0.0, metadata=_STATIC)

    def __call__(self, x: ArrayLike, pass_: Pass) -> Array:
        return _core.dropout(self.rate, operand(x), pass_)


@dataclass(eq=False)
class LayerNorm:
    """Normalises the last axis."""

    scale: Array
    bias: Array
    epsilon: float = field(default=1e-5, metadata=_STATIC)

    @classmethod
    def init(cls, features: int, epsilon: float = 1e-5) -> Self:
        """With a scale of 1 and a bias of 0."""
        return cls(ones(features), zeros(features), epsilon)

    def __call__(self, x: ArrayLike) -> Array:
        return _core.layer_norm(operand(x), operand(self.scale), operand(self.bias), self.epsilon)


@dataclass(eq=False)
class RmsNorm:
    """Divides the last axis by its root mean square."""

    scale: Array
    epsilon: float = field(default=1e-6, metadata=_STATIC)

    @classmethod
    def init(cls, features: int, epsilon: float = 1e-6) -> Self:
        """With a scale of 1."""
        return cls(ones(features), epsilon)

    def __call__(self, x: ArrayLike) -> Array:
        return _core.rms_norm(operand(x), operand(self.scale), self.epsilon)


@dataclass(eq=False)
class BatchNorm:
    """Normalises each feature over all other axes. A training pass assigns the running statistics."""

    scale: Array
    bias: Array
    running_mean: Array
    running_variance: Array
    momentum: float = field(default=0.9, metadata=_STATIC)
    epsilon: float = field(default=1e-5, metadata=_STATIC)
    axis_name: str = field(default="", metadata=_STATIC)

    @classmethod
    def init(
        cls, features: int, *, momentum: float = 0.9, epsilon: float = 1e-5, axis_name: str = ""
    ) -> Self:
        """With an `axis_name`, the statistics cover all instances of that pmap or vmap."""
        return cls(
            ones(features), zeros(features), zeros(features), ones(features), momentum, epsilon, axis_name
        )

    def __call__(self, x: ArrayLike, pass_: Pass, mask: ArrayLike | None = None) -> Array:
        affine = operand(self.scale), operand(self.bias)
        running = operand(self.running_mean), operand(self.running_variance)
        y, self.running_mean, self.running_variance = _core.batch_norm(
            affine, running, self.momentum, self.epsilon, self.axis_name, operand(x), pass_, optional(mask)
        )
        return y


@dataclass(eq=False)
class MultiHeadAttention:
    """Self-attention over [batch, time, width]."""

    qkv: Dense
    output: Dense
    heads: int = field(metadata=_STATIC)

    @classmethod
    def init(
        cls, key: Array, width: int, heads: int, *, initializer: Initializer = _LECUN, bias: bool = True
    ) -> Self:
        """`heads` divides `width`."""
        qkv, output = _core.init_attention(key, width, heads, initializer, bias)
        return cls(Dense(*qkv), Dense(*output), heads)

    def __call__(self, x: ArrayLike, *, causal: bool = False, mask: ArrayLike | None = None) -> Array:
        return _core.self_attention(
            _affine(self.qkv), _affine(self.output), self.heads, operand(x), causal, optional(mask)
        )


@dataclass(eq=False)
class Lstm:
    """[batch, time, inputs] to [batch, time, width]."""

    input: Dense
    recurrent: Dense

    @classmethod
    def init(cls, key: Array, inputs: int, width: int) -> Self:
        """The forget gate's bias starts at 1."""
        return cls(*(Dense(*arrays) for arrays in _core.init_lstm(key, inputs, width)))

    def __call__(self, x: ArrayLike) -> Array:
        return self.run(x)[1]

    def run(
        self, x: ArrayLike, state: tuple[Array, Array] | None = None
    ) -> tuple[tuple[Array, Array], Array]:
        """Starts from a (hidden, cell) state, or from zeros. Gives the last state and the outputs."""
        return _core.lstm(_affine(self.input), _affine(self.recurrent), operand(x), state)
