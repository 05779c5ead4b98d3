"""The options of the Trainer on imported models: keys, devices, jobs, meshes, checkpoints and refusals."""

import json
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from importing import Llama, distance, examples, linen_problem, moved, sentences
from numpy.testing import assert_allclose, assert_array_equal

import shoal
from shoal.jax import Trainer, _primitives, arrays_of, with_arrays
from shoal.jax._layers import in_layers
from shoal.jax._lowering import lower
from shoal.jax._program import Context
from shoal.jax._splits import splits_by_path

ROWS = np.ones((64, 1), np.float32)


def squares(w, x):
    return ((x * w - 3) ** 2).mean()


def gradient_of(loss, shape, steps=1, **options):
    """Summed over the steps, and with the shards that it took."""
    trainer = Trainer(
        np.zeros(shape, np.float32), loss, optax.sgd(1.0), ROWS, batch_size=64, steps=steps, **options
    )
    trainer.fit()
    return -np.asarray(trainer.model), trainer.shards


def test_a_draw_for_the_whole_batch_has_the_bits_of_jax_for_the_step():
    key = jax.random.key(7)
    gradient, shards = gradient_of(
        lambda w, x, key: (x * w * jax.random.normal(key, (4,))).sum() / 64, 4, 2, key=key
    )
    assert shards > 1
    assert_allclose(
        gradient, sum(jax.random.normal(jax.random.fold_in(key, n), (4,)) for n in (0, 1)), rtol=1e-5
    )


def in_a_scan(key, rows):
    return jax.lax.scan(
        lambda _, own: (None, jax.random.uniform(own, (rows, 200))), None, jax.random.split(key)
    )[1][1]


DRAWS = {
    "rows first": lambda key, rows: jax.random.uniform(key, (rows, 200)),
    "rows last": lambda key, rows: jax.random.uniform(key, (200, rows)).T,
    "flattened": lambda key, rows: jax.random.uniform(key, (rows * 200,)).reshape(rows, 200),
    "split": lambda key, rows: jax.vmap(lambda own: jax.random.uniform(own, (200,)))(
        jax.random.split(key, rows)
    ),
    "in a scan": in_a_scan,
}


@pytest.mark.parametrize("name", DRAWS)
def test_examples_draw_independently_and_alike_for_any_shards(name):
    def loss(w, x, key):
        return (x * w * DRAWS[name](key, len(x))).sum()

    sums, shards = gradient_of(loss, 200)
    assert shards > 1
    assert_allclose(gradient_of(loss, 200, shards=16)[0], sums, rtol=1e-5)
    # Each is a sum of 64 uniform numbers. Two shards with the same ones would double the variance.
    assert abs(sums.mean() - 32) < 0.6
    assert abs(sums.var() / (64 / 12) - 1) < 0.3


def test_the_seed_changes_the_key_and_not_a_fixed_one():
    def shared(w, x, key):
        return (x * w * jax.random.uniform(key, (4,))).sum()

    assert (gradient_of(shared, 4)[0] != gradient_of(shared, 4, seed=1)[0]).all()
    fixed = jax.random.key(5)
    gradient, shards = gradient_of(
        lambda w, x, key: (x * w * jax.random.uniform(fixed, (len(x), 4))).sum(), 4
    )
    assert shards == 1
    assert_allclose(gradient, jax.random.uniform(fixed, (64, 4)).sum(0), rtol=1e-5)


@pytest.mark.parametrize("as_source", [False, True])
def test_the_batches_of_an_evaluation_draw_independently(as_source):
    def noise(w, x, key):
        return w * x * jax.random.normal(key, x.shape)

    ones = np.ones(300, np.float32)
    data = shoal.data.from_arrays(ones) if as_source else ones
    trainer = Trainer(1.0, noise, optax.sgd(0.0))
    trainer.fit(ones, steps=1, validation=data)
    drawn = np.asarray(trainer.predict(noise, data))
    assert len(set(drawn)) == len(drawn)
    assert abs(drawn.std() - 1) < 0.15
    assert_array_equal(trainer.predict(noise, ones[:7]), drawn[:7])
    assert_allclose(trainer.evaluate(data).loss, drawn.mean(), atol=1e-6)


