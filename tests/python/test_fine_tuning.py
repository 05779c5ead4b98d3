"""LoRA, chats and ResNets through the command. tests/torch compares them with their own libraries."""

import http.client
import json
import shutil
import tomllib
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import shoal
from shoal import nn, tasks
from shoal.errors import InvalidArgument

ANSWERS = {"fish?": "swim", "bird?": "fly", "a frog, or a toad?": "hop"}


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_lines(file, examples):
    file.write_text("".join(json.dumps(example) + "\n" for example in examples))
    return file


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A llama that has learnt ANSWERS, as a folder of transformers with weights in 16 bits."""
    folder = tmp_path_factory.mktemp("llama")
    data = write_lines(folder / "chats.jsonl", [{"messages": chat(*pair)} for pair in ANSWERS.items()] * 10)
    tasks.train(
        "llama",
        data=data,
        layers=2,
        width=32,
        heads=4,
        kv_heads=2,
        context=120,
        steps=300,
        lr=0.01,
        out=folder / "run",
    )
    tasks.export(folder / "run", out=folder / "base")
    weights = shoal.load_weights(folder / "base/model.safetensors")
    shoal.save_weights(
        folder / "base/model.safetensors", shoal.tree.map(lambda x: x.astype(shoal.numpy.bfloat16), weights)
    )
    return folder / "base"


@pytest.fixture
def tune(trained, tmp_path, run):
    """Gives each question another's answer."""
    shutil.copytree(trained, tmp_path / "base")
    swapped = zip(ANSWERS, ["fly", "hop", "swim"], strict=True)
    write_lines(tmp_path / "swapped.jsonl", [{"messages": chat(*pair)} for pair in swapped] * 10)

    def train(*flags, launch=()):
        return run(
            *launch, "shoal", "train", "--init=base", "--data=swapped.jsonl", "--lora=4", "--lr=0.01", *flags
        )

    return train


def test_adapters_learn_new_answers_and_are_all_that_the_run_stores(tune, run, tmp_path):
    tune("--out=run", "--lora-layers=all", "--steps=150")
    assert run("shoal", "generate", "base", "--chat", "--prompt=fish?", "--temperature=0") == "swim\n"
    assert run("shoal", "generate", "run", "--chat", "--prompt=fish?", "--temperature=0") == "fly\n"
    for file in (tmp_path / "run").rglob("*.safetensors"):
        assert [
            name for name in shoal.load_weights(file) if ".lora." not in name and not name.endswith("count")
        ] == []
    # A run that goes on from these adapters needs their base, and not their run.
    run("shoal", "train", "--init=run", "--data=swapped.jsonl", "--steps=1", "--lr=0", "--out=further")
    shutil.rmtree(tmp_path / "run")
    assert (
        run("shoal", "generate", "further", "--chat", "--prompt=fish?", "--temperature=0", "--stop=y")
        == "fl\n"
    )


def test_a_resume_and_three_workers_give_the_same_adapters(tune, run, tmp_path):
    tune("--out=whole", "--steps=12", "--checkpoint-every=6", "--patience=5", "--eval-every=3")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for name in ("model.safetensors", "summary.json", "checkpoints/step-000000012.safetensors"):
        (tmp_path / "resumed" / name).unlink()
    run("shoal", "train", "--out=resumed", "--resume", "--devices=1")
    tune("--out=job", "--steps=12", "--patience=5", "--eval-every=3", launch=("shoal", "launch", "-n3", "--"))
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed", "job")})
        == 1
    )


@pytest.mark.parametrize(
    "flags",
    [["--mesh=tensor=2"], ["--mesh=pipe=2,data=2"], ["--mesh=data=2", "--zero=parameters"], ["--remat"]],
)
def test_adapters_train_on_every_mesh(flags, tune, run, tmp_path):
    tune("--out=plain", "--steps=6", "--final-lr-fraction=1")
    tune("--out=split", "--steps=3", "--final-lr-fraction=1", *flags)
    run("shoal", "train", "--out=split", "--resume", "--steps=6")
    split, plain = (shoal.load_weights(tmp_path / name / "model.safetensors") for name in ("split", "plain"))
    shoal.tree.map(lambda a, b: assert_allclose(a, b, atol=2e-3), split, plain)


def test_local_steps_store_no_base_either_and_resume(tune, run, tmp_path):
    flags = ["--strategy=local", "--local-steps=2", "--final-lr-fraction=1"]
    tune("--out=whole", "--steps=6", *flags)
    tune("--out=parts", "--steps=4", *flags)
    run("shoal", "train", "--out=parts", "--resume", "--steps=6")
    assert (tmp_path / "whole/model.safetensors").read_bytes() == (
        tmp_path / "parts/model.safetensors"
    ).read_bytes()
    stored = shoal.load_weights(tmp_path / "parts/checkpoints/step-000000006.safetensors")
    assert all(4 in x.shape or x.ndim == 0 for x in stored.values())


