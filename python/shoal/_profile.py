"""Where the time of compiled programs goes."""

from typing import Self

from shoal import _core


class Profiler:
    """Times every step of every compiled program, on all threads, until its `with` block ends."""

    def __init__(self) -> None:
        self._profiler = _core.Profiler()

    def summary(self) -> str:
        """A table of the time by op and shape, and the parallelism of the work."""
        return self._profiler.summary()

    def chrome_trace(self) -> str:
        """JSON in Chrome's trace format, which Perfetto opens."""
        return self._profiler.chrome_trace()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._profiler.stop()
