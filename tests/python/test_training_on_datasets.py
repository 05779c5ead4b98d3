"""A Trainer whose batches come from a Dataset, alone and in jobs."""

import json
import struct
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shoal
from shoal import data, tree

SUMMING = """
    import os, signal, sys, threading
    import numpy as np
    import shoal
    from shoal import data

    def fit(batches, **options):
        # With a rate of 1, each step takes the sum of its batch off the weight.
        loss = lambda w, x: (w * x).sum()
        shoal.Trainer(0.0, loss, shoal.optim.sgd(1.0), batches, out="run", **options).fit()
"""


def summed(tmp_path):
    return -shoal.load_run(tmp_path / "run", 0.0).item()


def write_tfrecords(path, images, labels):
    def crc(content):
        value = 0xFFFFFFFF
        for byte in content:
            value ^= byte
            for _ in range(8):
                value = value >> 1 ^ 0x82F63B78 * (value & 1)
        value ^= 0xFFFFFFFF
        return struct.pack("<I", ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def field(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    with path.open("wb") as file:
        for image, label in zip(images, labels, strict=True):
            features = [
                (b"image", field(1, field(1, image.tobytes()))),
                (b"label", field(3, field(1, bytes([label])))),
            ]
            record = field(
                1, b"".join(field(1, field(1, name) + field(2, value)) for name, value in features)
            )
            length = struct.pack("<Q", len(record))
            file.write(length + crc(length) + record + crc(record))


CNN = """
    import os, signal, sys
    import shoal
    from shoal import data

    def decode(records):
        example = data.parse_example(records, {"image": data.Feature(bytes), "label": data.Feature("int64")})
        return data.decode_raw(example["image"]).reshape(-1, 8, 8, 1), example["label"]

    model, _ = shoal.models.load("first")
    loss = lambda model, x, y, pass_: shoal.nn.cross_entropy(model(x, pass_), y)
    batches = data.read_tfrecords("*.tfrecord").shuffle(40, seed=1).batch(24).map(decode).prefetch(2)
    mesh = shoal.Mesh(zero="optimizer") if sys.argv[2:] else None
    trainer = shoal.Trainer(model, loss, shoal.optim.adam(0.01), batches, shards=6, epochs=4, out=sys.argv[1],
                            mesh=mesh, checkpoint_every=4, devices=shoal.devices()[:1])
    if shoal.process_count() > 1 and shoal.process_index() == 0 and not os.path.exists("killed"):
        open("killed", "w").close()
        trainer.on_step(lambda report: report.step == 7 and os.kill(os.getpid(), signal.SIGKILL))
    trainer.fit(validation=batches)
"""


def test_a_cnn_trains_from_tfrecords_on_three_workers_through_a_kill_to_the_bits_of_one(
    run, script, tmp_path
):
    labels = np.arange(100) % 4
    images = np.random.default_rng(0).integers(0, 64, (100, 8, 8), np.uint8)
    images[np.arange(100), labels] += 190
    for part in range(2):
        write_tfrecords(tmp_path / f"{part}.tfrecord", images[part::2], labels[part::2])
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    shoal.tasks.train(
        "cnn", data=tmp_path / "a.npz", width=4, hidden=16, dropout=0.1, steps=1, out=tmp_path / "first"
    )
    run(*script(CNN), "alone")
    run("shoal", "launch", "-n", "3", "--", *script(CNN), "job")
    summary = json.loads((tmp_path / "job/summary.json").read_text())
    assert [summary[key] for key in ("recoveries", "steps", "examples", "val_accuracy")] == [1, 20, 400, 1]
    assert (tmp_path / "job/model.safetensors").read_bytes() == (
        tmp_path / "alone/model.safetensors"
    ).read_bytes()

    # A mesh goes back to its checkpoint, whose position only the worker with the folder has.
    run("shoal", "launch", "-n", "2", "--restarts", "1", "--", *script(CNN), "mesh", "zero")
    assert json.loads((tmp_path / "mesh/summary.json").read_text())["examples"] == 400
    tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4),
        shoal.load_run(tmp_path / "mesh"),
        shoal.load_run(tmp_path / "alone"),
    )


def test_workers_share_a_queue_with_each_element_used_once(run, script, tmp_path):
    source = f"""{SUMMING}
    shoal.distributed.initialize()
    queue = data.RandomShuffleQueue(4, 0, seed=os.getpid())

    def feed(numbers):
        queue.enqueue_many(numbers)
        queue.close()

    threading.Thread(target=feed, args=[np.split(np.arange(50.0), [11])[shoal.process_index()]]).start()
    fit(data.Dataset.from_queue(queue).batch(8), shards=2)
    """
    run("shoal", "launch", "-n", "2", "--", *script(source))
    assert summed(tmp_path) == 1225


