"""What a release has stored still opens. tests/flow runs the graphs."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shoal

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def copy(tmp_path):
    shutil.copytree(HERE, tmp_path, dirs_exist_ok=True)


def test_a_run_predicts_what_it_did(run):
    now = run("shoal", "predict", "run-1", "--data", "table.csv")
    rows, expected = (
        list(csv.DictReader(io.StringIO(text))) for text in (now, (HERE / "predictions.csv").read_text())
    )
    assert len(expected) == 60
    for row, old in zip(rows, expected, strict=True):
        assert row["prediction"] == old["prediction"]
        assert float(row["probability"]) == pytest.approx(float(old["probability"]), abs=1e-4)


def test_a_checkpoint_resumes_to_the_same_weights(run, tmp_path):
    for name in ("model.safetensors", "summary.json", "checkpoints/step-000000020.safetensors"):
        (tmp_path / "run-1" / name).unlink()
    run("shoal", "train", "--out", "run-1", "--resume")
    # Another processor may round differently.
    now, then = (shoal.load_weights(folder / "run-1/model.safetensors") for folder in (tmp_path, HERE))
    shoal.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), now, then)
    lines = (tmp_path / "run-1/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 21))


def test_a_cnn_resumes_to_the_same_weights(run, tmp_path):
    for name in ("model.safetensors", "summary.json", "checkpoints/step-000000004.safetensors"):
        (tmp_path / "cnn-1" / name).unlink()
    run("shoal", "train", "--out", "cnn-1", "--resume")
    now, then = (shoal.load_weights(folder / "cnn-1/model.safetensors") for folder in (tmp_path, HERE))
    shoal.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), now, then)


def test_a_saved_model_predicts_what_it_did():
    predicted = shoal.tasks.predict(HERE / "saved-1", data=HERE / "saved-1-inputs.npz")
    assert predicted["prediction"] == ["a", "b"]
    # The softmax of relu([[3, 1], [-1, 2]] @ 2 * eye(2)) * mask, with a mask of ones.
    assert_allclose(predicted["probability"], [1 / (1 + np.exp(-4))] * 2, atol=1e-6)


def test_a_language_model_generates(run):
    text = run("shoal", "generate", "text-1", "--prompt", "a sh", "--temperature", "0", "--length", "20")
    assert text.startswith("a shoal swims über\n")


def test_a_sweep_has_nothing_left_to_do_and_gives_a_report(run, tmp_path):
    results = tmp_path / "sweep-1/results"
    written = {file: file.stat().st_mtime_ns for file in results.iterdir()}
    run("shoal", "sweep", "sweep.toml", "--out", "sweep-1")
    assert {file: file.stat().st_mtime_ns for file in results.iterdir()} == written
    assert (tmp_path / "sweep-1/leaderboard.csv").read_text().splitlines()[1].startswith("1,2,finished,20,")
    run("shoal", "report", "sweep-1", "run-1", "--out", "report.html")
    assert all(part in (tmp_path / "report.html").read_text() for part in ("Leaderboard", "<svg", "small"))


def test_an_iterator_goes_on():
    rows = shoal.data.Dataset.range(30).shuffle(8, seed=1).map(lambda x: 2 * x, 2).batch(3).prefetch(2)
    rest = [batch.tolist() for batch in rows.restore((HERE / "iterator-1.bin").read_bytes())]
    assert rest == [[36, 40, 28], [12, 20, 26], [42, 46, 48], [50, 0, 58], [52, 56, 54], [38, 32, 44]]


def test_a_checkpoint_without_its_frozen_weights_resumes(run, tmp_path):
    (tmp_path / "frozen-2/summary.json").unlink()
    (tmp_path / "frozen-2/checkpoints/step-000000020.safetensors").unlink()
    run("shoal", "train", "--out", "frozen-2", "--resume")
    now, then = (shoal.load_weights(folder / "frozen-2/model.safetensors") for folder in (tmp_path, HERE))
    shoal.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), now, then)


def test_a_table_with_an_embedding_and_what_it_remembers_predicts_what_it_did(run):
    now = run("shoal", "predict", "table-2", "--data", "table-2.csv").split()
    then = (HERE / "table-2-predictions.csv").read_text().split()
    assert len(then) == 7
    assert_allclose(np.array(now[1:], float), np.array(then[1:], float), atol=1e-3)


def test_a_model_of_characters_ends_its_completion(run):
    text = run("shoal", "generate", "completions-2", "--prompt", "fish?", "--temperature", "0")
    assert text == "fish? swim\n"


def test_a_checkpoint_goes_on_where_its_dataset_stood(tmp_path):
    batches = shoal.data.Dataset.range(30).shuffle(8, seed=1).batch(3)
    shoal.Trainer(
        0.0, lambda w, x: (w * x).sum(), shoal.optim.sgd(1.0), batches, out=tmp_path / "stream-2", resume=True
    ).fit()
    # Each step takes the sum of its batch off the weight, and the checkpoint is that of step 4.
    assert shoal.load_run(tmp_path / "stream-2", 0.0).item() == -sum(range(30))
    assert json.loads((tmp_path / "stream-2/summary.json").read_text())["steps"] == 10


def test_adapters_find_their_base_and_resume(run, tmp_path):
    ask = ["--chat", "--prompt", "fish?", "--temperature", "0"]
    assert run("shoal", "generate", "llama-2", *ask) == "swim\n"
    assert run("shoal", "generate", "lora-2", *ask) == "fly\n"
    for name in ("summary.json", "model.safetensors", "checkpoints/step-000000200.safetensors"):
        (tmp_path / "lora-2" / name).unlink()
    run("shoal", "train", "--out", "lora-2", "--resume")
    now, then = (shoal.load_weights(folder / "lora-2/model.safetensors") for folder in (tmp_path, HERE))
    shoal.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-2), now, then)


def test_a_resnet_predicts_what_it_did(run):
    row = run("shoal", "predict", "resnet-2", "--data", "resnet-2.png").split()[1].split(",")
    assert row[1] == "red"
    assert float(row[2]) == pytest.approx(0.978472, abs=1e-4)
