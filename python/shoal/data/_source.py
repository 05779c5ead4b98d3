from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from shoal import _core, tree
from shoal._callbacks import Callbacks
from shoal._convert import flatten_arrays, integers
from shoal._tracing import check_same_structure
from shoal.data._dataset import Dataset
from shoal.data._elements import from_element
from shoal.errors import InvalidArgument
from shoal.tree import PyTreeDef, Tree


class Source:
    """Numbered examples for a Trainer. Any worker can ask for any of them, at any time."""

    def __init__(self, engine: _core.Source, structure: PyTreeDef) -> None:
        self.engine = engine
        self.structure = structure
        self._callbacks: Callbacks | None = None

    @classmethod
    def from_function(
        cls,
        size: int,
        read: Callable[[Any], Tree],
        fingerprint: str = "",
        draw: Callable[[Any, Any], Tree] | None = None,
    ) -> Self:
        """`read(indices)` takes a NumPy vector, and gives those examples along the first axis of every leaf.

        It gives the same values every time, and is called on several threads of its own, which Ctrl-C
        leaves behind if they block. A run resumes only on data with the same `fingerprint`.

        For random augmentation, training steps call `draw(indices, seeds)` in its place. Each example's seed
        follows from the run's seed, the step and its index.
        """
        if size <= 0:
            raise InvalidArgument(f"the source has {size} examples. Give it at least one.")
        structure = tree.structure(read(np.zeros(1, np.int64)))

        def flat(indices: Sequence[int], seeds: Sequence[int] = ()) -> list[_core.Array]:
            chosen = np.array(indices, np.int64)
            batch = draw(chosen, np.array(seeds, np.uint64)) if draw and seeds else read(chosen)
            leaves, own = flatten_arrays(batch)
            check_same_structure("the batches of a source", structure, own)
            return leaves

        callbacks = Callbacks()
        function = callbacks.weak(flat)
        source = cls(
            _core.function_source(size, function, function if draw else None, fingerprint), structure
        )
        source._callbacks = callbacks
        return source

    @property
    def size(self) -> int:
        """The number of examples."""
        return self.engine.size

    def read(self, indices: Sequence[int]) -> Any:
        """Those examples, as one batch."""
        chosen = integers(indices)
        if not all(0 <= index < self.size for index in chosen):
            raise IndexError(f"an index is out of range for a source of {self.size} examples.")
        return self.structure.unflatten(self.engine.read(chosen))


def from_arrays(arrays: Tree) -> Source:
    """A copy of a tree of arrays whose first axes all count the examples."""
    leaves, structure = flatten_arrays(arrays)
    return Source(_core.array_source(leaves, structure.paths()), structure)


def from_dataset(batches: Dataset) -> Source:
    """Reads a dataset of batches to its end, and gives their rows, from a scratch file if they are many."""
    engine, first = _core.collect_rows(batches.engine)
    return Source(engine, tree.structure(from_element(first)))


class Stream(Source):
    """A dataset of batches that is to be trained on. As a Source, it has the rows of the first batch."""

    def __init__(self, batches: Dataset) -> None:
        # Ctrl-C can leave a function behind only if that runs on a thread of its own.
        self.batches = _core.batch_stream(batches.engine.on_own_thread())
        engine, first = self.batches.first()
        super().__init__(engine, tree.structure(from_element(first)))
        self._callbacks = batches.callbacks


def source_of(x: Tree, y: Tree = None, *, trains: bool = False) -> Source:
    """`x` is a Source, a Dataset, or with `y` a tree of arrays."""
    if not isinstance(x, Source | Dataset):
        return from_arrays(x if y is None else (x, y))
    if y is not None:
        raise InvalidArgument(
            f"a {type(x).__name__} gives whole examples, but `y` is given too. Leave it out."
        )
    return x if isinstance(x, Source) else Stream(x) if trains else from_dataset(x)
