import math
from collections.abc import Callable

from shoal import _core
from shoal._convert import ArrayLike, Axes, DTypeLike, as_bool, as_float, axes_of, is_floating, operand
from shoal._core import Array
from shoal.numpy import _elementwise as ops
from shoal.numpy._creation import asarray
from shoal.numpy._indexing import take_along_axis
from shoal.numpy._shapes import along, broadcast_to, concatenate, expand_dims, flip, moveaxis, reshape

Mask = ArrayLike | None


def _reduce(
    op: Callable[[Array, list[int], bool], Array],
    x: Array,
    axis: Axes,
    keepdims: bool,
    where: Mask,
    unit: ArrayLike,
) -> Array:
    if where is not None:
        x = ops.where(where, x, asarray(unit, x.dtype))
    return op(x, axes_of(axis, x.ndim), bool(keepdims))


def sum(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False, where: Mask = None
) -> Array:
    """The sum over these axes, or over all. Booleans count as int32."""
    return asarray(_reduce(_core.sum, asarray(a, dtype), axis, keepdims, where, 0), dtype)


def prod(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False, where: Mask = None
) -> Array:
    """The product over these axes, or over all."""
    return asarray(_reduce(_core.prod, asarray(a, dtype), axis, keepdims, where, 1), dtype)


def _count(x: Array, axis: Axes, keepdims: bool, where: Mask) -> ArrayLike:
    if where is None:
        return math.prod(x.shape[at] for at in axes_of(axis, x.ndim))
    return sum(broadcast_to(as_bool(where), x.shape), axis, keepdims=keepdims)


def mean(
    a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, *, keepdims: bool = False, where: Mask = None
) -> Array:
    """The mean over these axes, or over all."""
    x = asarray(a, dtype)
    if where is None:
        return asarray(_reduce(_core.mean, x, axis, keepdims, None, 0), dtype)
    return sum(as_float(x), axis, keepdims=keepdims, where=where) / _count(x, axis, keepdims, where)


def var(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    where: Mask = None,
) -> Array:
    """The sum of squared deviations, divided by the count less `ddof`."""
    x = asarray(a, dtype)
    if ddof == 0 and where is None:
        return _reduce(_core.var, x, axis, keepdims, None, 0)
    squares = ops.square(x - mean(x, axis, keepdims=True, where=where))
    return sum(squares, axis, keepdims=keepdims, where=where) / (_count(x, axis, keepdims, where) - ddof)


def std(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
    where: Mask = None,
) -> Array:
    """The square root of `var`."""
    return ops.sqrt(var(a, axis, dtype, ddof=ddof, keepdims=keepdims, where=where))


def average(a: ArrayLike, axis: int | None = None, weights: Mask = None, *, keepdims: bool = False) -> Array:
    """The weighted mean. The weights have the shape of `a`, or lie along `axis`."""
    a = operand(a)
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    weights = operand(weights)
    if axis is not None and weights.ndim == 1:
        weights = moveaxis(reshape(weights, [1] * (a.ndim - 1) + [weights.size]), -1, axis)
    return sum(a * weights, axis, keepdims=keepdims) / sum(
        broadcast_to(weights, a.shape), axis, keepdims=keepdims
    )


def max(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The largest element. NaN propagates, and ties share the gradient."""
    return _reduce(_core.max, operand(a), axis, keepdims, None, 0)


def min(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The smallest element."""
    return _reduce(_core.min, operand(a), axis, keepdims, None, 0)


def any(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: Mask = None) -> Array:
    """Whether some element is not zero."""
    return _reduce(_core.any, as_bool(a), axis, keepdims, where, False)


def all(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: Mask = None) -> Array:
    """Whether no element is zero."""
    return _reduce(_core.all, as_bool(a), axis, keepdims, where, True)


def count_nonzero(a: ArrayLike, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many elements are not zero."""
    return sum(as_bool(a), axis, keepdims=keepdims)


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """`isclose` for all elements."""
    return all(ops.isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Whether the shapes and all elements are equal."""
    a1, a2 = asarray(a1), asarray(a2)
    return all(a1 == a2) if a1.shape == a2.shape else operand(False)


def _arg_extreme(op: Callable[[Array, int], Array], a: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    a = operand(a)
    index = op(*along(a, axis))
    return expand_dims(index, axes_of(axis, a.ndim)) if keepdims else index


def argmax(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first largest element, or of the first NaN."""
    return _arg_extreme(_core.argmax, a, axis, keepdims)


def argmin(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The index of the first smallest element, or of the first NaN."""
    return _arg_extreme(_core.argmin, a, axis, keepdims)


def argsort(a: ArrayLike, axis: int | None = -1, *, stable: bool = True, descending: bool = False) -> Array:
    """The indices that sort, with NaN as the largest. It is always stable."""
    x, axis = along(a, axis)
    if descending:
        return x.shape[axis] - 1 - flip(_core.argsort(flip(x, axis), axis), axis)
    return _core.argsort(x, axis)


def sort(a: ArrayLike, axis: int | None = -1, *, stable: bool = True, descending: bool = False) -> Array:
    """The elements in the order of `argsort`."""
    x, axis = along(a, axis)
    return take_along_axis(x, argsort(x, axis, descending=True), axis) if descending else _core.sort(x, axis)


def median(a: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the two in the middle."""
    a = as_float(a)
    x, at = along(a, axis)
    ordered = moveaxis(_core.sort(x, at), at, 0)
    middle = (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
    middle = ops.where(ops.isnan(ordered[-1]), math.nan, middle)
    return expand_dims(middle, axes_of(axis, a.ndim)) if keepdims else middle


def cumsum(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """The running sum."""
    return asarray(_core.cumsum(*along(asarray(a, dtype), axis), False), dtype)


def accumulate(op: ops.Binary, x: Array, axis: int) -> Array:
    """The running result of an associative `op`, in a logarithmic number of passes."""
    x = moveaxis(x, axis, 0)
    for reach in (2**step for step in range((len(x) - 1).bit_length())):
        x = concatenate([x[:reach], op(x[:-reach], x[reach:])])
    return moveaxis(x, 0, axis)


def cumprod(a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None) -> Array:
    """The running product."""
    x = asarray(a, dtype)
    return accumulate(ops.multiply, *along(x if is_floating(x) else x * 1, axis))


def diff(a: ArrayLike, n: int = 1, axis: int = -1) -> Array:
    """The differences of neighbours, `n` times over."""
    x = moveaxis(a, axis, 0)
    for _ in range(n):
        x = x[1:] != x[:-1] if x.dtype == bool else x[1:] - x[:-1]
    return moveaxis(x, 0, axis)
