"""`x.at[index]`. As in JAX, an update whose index is out of range is dropped."""

from typing import Any

from shoal import _core
from shoal._convert import ArrayLike, is_floating, operand
from shoal._core import Array
from shoal.numpy import _elementwise as ops
from shoal.numpy._creation import arange, asarray, full, ones_like
from shoal.numpy._indexing import fills, get, may_repeat
from shoal.numpy._shapes import broadcast_to, concatenate, pad, ravel, reshape


def _merge_repeats(
    places: Array, values: Array, combine: ops.Binary | None, nowhere: int
) -> tuple[Array, Array]:
    """Leaves one value for each place: all of its own combined, or the last. The others go `nowhere`."""
    order = _core.argsort(places, 0)
    places, values = _core.take(places, order, 0), _core.take(values, order, 0)
    reach = 1
    while combine is not None and reach < places.size:
        joined = combine(values[:-reach], values[reach:])
        values = concatenate(
            [values[:reach], ops.where(places[:-reach] == places[reach:], joined, values[reach:])]
        )
        reach *= 2
    return ops.where(places != pad(places[1:], (0, 1), constant_values=-1), places, nowhere), values


class Selection:
    """Some elements of an array. Each update gives a new array, and an element named twice gets both."""

    def __init__(self, array: Array, index: Any) -> None:
        self._array = array
        self._index = index

    def get(self, *, mode: str | None = None, fill_value: ArrayLike | None = None, **_hints: bool) -> Array:
        """x[index]. With the mode "fill", an index that is out of range reads `fill_value`."""
        return get(self._array, self._index, fills(mode, False), fill_value)

    def set(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] = values. Of several for one element, the last counts."""
        return self._update(values, None, mode)

    def add(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] += values."""
        x = self._array
        return reshape(_core.scatter_add(ravel(x), *self._flat(values, mode), 0), x.shape)

    def subtract(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] -= values."""
        return self.add(-asarray(values), mode=mode)

    def multiply(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] *= values."""
        return self._update(values, ops.multiply, mode)

    mul = multiply

    def divide(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] /= values."""
        return self._array / ones_like(self._array).at[self._index].multiply(values, mode=mode)

    def power(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] **= values."""
        return self._array ** ones_like(self._array).at[self._index].multiply(values, mode=mode)

    def min(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] = minimum(x[index], values)."""
        return self._update(values, ops.minimum, mode)

    def max(self, values: ArrayLike, *, mode: str | None = None, **_hints: bool) -> Array:
        """x[index] = maximum(x[index], values)."""
        return self._update(values, ops.maximum, mode)

    def _flat(self, values: ArrayLike, mode: str | None) -> tuple[Array, Array]:
        """Places in the flattened array, where its size stands for none, and a value for each."""
        x = self._array
        places = get(reshape(arange(x.size), x.shape), self._index, fills(mode, True), x.size)
        values = asarray(values, x.dtype)
        while values.ndim > places.ndim and values.shape[0] == 1:
            values = values[0]
        return ravel(places), ravel(broadcast_to(values, places.shape))

    def _update(self, values: ArrayLike, combine: ops.Binary | None, mode: str | None) -> Array:
        x = ravel(self._array)
        places, values = self._flat(values, mode)
        if places.size > 1 and may_repeat(self._index):
            places, values = _merge_repeats(places, values, combine, x.size)
        # Adding to -0.0 changes no float, not even the sign of a zero.
        spread = _core.scatter_add(full(x.size, -0.0 if is_floating(x) else 0, x.dtype), places, values, 0)
        is_hit = _core.scatter_add(full(x.size, False), places, operand(True), 0)
        return reshape(
            ops.where(is_hit, spread if combine is None else combine(x, spread), x), self._array.shape
        )


class Selector:
    """What `x.at` gives."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, index: Any) -> Selection:
        return Selection(self._array, index)
