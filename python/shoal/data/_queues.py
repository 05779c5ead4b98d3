from typing import Any

from shoal import _core
from shoal.data._elements import from_element, to_element


class Queue:
    """A blocking queue of elements, for any threads. The first element sets the types of all.

    A `timeout` is in seconds, and 30 minutes by default. A call that passes it raises DeadlineExceeded.
    """

    def __init__(self, engine: _core.Queue) -> None:
        self.engine = engine

    def enqueue(self, element: Any, timeout: float | None = None) -> None:
        """Waits for room. Raises Cancelled if the queue is closed."""
        self.engine.enqueue(to_element(element), False, timeout)

    def enqueue_many(self, batch: Any, timeout: float | None = None) -> None:
        """Enqueues the rows of `batch`, with no others between them."""
        self.engine.enqueue(to_element(batch), True, timeout)

    def dequeue(self, timeout: float | None = None) -> Any:
        """Waits for an element. Raises OutOfRange if the queue is closed and empty."""
        return from_element(self.engine.dequeue(None, False, timeout))

    def dequeue_many(self, count: int, timeout: float | None = None) -> Any:
        """`count` elements as one batch. If it raises, they stay in the queue."""
        return from_element(self.engine.dequeue(count, False, timeout))

    def dequeue_up_to(self, count: int, timeout: float | None = None) -> Any:
        """The same, but a closed queue gives the fewer that it has."""
        return from_element(self.engine.dequeue(count, True, timeout))

    def close(self, timeout: float | None = None) -> None:
        """Lets no more in. It waits behind the enqueues that are blocked."""
        self.engine.close(timeout)

    def close_and_cancel(self) -> None:
        """Closes at once, and the blocked enqueues raise Cancelled."""
        self.engine.close_and_cancel()

    def size(self) -> int:
        """How many elements it holds."""
        return self.engine.size()

    def waiting(self) -> int:
        """How many calls are blocked now."""
        return self.engine.waiting()

    def is_closed(self) -> bool:
        """Whether it lets no more in."""
        return self.engine.is_closed()


class FIFOQueue(Queue):
    """First in, first out. A negative capacity is no bound, and the name is for errors."""

    def __init__(self, capacity: int = 32, name: str = "") -> None:
        super().__init__(_core.fifo_queue(capacity, name))


class PaddingFIFOQueue(Queue):
    """Pads a batch with zeros or empty strings to its longest element."""

    def __init__(self, capacity: int = 32, name: str = "") -> None:
        super().__init__(_core.padding_queue(capacity, name))


class RandomShuffleQueue(Queue):
    """Gives a random element, and keeps `min_after_dequeue` back to draw from until it is closed."""

    def __init__(self, capacity: int, min_after_dequeue: int, seed: int = 0, name: str = "") -> None:
        super().__init__(_core.shuffle_queue(capacity, name, min_after_dequeue, seed))
