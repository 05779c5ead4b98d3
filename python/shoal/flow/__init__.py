"""Graphs with state, and the sessions and servers that run them. The concepts and names are TensorFlow's."""

from shoal.flow._graph import (
    Graph,
    Saver,
    Variable,
    apply_gradients,
    constant,
    container,
    control_dependencies,
    global_variables,
    group,
    identity,
    placeholder,
    replica_device_setter,
    trainable_variables,
    variable_scope,
)
from shoal.flow._input import FIFOQueue, Iterator, PaddingFIFOQueue, Queue, RandomShuffleQueue
from shoal.flow._session import Server, Session

__all__ = [
    "FIFOQueue", "Graph", "Iterator", "PaddingFIFOQueue", "Queue", "RandomShuffleQueue", "Saver", "Server",
    "Session", "Variable", "apply_gradients", "constant", "container", "control_dependencies",
    "global_variables", "group", "identity", "placeholder", "replica_device_setter", "trainable_variables",
    "variable_scope",
]  # fmt: skip
