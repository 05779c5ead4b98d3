"""Between Python's trees and the engine's elements, whose leaves carry their structure in their paths.

Tuples and dicts nest. A NamedTuple or a dataclass becomes a dict, a list becomes one array, and text becomes
UTF-8 bytes. Several strings come out as a NumPy array of objects.
"""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal import _core
from shoal._convert import DTypeLike, engine_dtype
from shoal._core import Array, Bytes, Element
from shoal.numpy import asarray

Value = Array | Bytes
# A backslash makes the next character part of a dict's key, be it a dot or a first digit.
_SPECIAL = re.compile(r"[\\.]|^\d")
_STEP = re.compile(r"(?:^|\.)((?:\\.|[^\\.])*)", re.DOTALL)


def leaf_type(dtype: DTypeLike) -> _core.DType | None:
    """None for `bytes` and `str`."""
    return None if dtype is bytes or dtype is str else engine_dtype(dtype)


def _holds_text(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, bytes | str) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU")


def to_bytes(value: Any) -> Bytes:
    strings = np.asarray(value, dtype=object)
    if not all(isinstance(text, bytes | str) for text in strings.flat):
        raise TypeError(f"expected bytes or text, or an array of those, but got {value!r:.60}.")
    return _core.byte_strings(
        [text.encode() if isinstance(text, str) else bytes(text) for text in strings.flat], strings.shape
    )


def to_value(leaf: Any) -> Value:
    if _holds_text(leaf):
        return to_bytes(leaf)
    x = asarray(leaf)
    return x.astype(x.dtype) if x.weak_type else x


def from_value(value: Value) -> Any:
    if isinstance(value, Array):
        return value
    return np.array(value.strings(), dtype=object).reshape(value.shape) if value.shape else value.strings()[0]


def escape(key: str) -> str:
    if not isinstance(key, str) or not key:
        raise TypeError(f"the keys of an element have to be text that is not empty, unlike {key!r}.")
    return _SPECIAL.sub(r"\\\g<0>", key)


def _children(node: Any) -> list[tuple[str, Any]] | None:
    if dataclasses.is_dataclass(node):
        node = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif isinstance(node, tuple) and hasattr(node, "_asdict"):
        node = node._asdict()
    if isinstance(node, dict):
        return [(escape(key), node[key]) for key in sorted(node)]
    return [(str(index), child) for index, child in enumerate(node)] if isinstance(node, tuple) else None


def leaves_by_path(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if (children := _children(node)) is None:
        yield ".".join(path), node
    for step, child in children or ():
        yield from leaves_by_path(child, (*path, step))


def to_element(node: Any) -> Element:
    leaves = dict(leaves_by_path(node))
    values = [to_value(leaf) for leaf in leaves.values()]
    return Element(values) if "" in leaves else Element.named(list(leaves), values)


def _rebuilt(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if all(step.isdecimal() for step in node):
        return tuple(_rebuilt(child) for child in node.values())
    return {re.sub(r"\\(.)", r"\1", step, flags=re.DOTALL): _rebuilt(child) for step, child in node.items()}


def from_element(element: Element) -> Any:
    values = [from_value(value) for value in element.values()]
    if (paths := element.paths()) is None:
        return values[0] if len(values) == 1 else tuple(values)
    root: dict[str, Any] = {}
    for path, value in zip(paths, values, strict=True):
        *steps, last = _STEP.findall(path)
        node = root
        for step in steps:
            node = node.setdefault(step, {})
        node[last] = value
    return _rebuilt(root)
