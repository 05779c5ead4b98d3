"""Sources for the Trainer, and input pipelines and queues with the names of TensorFlow's."""

from shoal.data._dataset import Iterator, Dataset
from shoal.data._queues import Queue, FIFOQueue, PaddingFIFOQueue, RandomShuffleQueue
from shoal.data._records import (
    read_lines,
    read_csv_records,
    read_fixed_length_records,
    read_tfrecords,
    decode_csv,
    decode_raw,
    Feature,
    parse_example,
)
from shoal.data._source import Source, from_arrays


__all__ = [
    "Dataset", "FIFOQueue", "Feature", "Iterator", "PaddingFIFOQueue", "Queue", "RandomShuffleQueue",
    "Source", "decode_csv", "decode_raw", "from_arrays", "parse_example", "read_csv_records",
    "read_fixed_length_records", "read_lines", "read_tfrecords",
]  # fmt: skip
