"""Norms. Shoal has no decompositions or solvers."""

import math

from shoal._convert import ArrayLike, Axes, as_float, axes_of
from shoal._core import Array
from shoal.errors import InvalidArgument
from shoal.numpy import _elementwise, _reductions


def norm(x: ArrayLike, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """The `ord`-norm along one axis, or the Frobenius norm over several."""
    x = as_float(x)
    is_vector = len(axes_of(axis, x.ndim)) == 1
    if ord is None or ord == (2 if is_vector else "fro"):
        return _elementwise.sqrt(_reductions.sum(x * x, axis, keepdims=keepdims))
    if not is_vector or isinstance(ord, str):
        raise InvalidArgument(f"norm: ord={ord!r} is supported along one axis only. Name it in `axis`.")
    if math.isinf(ord):
        return (_reductions.max if ord > 0 else _reductions.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return _reductions.sum(x != 0, axis, x.dtype, keepdims=keepdims)
    total = _reductions.sum(abs(x) ** ord, axis, keepdims=keepdims)
    return total if ord == 1 else total ** (1 / ord)
