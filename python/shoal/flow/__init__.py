"""Graphs with state, and the sessions and servers that run them. The concepts and names are TensorFlow's."""

from shoal.flow._graph import (
    placeholder,
    constant,
    identity,
    group,
    control_dependencies,
    container,
    variable_scope,
    replica_device_setter,
    Variable,
    global_variables,
    trainable_variables,
    apply_gradients,
    Saver,
    Graph,
)
from shoal.flow._input import Queue, FIFOQueue, PaddingFIFOQueue, RandomShuffleQueue, Iterator
from shoal.flow._session import Session, Server


__all__ = [
    "FIFOQueue", "Graph", "Iterator", "PaddingFIFOQueue", "Queue", "RandomShuffleQueue", "Saver", "Server",
    "Session", "Variable", "apply_gradients", "constant", "container", "control_dependencies",
    "global_variables", "group", "identity", "placeholder", "replica_device_setter", "trainable_variables",
    "variable_scope",
]  # fmt: skip
