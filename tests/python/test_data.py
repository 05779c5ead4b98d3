import threading
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import data, tree
from shoal.data import Dataset


def plain(elements):
    return tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, list(elements))


def test_elements_keep_their_structure():
    rows = Dataset.from_tensor_slices(({"a.b": np.arange(3), "name": ["x", "y", "ü"]}, np.eye(3)))
    mapped = rows.map(lambda fields, y: (fields, y.argmax()), 2).filter(lambda fields, y: y > 0).batch(2)
    assert plain(mapped) == [({"a.b": [1, 2], "name": [b"y", "ü".encode()]}, [1, 2])]
    assert plain(Dataset.zip(Dataset.range(5), rows.map(lambda fields, _: fields["name"])).take(1)) == [
        (0, b"x")
    ]


def test_datasets_of_datasets_and_padding():
    ramps = Dataset.range(1, 4).interleave(lambda n: Dataset.range(n), cycle_length=2, parallel=True)
    assert plain(ramps) == [0, 0, 1, 0, 1, 2]
    ragged = Dataset.from_generator(lambda: ([1] * n for n in (1, 3)))
    assert plain(ragged.padded_batch(2, [[None]], [-1])) == [[[1, -1, -1], [1, 1, 1]]]


def test_a_saved_position_gives_the_same_rest():
    rows = Dataset.range(40).shuffle(10, seed=3).map(lambda x: 2 * x, 2).prefetch(4)
    with rows.iterator() as iterator:
        seen = [next(iterator) for _ in range(15)]
        saved = iterator.save()
    assert plain([*seen, *rows.restore(saved)]) == plain(rows)


def test_an_exception_takes_the_place_of_its_element():
    iterator = iter(Dataset.range(3).map(lambda x: 6 // (int(x) - 1), 2).prefetch(2))
    assert next(iterator) == -6
    with pytest.raises(ZeroDivisionError):
        next(iterator)
    assert plain(iterator) == [6]


def test_files_of_records(tmp_path):
    (tmp_path / "a.csv").write_text('x,name\n1.5,"a,b"\n,c\n')
    rows = data.read_csv_records(tmp_path / "*.csv").batch(2).map(lambda r: data.decode_csv(r, [9.0, bytes]))
    assert plain(rows) == [([1.5, 9], [b"a,b", b"c"])]
    with pytest.raises(shoal.DataLoss, match="flipped_data"):
        list(data.read_tfrecords(Path(__file__).parents[1] / "reference/tfrecord/flipped_data.tfrecord"))


def test_a_queue_between_threads():
    queue = data.FIFOQueue(2)
    with pytest.raises(TimeoutError):
        queue.dequeue(timeout=0.01)
    producer = threading.Thread(target=lambda: (queue.enqueue_many({"n": np.arange(5)}), queue.close()))
    producer.start()
    assert plain([queue.dequeue_many(3, 60), queue.dequeue_up_to(3, 60)]) == [{"n": [0, 1, 2]}, {"n": [3, 4]}]
    producer.join()
    with pytest.raises(shoal.OutOfRange):
        queue.dequeue()


def test_a_python_function_feeds_a_trainer():
    source = data.Source.from_function(100, lambda indices: indices.astype(np.float32))
    assert shoal.evaluate(2.0, lambda w, x: w * x, source, batch_size=7).loss == pytest.approx(99)
