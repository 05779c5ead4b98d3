from collections.abc import Sequence

from shoal import _core, tree
from shoal._convert import ArrayLike, DTypeLike, axis_of, engine_dtype, integers, operand, operands
from shoal._core import Array
from shoal.numpy import expand_dims, flip, maximum, minimum, squeeze
from shoal.numpy._elementwise import Binary, unary
from shoal.numpy._reductions import accumulate
from shoal.tree import Tree

erf = unary(_core.erf, "The error function.")
erf_inv = unary(_core.erf_inv, "The inverse of `erf`.")
rsqrt = unary(_core.rsqrt, "1 / sqrt(x).")
logistic = unary(_core.sigmoid, "1 / (1 + exp(-x)).")


def stop_gradient(x: Tree) -> Tree:
    """The value of `x`, with no gradient."""
    return tree.map(lambda leaf: _core.stop_gradient(operand(leaf)), x)


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """Limits `x` to the bounds."""
    return minimum(maximum(x, min), max)


def bitcast_convert_type(x: ArrayLike, /, new_dtype: DTypeLike) -> Array:
    """The same bits as another dtype of the same size."""
    return _core.bitcast(operand(x), engine_dtype(new_dtype))


def top_k(x: ArrayLike, /, k: int) -> tuple[Array, Array]:
    """The `k` largest along the last axis and their indices, largest first. Ties keep their order."""
    return _core.top_k(operand(x), k)


def cumsum(x: ArrayLike, /, axis: int = 0, reverse: bool = False) -> Array:
    """The running sum, from either end."""
    return _core.cumsum(operand(x), axis, reverse)


def associative_scan(fn: Binary, elems: ArrayLike, reverse: bool = False, axis: int = 0) -> Array:
    """The running result of an associative function of two arrays."""
    return (
        flip(accumulate(fn, flip(elems, axis), axis), axis)
        if reverse
        else accumulate(fn, operand(elems), axis)
    )


def cummax(x: ArrayLike, /, axis: int = 0, reverse: bool = False) -> Array:
    """The running maximum."""
    return associative_scan(maximum, x, reverse, axis)


def cummin(x: ArrayLike, /, axis: int = 0, reverse: bool = False) -> Array:
    """The running minimum."""
    return associative_scan(minimum, x, reverse, axis)


def slice_in_dim(
    x: ArrayLike, /, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Array:
    """A slice along one axis."""
    x = operand(x)
    return x[(*[slice(None)] * axis_of(axis, x.ndim), slice(start_index, limit_index, stride))]


def dynamic_slice(
    x: ArrayLike, /, start_indices: Sequence[ArrayLike] | Array, slice_sizes: Sequence[int]
) -> Array:
    """A block whose corner may be traced. The corner is clamped so that the block fits."""
    return _core.dynamic_slice(operand(x), operands(start_indices), integers(slice_sizes))


def dynamic_update_slice(
    x: ArrayLike, /, update: ArrayLike, start_indices: Sequence[ArrayLike] | Array
) -> Array:
    """`x` with such a block replaced."""
    return _core.dynamic_update_slice(operand(x), operand(update), operands(start_indices))


def _corner(x: Array, index: ArrayLike, axis: int) -> list[ArrayLike]:
    return [index if at == axis_of(axis, x.ndim) else 0 for at in range(x.ndim)]


def dynamic_slice_in_dim(x: ArrayLike, /, start_index: ArrayLike, slice_size: int, axis: int = 0) -> Array:
    """`dynamic_slice` along one axis."""
    x = operand(x)
    sizes = list(x.shape)
    sizes[axis] = slice_size
    return dynamic_slice(x, _corner(x, start_index, axis), sizes)


def dynamic_index_in_dim(x: ArrayLike, /, index: ArrayLike, axis: int = 0, keepdims: bool = True) -> Array:
    """The same for one index."""
    row = dynamic_slice_in_dim(x, index, 1, axis)
    return row if keepdims else squeeze(row, axis)


def dynamic_update_slice_in_dim(
    x: ArrayLike, /, update: ArrayLike, start_index: ArrayLike, axis: int
) -> Array:
    """`dynamic_update_slice` along one axis."""
    return dynamic_update_slice(x, update, _corner(operand(x), start_index, axis))


def dynamic_update_index_in_dim(x: ArrayLike, /, update: ArrayLike, index: ArrayLike, axis: int) -> Array:
    """The same for one index."""
    x, update = operand(x), operand(update)
    return dynamic_update_slice_in_dim(
        x, update if update.ndim == x.ndim else expand_dims(update, axis), index, axis
    )
