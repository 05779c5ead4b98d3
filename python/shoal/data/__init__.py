"""Sources for the Trainer, and input pipelines and queues with the names of TensorFlow's."""

from shoal.data._dataset import Dataset, Iterator
from shoal.data._queues import FIFOQueue, PaddingFIFOQueue, Queue, RandomShuffleQueue
from shoal.data._records import (
    Feature,
    decode_csv,
    decode_image,
    decode_raw,
    parse_example,
    read_csv_records,
    read_fixed_length_records,
    read_lines,
    read_tfrecords,
    resize_image,
)
from shoal.data._source import Source, from_arrays, from_dataset

__all__ = [
    "Dataset", "FIFOQueue", "Feature", "Iterator", "PaddingFIFOQueue", "Queue", "RandomShuffleQueue",
    "Source", "decode_csv", "decode_image", "decode_raw", "from_arrays", "from_dataset", "parse_example",
    "read_csv_records", "read_fixed_length_records", "read_lines", "read_tfrecords", "resize_image",
]  # fmt: skip
