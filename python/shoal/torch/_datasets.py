"""Sources for a Trainer from tensors and from map-style datasets."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from shoal import tree
from shoal.data import Dataset, Source, _source, from_arrays
from shoal.errors import InvalidArgument
from shoal.torch._export import TORCH_LOCK
from shoal.torch._tensors import plain, with_arrays
from shoal.tree import Tree

Collate = Callable[[list[Any]], Any]

_SHORTEST_BUCKET = 16
_SEED_SPACING = 0x9E3779B9
"""Keeps the seeds that evaluations take from the run's seed and an index apart."""
_SURVEYED, _FEW_ROWS = 64, 4


def _bucket(length: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST_BUCKET)
    return 3 * power // 4 if _SHORTEST_BUCKET < length <= 3 * power // 4 else power


@contextlib.contextmanager
def _borrowed_generators() -> Iterator[Callable[[int], None]]:
    """Gives a function that seeds the global generators of PyTorch, NumPy and Python, and restores them."""

    def seed_all(seed: int) -> None:
        # PyTorch's and NumPy's take 32 bits.
        torch.default_generator.manual_seed(seed % 2**32)
        np.random.seed(seed % 2**32)
        random.seed(seed)

    with TORCH_LOCK:
        states = torch.get_rng_state(), np.random.get_state(), random.getstate()
        try:
            yield seed_all
        finally:
            torch.set_rng_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


def _lengths_of(batch: Tree) -> list[int]:
    return [extent for leaf in tree.leaves(batch) for extent in np.shape(leaf)[1:]]