def test_adapters_never_replace_their_base(trained, tmp_path):
    base = shutil.copytree(trained.with_name("run"), tmp_path / "run")
    with pytest.raises(InvalidArgument, match="have to stay"):
        tasks.train(init=base, data=trained.with_name("chats.jsonl"), lora=2, out=base, overwrite=True)


def test_a_long_text_is_held_out_whole_however_it_is_cut(trained, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "a fish " * (3 + number)} for number in range(10)])
    scores = tasks.train(init=trained, data=data, context=100, steps=1, lr=0, out=tmp_path / "whole")
    tasks.train(init=trained, data=data, context=8, steps=1, lr=0, out=tmp_path / "cut")
    assert tasks.evaluate(tmp_path / "cut", data=data)["loss"] == pytest.approx(scores["val_loss"])
    # Weights that had trained on any of the last text would leave nothing of it to validate.
    assert tasks.train(init=tmp_path / "cut", data=data, context=8, steps=1, out=tmp_path / "on")[
        "val_baseline_accuracy"
    ] == pytest.approx(scores["val_baseline_accuracy"])


def test_the_folders_settings_of_generation_are_honoured_or_refused(trained, tmp_path):
    file = shutil.copytree(trained, tmp_path / "base") / "generation_config.json"
    file.write_text(
        json.dumps(
            {"temperature": 50.0, "top_k": 1, "stop_strings": ["im"], "num_beams": 1, "typical_p": 1.0}
        )
    )
    assert tasks.generate(tmp_path / "base", chat=True, prompt="fish?") == "sw"
    file.write_text(json.dumps({"num_beams": 4}))
    with pytest.raises(InvalidArgument, match="num_beams is 4"):
        tasks.generate(tmp_path / "base")


def test_a_run_says_when_its_base_has_moved_or_changed(tune, run, tmp_path):
    tune("--out=run", "--steps=2")
    (tmp_path / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(InvalidArgument, match="base, which has moved or is gone"):
        tasks.generate(tmp_path / "run")
    run("shoal", "train", "--out=run", "--resume", "--steps=3", "--base=elsewhere")
    assert tasks.generate(tmp_path / "run", chat=True, prompt="fish?", length=1)
    weights = shoal.load_weights(tmp_path / "elsewhere/model.safetensors")
    shoal.save_weights(
        tmp_path / "elsewhere/model.safetensors",
        weights | {"model.norm.weight": 2 * weights["model.norm.weight"]},
    )
    for task in (
        lambda: tasks.generate(tmp_path / "run"),
        lambda: tasks.train(out=tmp_path / "run", resume=True, steps=4),
    ):
        with pytest.raises(InvalidArgument, match="elsewhere, which has changed"):
            task()


def test_weights_that_train_are_f32_and_frozen_ones_keep_their_16_bits(trained, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"text": "a fish"}] * 10)
    tasks.train(init=trained, data=data, frozen="embed_tokens", steps=1, out=tmp_path / "run")
    weights = shoal.load_weights(tmp_path / "run/model.safetensors")
    assert [name for name, x in weights.items() if x.dtype != np.float32] == ["model.embed_tokens.table"]
    assert {str(x.dtype) for x in shoal.tree.leaves(shoal.models.load(tmp_path / "run")[0])} == {"float32"}


def test_each_form_of_example_scores_only_what_the_model_is_to_say(trained, tmp_path):
    def scores(*examples):
        (tmp_path / "a.json").write_text(json.dumps(examples, indent=1))
        figures = tasks.evaluate(trained, data=tmp_path / "a.json")
        assert figures == tasks.evaluate(trained, data=write_lines(tmp_path / "a.jsonl", examples))
        return figures["characters"], figures["loss"]

    first, second = chat("fish?", "swim"), chat("bird?", "fly")
    # Each answer has its end token too.
    assert scores({"messages": first})[0] == 5
    assert scores({"instruction": "fish?", "input": "", "output": "swim"}) == scores({"messages": first})
    assert scores({"messages": [*first, *second, second[0]]})[0] == 9
    assert scores({"prompt": [*first, second[0]], "completion": second[1:]})[0] == 4
    assert scores({"prompt": "fish?", "completion": "swim"}, {"text": "fly" * 100})[0] == 5 + 301


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"text": "a"},\n{"text": "a"}', "a.json:2: the array does not end"),
        ('[{"text": "a"}\n{"text": "a"}]', "a.json:2: a comma is missing"),
        ('{"messages": [{"role": "tool", "content": "a"}]}', 'the role "tool"'),
        ('{"messages": [{"role": "user", "content": "a"}]}', "nothing to predict"),
        ('{"messages": [{"role": "assistant", "content": "", "tool_calls": [1]}]}', "tool_calls"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "message 1 has no text"),
        ('{"question": "a"}', "this is no example"),
        ('{"system": "a", "prompt": "a", "completion": "a"}', 'no place for its "system"'),
    ],
)
def test_what_would_be_lost_is_refused(text, cause, trained, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InvalidArgument, match=cause):
        tasks.evaluate(trained, data=tmp_path / "a.json")


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rope_scaling": {"rope_type": "yarn"}},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"quantization_config": {"bits": 4}},
        {"model_type": "gemma"},
        {"is_causal": False},
        {"rope_theta": 0},
        {"layer_types": ["chunked_attention"]},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(change, trained, tmp_path):
    file = shutil.copytree(trained, tmp_path / "base") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InvalidArgument, match=next(iter(change))):
        tasks.generate(tmp_path / "base")


