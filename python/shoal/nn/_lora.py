"""Low-rank adaptation, with the paths and the first weights of the C++ library's."""

from collections.abc import Sequence
from typing import Any, TypeVar

from shoal import _core, tree
from shoal._core import Array
from shoal.errors import InvalidArgument
from shoal.nn._layers import Dense, LoraDense, LowRank

Model = TypeVar("Model")


def _is_dense(node: Any) -> bool:
    return isinstance(node, Dense)


def add_lora(model: Model, key: Array, rank: int, *, alpha: float = 0, layers: Sequence[str] = ()) -> Model:
    """`model` with adapters that change nothing yet. Train it with `adapters_only=True`.

    A `Dense` is chosen if one of `layers` is a run of whole names in its path, and by default all are. An
    adapter's product is scaled by `alpha / rank`, which is 2 by default.
    """
    found, structure = tree.flatten_with_path(model, is_leaf=_is_dense)
    nodes = {tree.keystr(path, simple=True, separator="."): node for path, node in found}
    if any(isinstance(node, LoraDense) for node in nodes.values()):
        raise InvalidArgument("LoRA: the model has adapters already. Call merge_lora first.")
    weights = [(path, node.weight) for path, node in nodes.items() if _is_dense(node)]
    names = [layers] if isinstance(layers, str) else list(layers)
    for path, adapter in _core.lora_adapters(weights, key, rank, alpha, names):
        nodes[path] = LoraDense(nodes[path].weight, nodes[path].bias, LowRank(*adapter))
    adapted: Model = tree.unflatten(structure, nodes.values())
    return adapted


def merge_lora(model: Model) -> Model:
    """`model` with each adapter added to its layer's weight."""
    merged: Model = tree.map(
        lambda node: node.merged() if isinstance(node, LoraDense) else node, model, is_leaf=_is_dense
    )
    return merged