@pytest.mark.parametrize("last", [3, 10])
def test_one_worker_stops_a_job_on_a_dataset_and_the_next_fit_misses_nothing(last, run, script, tmp_path):
    source = f"""{SUMMING}
    batches = data.Dataset.from_tensor_slices(np.arange(40.0)).batch(4)
    loss = lambda w, x: (w * x).sum()
    trainer = shoal.Trainer(0.0, loss, shoal.optim.sgd(1.0), batches, shards=2, out="run")
    if shoal.process_index() == 1:
        trainer.on_step(lambda report: report.step == {last} and trainer.stop())
    assert trainer.fit().steps == {last}
    assert trainer.fit().steps == 10
    """
    run("shoal", "launch", "-n", "2", "--", *script(source))
    assert summed(tmp_path) == sum(range(40))


def test_a_new_run_loses_nothing_of_a_queue():
    queue = data.FIFOQueue(100)
    queue.enqueue_many(np.arange(50.0))
    queue.close()
    batches = data.Dataset.from_queue(queue).batch(4).prefetch(2)
    trainer = shoal.Trainer(0.0, lambda w, x: (w * x).sum(), shoal.optim.sgd(1.0), batches)
    assert trainer.fit(steps=3).examples == 12
    assert trainer.fit(epochs=1, log_every=7).history[-1]["examples"] == 38
    assert trainer.model == -1225


def test_a_resume_does_not_repeat_an_error_that_was_read_ahead(tmp_path):
    def trainer(broken):
        batches = data.Dataset.range(9).map(lambda n: 1 / 0 if n == broken else n).batch(1).prefetch(3)
        options = {"out": tmp_path / "run", "resume": True, "checkpoint_every": 1}
        return shoal.Trainer(0.0, lambda w, x: (w * x).sum(), shoal.optim.sgd(1.0), batches, **options)

    with pytest.raises(ZeroDivisionError):
        trainer(broken=6).fit()
    assert trainer(broken=-1).fit().steps == 9
    assert summed(tmp_path) == 36


@pytest.mark.parametrize(("strategy", "launch"), [("local", []), ("ps-sync", ["--ps", "1"])])
def test_other_strategies_use_each_element_once(strategy, launch, run, script, tmp_path):
    source = f"""{SUMMING}
    batches = data.Dataset.from_tensor_slices(np.arange(50.0)).batch(10)
    fit(batches, steps=10, strategy="{strategy}", local_steps=3, snapshot_every=3, checkpoint_every=6)
    """
    run("shoal", "launch", "-n", "2", *launch, "--", *script(source))
    assert summed(tmp_path) == 2 * sum(range(50))


def test_workers_whose_generators_differ_stop(script, tmp_path):
    source = f"""{SUMMING}
    fit(data.Dataset.from_generator(lambda: (np.full(4, 1.0 * i * os.getpid()) for i in range(9))), shards=2)
    """
    done = subprocess.run(
        ["shoal", "launch", "-n", "2", "--", *script(source)],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode != 0 and "datasets differ in the batch of step 2" in done.stderr


def test_ctrl_c_saves_while_a_generator_blocks_and_the_resume_is_exact(run, script, tmp_path):
    source = f"""{SUMMING}
    def numbers():
        for i in range(9):
            if i == 5 and sys.argv[1:]:
                os.kill(os.getpid(), signal.SIGINT)
                threading.Event().wait()
            yield np.full(2, 1.0 * i)

    try:
        fit(data.Dataset.from_generator(numbers), resume=True)
    except KeyboardInterrupt:
        print(os.listdir("run/checkpoints"))
    """
    assert "step-000000005" in run(*script(source), "block")
    run(*script(source))
    assert summed(tmp_path) == 72


def test_batches_may_differ_in_shape_and_a_new_run_starts_the_dataset_again():
    def rows():
        return ({"x": np.arange(length, dtype=np.float32)} for length in range(1, 9))

    batches = data.Dataset.from_generator(rows).padded_batch(3)
    trainer = shoal.Trainer(0.0, lambda w, batch: (w * batch["x"]).sum(), shoal.optim.sgd(1.0), batches)
    assert trainer.fit().examples == 8
    assert trainer.fit(epochs=2).steps == 6
    assert trainer.model == -3 * 84
    with pytest.raises(shoal.InvalidArgument, match="pad all batches to one shape"):
        trainer.evaluate(batches)
    doubled = trainer.predict(lambda _, x: 2 * x, data.Dataset.range(5).batch(2))
    assert_array_equal(doubled, [0, 2, 4, 6, 8])
