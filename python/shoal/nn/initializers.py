"""Functions from a key and a shape to first weights. The last axis counts outputs, the others the fan-in."""

from collections.abc import Callable

from shoal import _core
from shoal._core import Array

Initializer = Callable[..., Array]


def normal(stddev: float = 0.01) -> Initializer:
    """Normal with that deviation."""
    return _core.normal(stddev)


def lecun_normal() -> Initializer:
    """Normal with variance 1 / fan-in, which keeps the scale of a signal."""
    return _core.lecun_normal()


def he_normal() -> Initializer:
    """Normal with variance 2 / fan-in, which keeps it through a ReLU."""
    return _core.he_normal()