class _Reader:
    """Reads a dataset so that the same indices and seeds give the same batch, with `buckets` in few shapes.

    Only the collate_fn knows how to pad. So a batch is collated together with the longest example of its
    bucket of lengths, whose row is then dropped.
    """

    def __init__(self, dataset: Any, collate: Collate | None, seed: int, buckets: bool) -> None:
        self._dataset = dataset
        self._collate = collate or torch.utils.data.default_collate
        self._seed = seed % 2**32
        self._buckets = buckets
        self._first: Tree = None
        self._first = self.collated([0])

    def collated(self, indices: Sequence[int], guests: Sequence[int] = (), seeds: Sequence[int] = ()) -> Tree:
        """The rows of `indices`, padded as if `guests` were among them. Only training has `seeds`."""
        everyone = [*indices, *guests]
        own = [*seeds, *(self._seed * _SEED_SPACING + index for index in everyone[len(seeds) :])]
        with _borrowed_generators() as seed_all:
            examples = []
            for index, seed in zip(everyone, own, strict=True):
                seed_all(seed)
                examples.append(self._dataset[index])
            seed_all(own[0] + _SEED_SPACING // 2)
            batch = plain(self._collate(examples))
        for shape in map(np.shape, tree.leaves(batch)):
            if shape[:1] != (len(everyone),):
                raise InvalidArgument(
                    f"a batch of {len(everyone)} examples has a part of shape {tuple(shape)}. Give only "
                    "tensors, with the examples along their first axis, as batch_first=True does."
                )
        if isinstance(batch, dict) and isinstance(self._first, dict) and batch.keys() == self._first.keys():
            batch = plain({key: batch[key] for key in self._first})
        return tree.map(lambda x: x[: len(indices)], tuple(batch) if isinstance(batch, list) else batch)

    @functools.cached_property
    def _longest(self) -> dict[tuple[int, int], int]:
        """By axis and bucket, an example. It takes a pass over the dataset, if lengths turn out to vary."""
        best: dict[tuple[int, int], tuple[int, int]] = {}
        for index in range(len(self._dataset)):
            for axis, length in enumerate(_lengths_of(self.collated([index]))):
                key = axis, _bucket(length)
                best[key] = max(best.get(key, (0, 0)), (length, index))
        return {key: index for key, (_, index) in best.items()}

    def __call__(self, given: Any, drawn: Any = None) -> Tree:
        indices, seeds = given.tolist(), () if drawn is None else drawn.tolist()
        batch = self.collated(indices, seeds=seeds)
        if self._buckets and (lengths := _lengths_of(batch)) != _lengths_of(self._first):
            keys = [(axis, _bucket(length)) for axis, length in enumerate(lengths)]
            with TORCH_LOCK:
                guests = sorted({self._longest[key] for key in keys if key in self._longest})
            batch = self.collated(indices, guests, seeds)
        return with_arrays(batch)


def _is_dataset(x: Any, collate: Collate | None) -> bool:
    if isinstance(x, list):
        # A list of tensors is otherwise a tree.
        return collate is not None or (len(x) > 0 and isinstance(x[0], Mapping | tuple))
    return hasattr(x, "__getitem__") and not isinstance(x, Mapping | tuple) and not hasattr(x, "dtype")


def source_of(x: Any, y: Any, collate: Collate | None, seed: int, buckets: bool, trains: bool) -> Source:
    """`x` is a Source, a Dataset of Shoal's, a map-style one of PyTorch's, or with `y` a tree of arrays."""
    if isinstance(x, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
        raise InvalidArgument(
            f"a {type(x).__name__} cannot give examples by number, which recovery needs. "
            "Pass a map-style Dataset, with its collate_fn and batch_size, or a shoal.data.Dataset."
        )
    if isinstance(x, Source | Dataset):
        return _source.source_of(x, y, trains=trains)
    if not _is_dataset(x, collate):
        return from_arrays(with_arrays(x if y is None else (x, y)))
    if y is not None:
        raise InvalidArgument("a Dataset gives whole examples, but `y` is given too. Leave it out.")
    if len(x) == 0:
        raise InvalidArgument("the Dataset has no examples. Give it at least one.")
    reader = _Reader(x, collate, seed, buckets)
    return Source.from_function(len(x), reader, draw=reader)


class Survey(NamedTuple):
    """What a sample of the data shows."""

    lengths_vary: bool = False
    ignores_padding: bool = False
    """Whether lengths vary, and more padding leaves the loss as it is."""


def _are_equal(a: Any, b: Any) -> bool:
    return bool(torch.equal(torch.as_tensor(a).nan_to_num(), torch.as_tensor(b).nan_to_num()))


def _cut_to(padded: Tree, like: Tree, from_the_end: bool) -> Tree:
    def cut(x: Any, other: Any) -> Any:
        return x[tuple(slice(-n, None) if from_the_end else slice(n) for n in other.shape)]

    return tree.map(cut, padded, like)


def survey(x: Any, collate: Collate | None, has_same_loss: Callable[[Tree, list[Tree]], bool]) -> Survey:
    """`x` is what `source_of` has accepted."""
    if not _is_dataset(x, collate):
        return Survey()
    reader, other = (_Reader(x, collate, seed, buckets=False) for seed in (0, 1))
    lengths, is_random = {}, False
    for index in sorted(random.Random(0).sample(range(len(x)), min(len(x), _SURVEYED))):
        row = reader.collated([index])
        lengths[index] = _lengths_of(row)
        is_random = is_random or not all(
            map(_are_equal, tree.leaves(row), tree.leaves(other.collated([index])))
        )
    if len(set(map(tuple, lengths.values()))) == 1:
        return Survey()
    guests = {max(zip(extents, lengths, strict=True))[1] for extents in zip(*lengths.values(), strict=True)}
    shorter = sorted(lengths, key=lambda index: sum(lengths[index]))[: len(lengths) // 2]
    rows = shorter[:: max(len(shorter) // _FEW_ROWS, 1)][:_FEW_ROWS]
    # Where most examples have the greatest length, only the shortest may show any padding.
    rows = [index for index in rows if sum(lengths[index]) < max(map(sum, lengths.values()))] or shorter[:1]
    tight, padded = reader.collated(rows), reader.collated(rows, sorted(guests))
    # Random data, such as masked tokens, differs between the two. So the padding is also cut off again.
    cuts = [_cut_to(padded, tight, side) for side in (False, True) if is_random]
    return Survey(True, has_same_loss(padded, [tight, *cuts]))