def test_a_new_run_and_an_evaluation_see_what_the_functions_close_over():
    now = {"target": 1.0, "rate": 0.5}
    trainer = Trainer(
        0.0, lambda w, x: ((x * w - now["target"]) ** 2).mean(), optax.sgd(lambda _: now["rate"])
    )
    trainer.fit(ROWS, steps=1)
    assert (trainer.model, trainer.evaluate(ROWS).loss) == (1, 0)
    now |= {"target": 5.0, "rate": 0.25}
    assert trainer.evaluate(ROWS).loss == 16
    trainer.fit(ROWS, steps=1)
    assert trainer.model == 3


def test_with_x64_the_data_keeps_its_digits():
    x = np.full(8, 1 + 2.0**-40)
    with jax.enable_x64():
        trainer = Trainer(np.float64(1), lambda w, x: (x * w).mean(), optax.sgd(1.0))
        assert_array_equal(trainer.predict(lambda w, x: x * w, x), x)
        trainer.fit(x, batch_size=8, steps=1)
        assert trainer.model == -(2.0**-40)


JOB = """
    import os, signal

    import flax.linen as nn
    import jax
    import numpy as np
    import optax
    import shoal.jax

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(nn.Dropout(0.2, deterministic=False)(nn.relu(nn.Dense(8)(x))))

    def loss(params, x, y, key):
        logits = Net().apply(params, x, rngs={"dropout": key})
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    random = np.random.default_rng(0)
    x = random.standard_normal((200, 4), np.float32)
    params = jax.tree.map(lambda like: random.standard_normal(like.shape, np.float32),
                          jax.eval_shape(Net().init, jax.random.key(0), x))

    def train(out, **options):
        trainer = shoal.jax.Trainer(params, loss, optax.adamw(0.01), (x, x.argmax(1) % 2), batch_size=48,
                                    shards=6, steps=30, out=out, **options)
        if shoal.process_index() == 2:
            trainer.on_step(lambda report: report.step == 10 and os.kill(os.getpid(), signal.SIGKILL))
        trainer.fit()

    if __name__ == "__main__":
        shoal.distributed.initialize()
        train("job")
"""


def test_one_file_of_weights_on_any_devices_and_with_a_worker_killed(run, script, tmp_path):
    train = runpy.run_path(script(JOB)[-1])["train"]
    train(tmp_path / "one", devices=shoal.devices()[:1])
    train(tmp_path / "three", devices=shoal.devices()[:3])
    run("shoal", "launch", "-n", "3", "--", *script(JOB))
    assert json.loads((tmp_path / "job/summary.json").read_text())["recoveries"] == 1
    assert len({(tmp_path / out / "model.safetensors").read_bytes() for out in ("one", "three", "job")}) == 1


def test_a_job_trains_on_parameter_servers_with_compression(run, script, tmp_path):
    source = """
        import jax, numpy as np, optax, shoal.jax

        shoal.distributed.initialize()
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.05, momentum=0.5))
        loss = lambda m, x, key: (m["w"] + m["b"] - x + jax.random.normal(key, x.shape) / 100) ** 2
        trainer = shoal.jax.Trainer({"w": 0.0, "b": 1.0}, loss, optimizer)
        trainer.fit(np.full(64, 3.0), batch_size=8, steps=100, strategy="ps-sync", compress="bf16", out="run")
    """
    run("shoal", "launch", "-n", "1", "--ps", "1", "--", *script(source))
    assert_allclose(
        shoal.tree.leaves(with_arrays({"w": 0.0, "b": 0.0}, shoal.load_run(tmp_path / "run"))),
        [2, 1],
        atol=0.02,
    )


def test_a_resumed_run_has_the_same_bits_and_names_its_optimizer_state(tmp_path):
    def train(out, steps):
        def loss(params, x, key):
            return squares(params["dense"]["w"], x + jax.random.normal(key, x.shape))

        with Trainer({"dense": {"w": np.zeros(2, np.float32)}}, loss, optax.adam(0.1)) as trainer:
            trainer.fit(ROWS, batch_size=6, steps=steps, out=tmp_path / out, resume=True)
        return trainer.model

    train("resumed", 4)
    assert_array_equal(train("resumed", 9)["dense"]["w"], train("whole", 9)["dense"]["w"])
    names = " ".join(
        name for file in (tmp_path / "whole").rglob("*.safetensors") for name in shoal.load_weights(file)
    )
    assert all(name in names for name in ("0.count", "0.mu.dense.w", "0.nu.dense.w"))