def test_a_chat_is_streamed_on_a_connection_that_stays_open(trained):
    with tasks.serve(trained, port=0) as server:
        connection = http.client.HTTPConnection(server.url.split("/")[2])

        def post(route, body):
            connection.request("POST", route, json.dumps(body))
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

        request = {"messages": chat("fish?", "")[:1], "temperature": 0}
        *events, last = (
            post("/v1/chat/completions", request | {"stream": True})[1]
            .removeprefix("data: ")
            .split("\n\ndata: ")
        )
        assert [json.loads(event)["choices"][0]["delta"].get("content") for event in events] == [
            *"swim",
            None,
        ]
        assert last == "[DONE]\n\n"
        whole = json.loads(post("/v1/chat/completions", request | {"max_tokens": 2})[1])
        assert (whole["choices"][0]["message"]["content"], whole["choices"][0]["finish_reason"]) == (
            "sw",
            "length",
        )
        for route in ("/v1/completions", "/v1/models/model:generate"):
            status, body = post(route, {"prompt": "a" * 121})
            assert (status, "context is 120" in body) == (400, True)
        connection.close()


def test_nan_is_a_missing_value_to_serve(served, tmp_path):
    (tmp_path / "a.csv").write_text(
        "x,kind,y\n" + "".join(f"{i if i % 5 else ''},NaN {i % 2},{i % 7}.5\n" for i in range(40))
    )
    tasks.train("mlp", data=tmp_path / "a.csv", target="y", hidden=4, steps=2, out=tmp_path / "run")
    rows = [{"x": x, "kind": "NaN 1"} for x in (float("nan"), None, 3)]
    first, second, third = served("run", {"instances": rows})["predictions"]
    assert first == second != third


def test_adapters_train_in_a_model_of_ones_own(tmp_path):
    @dataclass
    class Model:
        attention: nn.MultiHeadAttention
        head: nn.Dense

        def __call__(self, x):
            return self.head(self.attention(x))

    key = shoal.random.key(0)
    plain = Model(nn.MultiHeadAttention.init(key, 4, 2), nn.Dense.init(key, 4, 1))
    x = np.random.default_rng(0).normal(size=(32, 3, 4)).astype(np.float32)

    def loss(model, x):
        return ((model(x) - 1) ** 2).mean()

    def fitted(model, steps):
        adapted = nn.add_lora(model, key, 2, layers=["qkv", "head"])
        trainer = shoal.Trainer(adapted, loss, shoal.optim.adam(0.05), adapters_only=True)
        trainer.fit(x, steps=steps, out=tmp_path / "run", resume=True)
        return trainer.model

    tuned = fitted(plain, 40)
    assert loss(tuned, x) < loss(plain, x) - 0.05
    assert_allclose(nn.merge_lora(tuned)(x), tuned(x), atol=1e-5)
    assert sorted(shoal.load_weights(tmp_path / "run/model.safetensors")) == [
        "attention.qkv.lora.a",
        "attention.qkv.lora.b",
        "head.lora.a",
        "head.lora.b",
    ]
    with pytest.raises(InvalidArgument, match="checksum of the frozen weights"):
        fitted(shoal.tree.map(lambda leaf: 2 * leaf, plain), 50)


def test_a_resnet_learns_from_scratch_and_then_other_classes(tmp_path):
    random = np.random.default_rng(0)
    for folder, colours in {"first": ["red", "green"], "second": ["red", "green", "blue"]}.items():
        for channel, colour in enumerate(colours):
            (tmp_path / folder / colour).mkdir(parents=True)
            for number in range(20):
                pixels = random.integers(100, size=(16, 16, 3)) + 150 * (np.arange(3) == channel)
                Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / folder / colour / f"{number}.png")
    sizes = {"width": 8, "hidden": [8, 8, 8, 8], "lr": 0.01}
    assert (
        tasks.train("resnet18", data=tmp_path / "first", steps=60, batch=16, out=tmp_path / "a", **sizes)[
            "val_accuracy"
        ]
        == 1
    )
    assert tomllib.loads((tmp_path / "a/config.toml").read_text())["augment"] == ["crop", "flip"]
    for name, remat in {"b": False, "c": True}.items():
        scores = tasks.train(
            init=tmp_path / "a", data=tmp_path / "second", lr=0.01, remat=remat, out=tmp_path / name
        )
        assert scores["val_accuracy"] == 1
    assert (tmp_path / "b/model.safetensors").read_bytes() == (tmp_path / "c/model.safetensors").read_bytes()
    assert shoal.models.load(tmp_path / "b")[0].labels == ("blue", "green", "red")
