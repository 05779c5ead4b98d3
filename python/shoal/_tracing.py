"""What the transforms share: the engine sees flat lists of arrays, and the trees stay here."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from shoal import tree
from shoal._convert import flatten_arrays
from shoal._core import Array
from shoal.errors import InvalidArgument
from shoal.tree import PyTreeDef, Tree

MappedAxis = int | None


class Flattened:
    """`function` on the leaves of a tuple of arguments. Once called, it knows the structure of the result."""

    def __init__(self, function: Callable[..., Tree], arguments: PyTreeDef) -> None:
        self._function = function
        self._arguments = arguments
        self.result: PyTreeDef

    def __call__(self, leaves: Sequence[Array]) -> list[Array]:
        outputs, self.result = flatten_arrays(self._function(*self._arguments.unflatten(leaves)))
        return outputs


class Results:
    """Numbers the structures of results, so that the engine can keep one with each program."""

    def __init__(self) -> None:
        self._known: list[PyTreeDef] = []

    def flatten(self, result: Tree) -> tuple[list[Array], int]:
        leaves, structure = flatten_arrays(result)
        if structure not in self._known:
            self._known.append(structure)
        return leaves, self._known.index(structure)

    def unflatten(self, numbered: tuple[list[Array], int]) -> Tree:
        return self._known[numbered[1]].unflatten(numbered[0])


def check_same_structure(what: str, expected: PyTreeDef, found: PyTreeDef) -> None:
    if expected != found:
        raise InvalidArgument(f"{what} differ: {expected} and {found}. Give both one structure.")


def name_of_axis(name: Hashable) -> str:
    return "" if name is None else name if isinstance(name, str) else repr(name)


def axes_of_leaves(axes: Any, value: Tree) -> list[MappedAxis]:
    """`axes` is an axis or None, or a tree of those whose structure is the top of that of `value`."""
    own, structure = tree.flatten(axes, is_leaf=lambda axis: axis is None)
    if not all(axis is None or type(axis) is int for axis in own):
        raise TypeError(f"the axes {axes!r} have to be integers or None.")
    parts = structure.flatten_up_to(value)
    return [axis for axis, part in zip(own, parts, strict=True) for _ in tree.leaves(part)]


def axes_of_arguments(
    in_axes: Any, args: tuple[Tree, ...], kwargs: dict[str, Tree]
) -> list[list[MappedAxis]]:
    """For each argument, the axis of each leaf. Keyword arguments come last, and are mapped along axis 0."""
    if not isinstance(in_axes, tuple | list):
        in_axes = [in_axes] * len(args)
    if len(in_axes) != len(args):
        raise InvalidArgument(
            f"in_axes has {len(in_axes)} entries for {len(args)} positional arguments. "
            "Give one for each, or one for all."
        )
    return [axes_of_leaves(axes, arg) for axes, arg in zip((*in_axes, 0), (*args, kwargs), strict=True)]


def engine_arguments(axes: list[list[MappedAxis]]) -> tuple[list[int], list[MappedAxis], list[int]]:
    """The engine maps all leaves of an argument alike, so one with several axes counts as several.

    Gives the number of leaves of each, its axis, and the argument that it comes from.
    """
    counts, in_axes, origins = [], [], []
    for argument, own in enumerate(axes):
        for part in [[axis] for axis in own] if len(set(own)) > 1 else [own]:
            counts.append(len(part))
            in_axes.append(part[0] if part else None)
            origins.append(argument)
    return counts, in_axes, origins
