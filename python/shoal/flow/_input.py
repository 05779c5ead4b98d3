"""The ops of queues and datasets in a graph. An element is a list with one array for each of `dtypes`."""

from collections.abc import Sequence

from shoal import _core
from shoal._convert import ArrayLike, DTypeLike, operands
from shoal._core import Array
from shoal.data._elements import leaf_type
from shoal.flow._graph import Extents, engine_shape

Shapes = Sequence[Extents] | None


def _components(dtypes: Sequence[DTypeLike], shapes: Shapes) -> list[tuple[_core.DType | None, list[int]]]:
    pairs = zip(dtypes, [()] * len(dtypes) if shapes is None else shapes, strict=True)
    return [(leaf_type(dtype), engine_shape(shape)) for dtype, shape in pairs]


class Queue:
    """The ops of a `shoal.data.Queue`, whose meanings they have. Shapes are those of scalars by default."""

    def __init__(self, engine: _core.QueueOps) -> None:
        self._engine = engine

    def enqueue(self, element: Sequence[ArrayLike]) -> Array:
        """Waits for room."""
        return self._engine.enqueue(operands(element))

    def enqueue_many(self, batch: Sequence[ArrayLike]) -> Array:
        """Enqueues the rows of `batch`."""
        return self._engine.enqueue_many(operands(batch))

    def dequeue(self) -> list[Array]:
        """Waits for an element. Once the queue is closed and empty, the run raises OutOfRange."""
        return self._engine.dequeue()

    def dequeue_many(self, count: int) -> list[Array]:
        """`count` elements as one batch."""
        return self._engine.dequeue_many(count)

    def dequeue_up_to(self, count: int) -> list[Array]:
        """The same, but a closed queue gives the fewer that it has."""
        return self._engine.dequeue_up_to(count)

    def size(self) -> Array:
        """How many elements it holds."""
        return self._engine.size()

    def close(self) -> Array:
        """Lets no more in."""
        return self._engine.close()

    def close_and_cancel(self) -> Array:
        """The same, and the blocked enqueues raise Cancelled."""
        return self._engine.close_and_cancel()


class FIFOQueue(Queue):
    """First in, first out. With a `shared_name` it outlasts the session."""

    def __init__(
        self, capacity: int, dtypes: Sequence[DTypeLike], shapes: Shapes = None, shared_name: str = ""
    ) -> None:
        super().__init__(_core.fifo_queue_ops(capacity, _components(dtypes, shapes), shared_name))


class PaddingFIFOQueue(Queue):
    """Pads the extents that are None to the longest in a batch."""

    def __init__(
        self, capacity: int, dtypes: Sequence[DTypeLike], shapes: Shapes, shared_name: str = ""
    ) -> None:
        super().__init__(_core.padding_queue_ops(capacity, _components(dtypes, shapes), shared_name))


class RandomShuffleQueue(Queue):
    """Gives a random element, and keeps `min_after_dequeue` back to draw from until it is closed."""

    def __init__(
        self,
        capacity: int,
        min_after_dequeue: int,
        dtypes: Sequence[DTypeLike],
        shapes: Shapes = None,
        seed: int = 0,
        shared_name: str = "",
    ) -> None:
        super().__init__(
            _core.shuffle_queue_ops(
                capacity, _components(dtypes, shapes), shared_name, min_after_dequeue, seed
            )
        )


class Iterator:
    """A pass over the dataset that its Server, or a local Session, has under the name `dataset`."""

    def __init__(
        self, dataset: str, dtypes: Sequence[DTypeLike], shapes: Shapes = None, shared_name: str = ""
    ) -> None:
        self._engine = _core.iterator_ops(dataset, _components(dtypes, shapes), shared_name)

    def get_next(self) -> list[Array]:
        """At the end, the run raises OutOfRange."""
        return self._engine.get_next()

    def restart(self) -> Array:
        """Starts the next epoch."""
        return self._engine.restart()
