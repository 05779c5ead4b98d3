"""A Trainer's data, as the imported functions get it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from shoal import tree
from shoal._convert import operand
from shoal._core import Array
from shoal.data import Dataset, Source
from shoal.data._source import source_of
from shoal.jax._arrays import to_shoal
from shoal.tree import Tree


class Numbered(NamedTuple):
    """Examples with their places in the data, from which an evaluation makes a key for each."""

    batch: Tree
    places: Any


def count_of(data: Tree) -> int:
    """The examples of a source, or of a tree of arrays with one number of rows. Anything else has 0."""
    if isinstance(data, Source):
        return data.size
    counts = {np.shape(x)[0] if hasattr(x, "__array__") and np.ndim(x) else 0 for x in tree.leaves(data)}
    return counts.pop() if len(counts) == 1 else 0


def _operand(x: np.ndarray[Any, Any]) -> Array:
    is_wide = jax.config.jax_enable_x64 and x.dtype in (np.float64, np.int64)
    return to_shoal(x, x.dtype) if is_wide else operand(x)


def joined(x: Tree, y: Tree = None, *, trains: bool = False) -> Tree:
    """One tree or source. Shoal narrows arrays to 32 bits, which JAX does only without `jax_enable_x64`."""
    if isinstance(x, Dataset):
        return source_of(x, y, trains=trains)
    data = x if y is None else (x, y)
    if not jax.config.jax_enable_x64 or isinstance(data, Source) or not count_of(data):
        return data
    return tree.map(lambda own: _operand(np.asarray(own)), data)


def first_examples(data: Tree, count: int) -> Tree:
    if isinstance(data, Source):
        return data.read(range(min(count, data.size)))
    return tree.map(lambda x: _operand(np.asarray(x)[:count]), data)


def numbered(data: Tree) -> Tree:
    """`data`, with batches that are `Numbered`."""
    if not (count := count_of(data)):
        return data
    if isinstance(data, Source):
        return Source.from_function(count, lambda places: Numbered(data.read(places), places))
    return Numbered(data, np.arange(count))
