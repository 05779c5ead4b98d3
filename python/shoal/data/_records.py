"""Files of records. Each reader takes a shell pattern, gives bytes, and reads gzip too."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoal import _core
from shoal._convert import DTypeLike, engine_dtype, operand
from shoal._core import Array
from shoal.data._dataset import Dataset
from shoal.data._elements import from_value, leaf_type, to_bytes, to_value

Pattern = str | os.PathLike[str]


def read_lines(pattern: Pattern, skip_header_lines: int = 0) -> Dataset:
    """Lines, without their ends."""
    return Dataset(_core.text_lines(os.fspath(pattern), skip_header_lines))


def read_csv_records(pattern: Pattern, header: bool = True, separator: str = ",") -> Dataset:
    """Rows for `decode_csv`, where a quoted cell may hold line ends."""
    return Dataset(_core.csv_records(os.fspath(pattern), header, separator))


def read_fixed_length_records(
    pattern: Pattern, record_bytes: int, header_bytes: int = 0, footer_bytes: int = 0
) -> Dataset:
    """Records for `decode_raw`."""
    return Dataset(_core.fixed_length_records(os.fspath(pattern), record_bytes, header_bytes, footer_bytes))


def read_tfrecords(pattern: Pattern) -> Dataset:
    """Records for `parse_example`, with their checksums verified."""
    return Dataset(_core.tfrecords(os.fspath(pattern)))


def decode_csv(
    records: Any,
    record_defaults: Sequence[Any],
    field_delim: str = ",",
    use_quote_delim: bool = True,
    na_value: str = "",
    select_cols: Sequence[int] = (),
) -> tuple[Any, ...]:
    """One array for each column. Decoding a batch of records is far faster than one at a time.

    A default fills empty cells and gives the type. A dtype or `bytes` in its place requires a cell.
    """
    columns: list[tuple[_core.DType | None, Array | _core.Bytes | None]] = []
    for default in record_defaults:
        if isinstance(default, bytes | str | int | float) or (
            hasattr(default, "item") and not callable(default)
        ):
            value = to_value(default)
            columns.append((_core.dtype_of(value) if isinstance(value, Array) else None, value))
        else:
            columns.append((leaf_type(default), None))
    values = _core.decode_csv(to_bytes(records), columns, field_delim, use_quote_delim, na_value, select_cols)
    return tuple(from_value(value) for value in values)


def decode_raw(records: Any, dtype: DTypeLike = "uint8") -> Array:
    """The bytes of equally long records as little-endian numbers, along a new last axis."""
    return _core.decode_raw(to_bytes(records), engine_dtype(dtype))


def decode_image(content: Any, channels: int = 0) -> Array:
    """A PNG, JPEG, WebP, BMP, TIFF or GIF file's bytes as upright uint8 [height, width, channels].

    `channels` is 1 for grey, 3 for colour, or 0 for whichever the file has.
    """
    return _core.decode_image(to_bytes(content), channels)


def resize_image(image: Any, height: int, width: int) -> Array:
    """Stretches such an image, with a filter that does not alias."""
    return _core.resize_image(operand(image), height, width)


class Feature(NamedTuple):
    """float32, int64 or `bytes`. A first extent of -1 takes lists of any length, which `default` pads."""

    dtype: DTypeLike
    shape: Sequence[int] = ()
    default: Any = None


def parse_example(records: Any, features: Mapping[str, Feature]) -> dict[str, Any]:
    """The named features of tf.train.Example records, each with the shape of `records` and then its own."""
    wanted = {
        name: (leaf_type(dtype), shape, None if default is None else to_value(default))
        for name, (dtype, shape, default) in features.items()
    }
    element = _core.parse_example(to_bytes(records), wanted)
    return {
        name: from_value(value) for name, value in zip(element.paths() or (), element.values(), strict=True)
    }
