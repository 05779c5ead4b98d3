"""The engine's scopes, as `with` blocks. They apply to the ops that this thread traces."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from shoal import _core


class OpInfo(NamedTuple):
    """What a placement function knows of an op. `device` is what the scopes inside have asked for."""

    op: str
    is_variable: bool
    bytes: int
    device: str


Placer = Callable[[OpInfo], str]


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Labels ops in the text of a graph. In a pipeline, each outermost scope is a layer."""
    with closing(_core.named_scope(name)):
        yield


@contextmanager
def device_scope(device: str | _core.Device | Placer | None) -> Iterator[None]:
    """Pins ops, under `jit` or in a Graph, to a device or a part of a name such as "/job:ps/task:1/cpu:0".

    Scopes nest, and the inner one wins field by field. A function gives the name for each op. None hides all
    outer scopes.
    """
    if isinstance(device, str | _core.Device):
        scope = _core.device_scope(device if isinstance(device, str) else "/" + device.name)
    else:
        scope = _core.placer_scope(None if device is None else lambda *fields: device(OpInfo(*fields)))
    with closing(scope):
        yield
