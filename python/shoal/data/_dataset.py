import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from shoal import _core
from shoal._callbacks import Callbacks, WeakCallback
from shoal._closing import Closing
from shoal.data._elements import from_element, to_element, to_value
from shoal.data._queues import Queue

_END = object()


def _on_element(
    function: Callable[..., Any], convert: Callable[[Any], Any]
) -> Callable[[_core.Element], Any]:
    def call(element: _core.Element) -> Any:
        value = from_element(element)
        return convert(function(*value) if isinstance(value, tuple) else function(value))

    return call


def _checked(dataset: object) -> "Dataset":
    if not isinstance(dataset, Dataset):
        raise TypeError(
            f"expected a Dataset, but got a {type(dataset).__name__}. Make one with from_tensor_slices."
        )
    return dataset


def _expanding(function: Callable[..., "Dataset"], callbacks: Callbacks) -> WeakCallback:
    """For a `function` that gives datasets. `callbacks` keeps their functions while the engine reads them."""
    owner = weakref.proxy(callbacks)

    def adopt(result: object) -> _core.Dataset:
        inner = _checked(result)
        held = inner.callbacks
        return inner.engine.adopted(owner.weak(lambda: held))

    return callbacks.weak(_on_element(function, adopt))


class Iterator(Closing[_core.Iterator]):
    """One pass over a dataset. Use it from one thread at a time."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.get_next()

    def get_next(self, timeout: float | None = None) -> Any:
        """The next element, or StopIteration. An error replaces its element; a time-out loses none."""
        try:
            element = self._engine.next(timeout)
        except StopIteration as error:
            # A loop would take it for the end of the dataset. Python's generators convert it likewise.
            raise RuntimeError(
                "a function of the dataset raised StopIteration. To end early, use take or from_generator."
            ) from error
        if element is None:
            raise StopIteration
        return from_element(element)

    def save(self, timeout: float | None = None) -> bytes:
        """The position, with all that buffers and background threads hold, for `Dataset.restore`."""
        return self._engine.save(timeout)


class Dataset:
    """A recipe for a sequence of elements, with the names and meanings of tf.data.

    An element is an array or bytes, or tuples and dicts of those. A function gets a tuple as its arguments.
    Every pass gives the same elements in the same order, whatever the threads.
    """

    def __init__(self, engine: _core.Dataset, callbacks: Callbacks | None = None) -> None:
        self.engine = engine
        self.callbacks = callbacks or Callbacks()

    @staticmethod
    def range(*bounds: int) -> "Dataset":
        """int64 scalars, as the built-in `range` gives them."""
        numbers = range(*bounds)
        return Dataset(_core.Dataset.range(numbers.start, numbers.stop, numbers.step))

    @staticmethod
    def from_tensors(tensors: Any) -> "Dataset":
        """One element."""
        return Dataset(_core.Dataset.from_tensors(to_element(tensors)))

    @staticmethod
    def from_tensor_slices(tensors: Any) -> "Dataset":
        """The rows of a batch."""
        return Dataset(_core.Dataset.from_tensor_slices(to_element(tensors)))

    @staticmethod
    def from_generator(generator: Callable[[], Iterable[Any]]) -> "Dataset":
        """Each pass calls `generator` anew. Restoring a position runs one up to it."""
        callbacks = Callbacks()
        owner: Callbacks = weakref.proxy(callbacks)

        def start() -> WeakCallback:
            values = iter(generator())
            return owner.weak(lambda: None if (value := next(values, _END)) is _END else to_element(value))

        return Dataset(_core.Dataset.from_generator(callbacks.weak(start)), callbacks)

    @staticmethod
    def from_queue(queue: Queue) -> "Dataset":
        """What `queue` gives, until it is closed and empty. Such a dataset has no position to save."""
        return Dataset(_core.Dataset.from_queue(queue.engine))

    @staticmethod
    def list_files(file_pattern: str | os.PathLike[str]) -> "Dataset":
        """The names that match a shell pattern now, sorted."""
        return Dataset(_core.Dataset.list_files(os.fspath(file_pattern)))

    @staticmethod
    def zip(*datasets: Any) -> "Dataset":
        """Tuples with an element of each dataset, until one ends."""
        sides = datasets[0] if len(datasets) == 1 and isinstance(datasets[0], tuple) else datasets
        engines = [_checked(side).engine.nested(at) for at, side in enumerate(sides)]
        return Dataset(
            functools.reduce(_core.Dataset.zip, engines), Callbacks(*[side.callbacks for side in sides])
        )

    def map(self, map_func: Callable[..., Any], num_parallel_calls: int = 1) -> "Dataset":
        """`map_func` of each element. Calls overlap only where they release the GIL, as Shoal's ops do."""
        callbacks = Callbacks(self.callbacks)
        function = callbacks.weak(_on_element(map_func, to_element))
        return Dataset(self.engine.map(function, num_parallel_calls), callbacks)

    def filter(self, predicate: Callable[..., Any]) -> "Dataset":
        """The elements for which `predicate` holds."""
        callbacks = Callbacks(self.callbacks)
        return Dataset(self.engine.filter(callbacks.weak(_on_element(predicate, bool))), callbacks)

    def flat_map(self, map_func: Callable[..., "Dataset"]) -> "Dataset":
        """The datasets that `map_func` gives, one after another."""
        callbacks = Callbacks(self.callbacks)
        return Dataset(self.engine.flat_map(_expanding(map_func, callbacks)), callbacks)

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int = 2,
        block_length: int = 1,
        parallel: bool = False,
    ) -> "Dataset":
        """Takes `block_length` elements in turn from `cycle_length` such datasets. `parallel` reads ahead."""
        callbacks = Callbacks(self.callbacks)
        expand = _expanding(map_func, callbacks)
        return Dataset(self.engine.interleave(expand, cycle_length, block_length, parallel), callbacks)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> "Dataset":
        """Stacks consecutive elements."""
        return Dataset(self.engine.batch(batch_size, drop_remainder), self.callbacks)

    def padded_batch(
        self,
        batch_size: int,
        padded_shapes: Sequence[Sequence[int | None]] = (),
        padding_values: Sequence[Any] = (),
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Pads to the longest, with zeros. Or give each leaf a value and a shape, where None is longest."""
        shapes = [[-1 if extent is None else extent for extent in shape] for shape in padded_shapes]
        values = [to_value(x) for x in padding_values]
        return Dataset(self.engine.padded_batch(batch_size, shapes, values, drop_remainder), self.callbacks)

    def unbatch(self) -> "Dataset":
        """The rows of each element."""
        return Dataset(self.engine.unbatch(), self.callbacks)

    def repeat(self, count: int | None = None) -> "Dataset":
        """`count` rounds, or for ever. Each shuffles anew."""
        return Dataset(self.engine.repeat(-1 if count is None else count), self.callbacks)

    def shuffle(self, buffer_size: int, seed: int = 0) -> "Dataset":
        """Draws each element at random from a buffer of the next `buffer_size`."""
        return Dataset(self.engine.shuffle(buffer_size, seed), self.callbacks)

    def skip(self, count: int) -> "Dataset":
        """All but the first `count`."""
        return Dataset(self.engine.skip(count), self.callbacks)

    def take(self, count: int) -> "Dataset":
        """The first `count`."""
        return Dataset(self.engine.take(count), self.callbacks)

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Every `num_shards`th element, from `index` on."""
        return Dataset(self.engine.shard(num_shards, index), self.callbacks)

    def concatenate(self, dataset: "Dataset") -> "Dataset":
        """This one, and then the other."""
        engine = self.engine.concatenate(_checked(dataset).engine)
        return Dataset(engine, Callbacks(self.callbacks, dataset.callbacks))

    def cache(self) -> "Dataset":
        """Computes each element once, and keeps it in memory for all passes."""
        return Dataset(self.engine.cache(), self.callbacks)

    def prefetch(self, buffer_size: int) -> "Dataset":
        """Keeps that many elements ready, on a background thread."""
        return Dataset(self.engine.prefetch(buffer_size), self.callbacks)

    def iterator(self, epoch: int = 0) -> Iterator:
        """A pass. Another `epoch` gives the shuffles another order."""
        return Iterator(self.engine.iterator(epoch), self.callbacks)

    def restore(self, saved: bytes, timeout: float | None = None) -> Iterator:
        """Goes on from `Iterator.save`, in any process."""
        return Iterator(self.engine.restore(saved, timeout), self.callbacks)

    def __iter__(self) -> Iterator:
        return self.iterator()