@pytest.fixture(scope="module")
def llama():
    """A function from options to how far three steps move the weights, as a tree."""
    params, loss, batch = linen_problem(Llama(), sentences(8))

    def train(devices=1, **options):
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9))
        trainer = Trainer(params, loss, optimizer, devices=shoal.devices()[:devices])
        trainer.fit(*batch, batch_size=8, shards=4, steps=3, **options)
        return moved(params, trainer.model)

    return train, train()


def splits():
    layers = shoal.TensorSplits().vocabulary("words").heads("Block_*.attention", 4)
    return layers.columns("*.gate").columns("*.up").rows("*.down")


@pytest.mark.parametrize(
    "options",
    [
        {"remat": True},
        {"devices": 8, "mesh": shoal.Mesh(data=2, tensor=2, pipe=2, zero="optimizer", splits=splits())},
    ],
)
def test_remat_and_a_mesh_give_the_steps_of_one_device(llama, options):
    train, plain = llama
    assert distance(train(**options), plain) < 1e-4


def test_remat_keeps_one_activation_for_each_block():
    params, loss, batch = linen_problem(Llama(), sentences(2))
    program, paths = lower(jax.make_jaxpr(loss)(params, *batch)), list(arrays_of(params))
    weights = dict(zip(program.inputs, paths, strict=False))
    layered = in_layers(program, weights, program.inputs[len(paths) :])
    layers = [step for step in layered.steps if step.name == "layer"]
    assert [layer.scope for layer in layers] == ["words", "Block_0", "Block_1", "RMSNorm_0"]
    assert [[value.aval.shape for value in layer.outputs] for layer in layers[:3]] == [[(2, 6, 16)]] * 3
    text = shoal.graph_text(
        lambda *own: layered.run(own, Context(remat=True)), *arrays_of(params).values(), *batch
    )
    assert text.count("= remat") == 4


def test_bf16_rounds_the_products(llama):
    train, plain = llama
    assert 1e-4 < distance(train(dtype="bf16"), plain) < 0.05


@pytest.mark.parametrize(("precision", "expected"), [(None, 1000), ("highest", 1001), ("F32_F32_F32", 1001)])
def test_bf16_spares_a_product_that_asks_for_precision(precision, expected):
    def product(w, x):
        return jnp.dot(x, w, precision=precision)

    trainer = Trainer(np.ones((1, 2), np.float32), squares, optax.sgd(0.1), dtype="bf16")
    assert_array_equal(trainer.predict(product, ROWS * 1001), expected)


def test_layers_and_splits_go_by_the_names_of_modules(llama):
    with pytest.raises(shoal.InvalidArgument, match="than the model has layers, which is 4"):
        llama[0](devices=8, mesh=shoal.Mesh(pipe=8))
    with pytest.raises(shoal.InvalidArgument, match=r'no layer "Block_0.upp".*Block_0.up\b'):
        llama[0](devices=2, mesh=shoal.Mesh(tensor=2, splits=shoal.TensorSplits().columns("Block_0.upp")))
    shapes = {
        **{
            "words.embedding": (24, 16),
            "Block_0.attention.q.kernel": (16, 4, 4),
            "Block_0.attention.k.weight": (8, 16),
        },
        **{
            "Block_0.attention.k.bias": (8,),
            "Block_0.attention.out.kernel": (4, 4, 16),
            "a.gate.kernel": (16, 24),
        },
        **{"a.up.weight": (24, 16), "a.up.bias": (24,), "a.down.weight": (16, 24), "a.down.bias": (16,)},
    }
    rules = shoal._core.rules_of_splits(splits_by_path(splits(), shapes))
    assert [dict(rule[:2] for rule in rules).get(path) for path in shapes] == [
        0,
        1,
        0,
        0,
        0,
        -1,
        0,
        0,
        1,
        None,
    ]


