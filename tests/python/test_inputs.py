"""The commands on several files, on texts and on tables, from training to their answers."""

import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image

import shoal
from shoal import tasks

GPT = {"layers": 1, "heads": 2, "width": 32, "context": 32, "batch": 16, "lr": 0.01}
FISH = ["carp", "pike", "perch"]


def write_table(path, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_prompts(path, count, shift=0):
    lines = [{"prompt": f"Fish {i % 3}:", "completion": f" {FISH[(i + shift) % 3]}"} for i in range(count)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def write_part(kind, path, numbers):
    if kind == "csv":
        write_table(path, x=numbers % 7, y=numbers % 2)
    elif kind == "npz":
        np.savez(path, x=np.stack([numbers, numbers % 2], 1) / 9, y=numbers % 2)
    elif kind == "txt":
        path.write_text("".join(f"{number % 10}\n" for number in numbers))
    elif kind == "jsonl":
        write_prompts(path, len(numbers))
    else:
        for number in numbers:
            (path / str(number % 2)).mkdir(parents=True, exist_ok=True)
            Image.new("L", (4, 4), int(number)).save(path / str(number % 2) / f"{number}.png")


@pytest.mark.parametrize(
    ("kind", "model", "all_examples"),
    [
        ("csv", "linear --target y", "48 rows to train"),
        ("npz", "linear", "48 examples"),
        ("images", "linear", "48 images"),
        ("txt", "lstm --width 4 --context 4", "120 characters"),
        ("jsonl", "lstm --width 4", "60 examples"),
    ],
)
def test_a_repeated_flag_a_folder_and_a_pattern_give_all_files(kind, model, all_examples, run, tmp_path):
    (tmp_path / "a,b").mkdir()
    for part in range(2):
        write_part(kind, tmp_path / f"a,b/{part}.{kind}", np.arange(30) + 30 * part)
    ways = [
        f"--data a,b/0.{kind} --data a,b/1.{kind}",
        f"--data a,b/*.{kind}",
        *["--data a,b"] * (kind != "images"),
    ]
    for number, data in enumerate(ways):
        command = f"shoal train {data} {model} --steps 2 --out {number}".split()
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0 and all_examples in done.stderr, done.stderr
    run("shoal", "train", "--config", "0/config.toml", "--out", "again")
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_a_model_of_characters_stops_after_a_completion_and_other_files_are_scored_whole(tmp_path):
    prompts, other = write_prompts(tmp_path / "a.jsonl", 30), write_prompts(tmp_path / "b.jsonl", 21, shift=1)
    (tmp_path / "text.txt").write_text("Fish 0: 1: 2: carp pike perch\n" * 10)
    tasks.train("gpt", data=prompts, out=tmp_path / "fresh", steps=60, **GPT)
    tasks.train("gpt", data=tmp_path / "text.txt", out=tmp_path / "base", steps=2, **GPT)
    tasks.train("gpt", init=tmp_path / "base", data=prompts, out=tmp_path / "tuned", steps=60, lr=0.01)
    for name in ("fresh", "tuned"):
        assert tasks.generate(tmp_path / name, prompt="Fish 2:", temperature=0) == " perch"
    # Three completions have 16 characters and three end tokens.
    assert tasks.evaluate(tmp_path / "fresh", data=other)["characters"] == 7 * 19
    assert tasks.evaluate(tmp_path / "fresh", data=prompts)["characters"] == 19

    (tmp_path / "other.txt").write_text("pike perch\n" * 10)
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    assert tasks.evaluate(tmp_path / "base", data=tmp_path / "other.txt")["characters"] == 109
    assert tasks.evaluate(tmp_path / "base", data=tmp_path / "moved.txt")["characters"] == 30


def test_ten_times_the_text_takes_the_same_memory(tmp_path):
    def peak_kib(megabytes):
        with (tmp_path / "text.txt").open("w") as text:
            text.writelines("a shoal swims here.\n" * 50_000 for _ in range(megabytes))
        command = (
            f"shoal train lstm --width 4 --data text.txt --val-data short.txt --steps 1 --out {megabytes}"
        )
        with subprocess.Popen(command.split(), cwd=tmp_path) as process:
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss

    (tmp_path / "short.txt").write_text("a shoal")
    assert peak_kib(60) < peak_kib(6) + 8192


def test_a_tables_markers_and_notation_reach_eval_predict_and_serve(tmp_path, served):
    random = np.random.default_rng(0)
    temp = random.uniform(5, 25, 80).round(1)
    rows = [
        f"{-999 if i % 8 == 0 else t};{13 + i % 9}.03.2023;{1_700_000_000 + 20 * t}"
        for i, t in enumerate(temp)
    ]
    (tmp_path / "a.csv").write_text(
        "\n".join(["temp;day;when", *rows]).replace(".", ",").replace(",03,", "/03/")
    )
    scores = tasks.train(
        "mlp", data=tmp_path / "a.csv", target="when", missing=-999, hidden=16, out=tmp_path / "run"
    )
    assert tasks.evaluate(tmp_path / "run", data=tmp_path / "a.csv")["rmse"] == pytest.approx(
        scores["val_rmse"]
    )
    write_table(
        tmp_path / "new.csv", temp=[-999.0, "", "12.1250"], day=["04/03/2023", "2023-03-04", "04/03/2023"]
    )
    expected = tasks.predict(tmp_path / "run", data=tmp_path / "new.csv")["prediction"]
    assert expected[0] == expected[1] != expected[2]
    printed = subprocess.check_output(
        ["shoal", "predict", "run", "--data", "new.csv"], cwd=tmp_path, text=True
    )
    assert [float(line) for line in printed.split()[1:]] == pytest.approx(expected, abs=1e-3)
    rows = [{"temp": cell, "day": "04/03/2023"} for cell in (-999, None, 12.125, "12,125")]
    answers = np.ravel(served("run", {"instances": rows})["predictions"])
    assert answers == pytest.approx([*expected, expected[2]], abs=1e-3)
    (warning,) = served("run", {"instances": [{"temp": 1200, "day": "2023-03-15"}]})["warnings"]
    assert warning.startswith('row 0: "1200" in column "temp" is far outside')


def test_many_categories_are_learnt_through_an_embedding_alone_and_in_an_ensemble(tmp_path):
    random = np.random.default_rng(0)
    shop = random.integers(0, 1000, 12_000)
    data = write_table(
        tmp_path / "a.csv",
        shop_id=shop,
        x=random.normal(size=shop.size).round(2),
        y=random.integers(0, 2, 1000)[shop],
    )
    runs = [tmp_path / "first", tmp_path / "second"]
    for seed, out in enumerate(runs):
        assert (
            tasks.train("mlp", data=data, target="y", hidden=16, epochs=4, lr=0.01, seed=seed, out=out)[
                "val_auc"
            ]
            > 0.99
        )
    assert tasks.evaluate(runs, data=data, whole=True)["auc"] > 0.99
    model, preparation = shoal.models.load(runs[0])
    assert model.model["embeddings.0.table"].shape == (1002, 8)
    assert np.isfinite(model(preparation.features([{"shop_id": 5000, "x": 0}]))).all()
