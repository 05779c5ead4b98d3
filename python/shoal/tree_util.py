"""`shoal.tree` under the names of `jax.tree_util`."""

from shoal.tree import PyTreeDef, register_dataclass, register_pytree_node, register_pytree_node_class
from shoal.tree import all as tree_all
from shoal.tree import flatten as tree_flatten
from shoal.tree import leaves as tree_leaves
from shoal.tree import map as tree_map
from shoal.tree import reduce as tree_reduce
from shoal.tree import structure as tree_structure
from shoal.tree import transpose as tree_transpose
from shoal.tree import unflatten as tree_unflatten

__all__ = [
    "PyTreeDef",
    "register_dataclass",
    "register_pytree_node",
    "register_pytree_node_class",
    "tree_all",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_reduce",
    "tree_structure",
    "tree_transpose",
    "tree_unflatten",
]