def test_frozen_weights_stay_and_the_optimizer_sees_the_others():
    params = {"base": {"w": np.ones(1, np.float32)}, "extra": np.zeros(1, np.float32), "count": np.int32(4)}
    trainer = Trainer(
        params, lambda p, x: squares(p["base"]["w"] + p["extra"], x), optax.adamw(0.1), frozen=["base"]
    )
    trainer.fit(ROWS, batch_size=64, steps=1)
    assert_allclose([x.item() for x in arrays_of(trainer.model).values()], [1, 4, 0.1], rtol=1e-5)


def test_what_cannot_be_imported_stops_the_trainer_before_it_writes(tmp_path):
    def loss(w, x):
        return jax.scipy.special.digamma(x * w).mean()

    line = loss.__code__.co_firstlineno + 1
    with pytest.raises(
        shoal.InvalidArgument, match=f"cannot import digamma at {re.escape(__file__)}:{line}:"
    ):
        Trainer(1.0, loss, optax.sgd(0.1), ROWS, steps=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(shoal.InvalidArgument, match="needs more than gradients and weights"):
        Trainer(1.0, squares, optax.polyak_sgd(), ROWS, steps=1)


def test_a_wrong_import_stops_the_run(monkeypatch):
    monkeypatch.setitem(_primitives.RULES, "tanh", _primitives.RULES["sin"])
    trainer = Trainer(1.0, lambda w, x: jnp.tanh(x * w).mean(), optax.sgd(0.1))
    with pytest.raises(shoal.InvalidArgument, match=r"imported loss is 0\.841.* JAX computes 0\.761"):
        trainer.fit(ROWS, steps=1)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda w, x, rng: 0.0, {}, "'rng'.*state, key, train"),
        (squares, {"state": 0.0}, "no parameter `state`"),
        (lambda w, state, x: 0.0, {}, "Pass its first value"),
        (lambda w, state, x: squares(w, x), {"state": 0.0}, "returns none"),
        (lambda w, state, x: (squares(w, x), {"b": 0.0}), {"state": {"a": 0.0}}, '"state.a" is in only one'),
        (lambda w, state, x: (squares(w, x), state + 0.5), {"state": 0}, "from int32 to float32"),
        (squares, {"dtype": "f16"}, "Choose"),
        (squares, {"frozen": "head"}, r"such as \['head'\]"),
    ],
)
def test_a_mistake_names_its_remedy(loss, options, message):
    with pytest.raises((TypeError, shoal.InvalidArgument), match=message):
        Trainer(1.0, loss, optax.sgd(0.1), ROWS, steps=1, **options)


def test_a_loss_for_whole_batches_only_is_one_shard():
    w, (x, _) = np.ones(128, np.float32), examples(128, 2)
    trainer = Trainer(w, lambda w, x: (w * x.reshape(128)).sum(), optax.sgd(0.1), x, batch_size=64, steps=2)
    assert (trainer.fit().steps, trainer.shards) == (2, 1)


def test_shoal_alone_does_not_import_jax(run):
    assert run(sys.executable, "-c", "import sys, shoal; print('jax' in sys.modules)").strip() == "False"


def test_the_manual_runs(run, script):
    """Its blocks are one program. A comment after a `print` is what that prints."""
    page = (Path(__file__).parents[2] / "docs" / "jax.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert run(*script(source)).splitlines() == re.findall(r"print\(.*\)  +# (.*)", source)


def test_a_dataset_of_batches_takes_the_steps_of_optax():
    x = np.random.default_rng(0).standard_normal((100, 3), np.float32)
    weights = jnp.ones(3)

    def loss(w, x):
        return jnp.mean((x @ w - x[:, 0]) ** 2)

    batches = shoal.data.Dataset.from_tensor_slices(x).batch(64)
    trainer = shoal.jax.Trainer(weights, loss, optax.sgd(0.1))
    summary = trainer.fit(batches, validation=batches)
    for rows in (x[:64], x[64:]):
        weights -= 0.1 * jax.grad(loss)(weights, rows)
    np.testing.assert_allclose(trainer.model, weights, rtol=1e-5)
    assert summary.validation.loss == pytest.approx(float(loss(weights, x)), rel=1e-5)
