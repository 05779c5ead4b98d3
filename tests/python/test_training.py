import dataclasses
import json
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shoal
import shoal.numpy as jnp
from shoal import Trainer, nn, optim, random, tree

X = np.random.default_rng(0).standard_normal((256, 4), np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(np.int32)
KEYS = random.split(random.key(0), 3)


@dataclasses.dataclass
class Net:
    hidden: nn.Dense
    head: nn.Dense
    dropout: nn.Dropout

    def __call__(self, x, pass_):
        return self.head(self.dropout(nn.relu(self.hidden(x)), pass_))


NET = Net(nn.Dense.init(KEYS[0], 4, 32), nn.Dense.init(KEYS[1], 32, 2), nn.Dropout(0.1))


def loss(net, x, y, pass_):
    return nn.cross_entropy(net(x, pass_), y)


def trainer(**options):
    return Trainer(
        NET, loss, optim.adam(0.02), (X, Y), **{"batch_size": 32, "shards": 4, "steps": 20} | options
    )


def trained(**options):
    own = trainer(**options)
    own.fit()
    return own.model


def test_fit_learns_from_numpy_arrays():
    own = Trainer(NET, loss, optim.adam(0.02))
    summary = own.fit(X, Y, batch_size=32, epochs=30, validation=(X, Y))
    assert summary.steps == 240
    assert summary.validation.metrics["accuracy"] > 0.95
    predicted = own.predict(lambda net, x, pass_: net(x, pass_).argmax(-1), X)
    assert (predicted == Y).mean() == pytest.approx(own.evaluate(X, Y).metrics["accuracy"])


def test_the_bits_do_not_depend_on_the_devices_or_on_an_interruption(tmp_path):
    expected = trained(devices=shoal.devices()[:1])
    tree.map(assert_array_equal, trained(), expected)

    def interrupt(report):
        if report.step == 7:
            raise KeyboardInterrupt

    first = trainer(out=tmp_path)
    first.on_step(interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.fit()
    first.close()
    second = trainer(out=tmp_path, resume=True)
    assert second.steps_done == 7
    second.fit()
    tree.map(assert_array_equal, shoal.load_run(tmp_path, NET), expected)


def test_a_finished_run_goes_on_with_its_options_or_in_a_new_trainer(tmp_path):
    first = Trainer(NET, loss, optim.adam(0.02))
    first.fit(X, Y, batch_size=32, shards=4, epochs=1, out=tmp_path)
    assert first.fit(steps=12, resume=True).examples == 12 * 32
    with trainer(out=tmp_path, resume=True) as second:
        second.fit()
    tree.map(assert_array_equal, second.model, trained())


def line(w, x):
    """The loss falls all the way, while w passes 0.3 in the third step."""
    return -w * x.mean(), {"miss": abs(w - 0.3), "hit": -abs(w - 0.3)}


@pytest.mark.parametrize("monitor", ["min:miss", "max:hit"])
def test_early_stopping_follows_any_metric_and_all_are_kept(monitor, tmp_path, run):
    own = Trainer(0.0, line, optim.sgd(0.1), np.ones(8), steps=50, patience=2, monitor=monitor, out=tmp_path)
    summary = own.fit(validation=np.ones(8))
    assert (summary.steps, summary.best_step) == (5, 3)
    assert float(own.model) == pytest.approx(0.3)
    assert [step["train_miss"] for step in summary.history] == pytest.approx(
        [0.3, 0.2, 0.1, 0, 0.1], abs=1e-6
    )
    assert summary.history == list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    run("shoal", "report", ".")
    page = (tmp_path / "report.html").read_text()
    assert all(
        f"{kind} {name} by step" in page for kind in ("Training", "Validation") for name in ("miss", "hit")
    )


@pytest.mark.parametrize(("monitor", "remedy"), [("miss", "min:miss"), ("max:f1", "loss, hit, miss")])
def test_a_monitor_that_will_not_do_is_refused_before_the_first_step(monitor, remedy):
    own = Trainer(0.0, line, optim.sgd(0.1))
    own.on_step(lambda _: pytest.fail("it took a step"))
    with pytest.raises(ValueError, match=remedy):
        own.fit(np.ones(8), validation=np.ones(8), patience=2, monitor=monitor)


@pytest.mark.parametrize("place", ["file", "terminal", "notebook"])
def test_the_progress_bar_shows_where_somebody_watches(place, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: place == "terminal")
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    own = Trainer(0.0, line, optim.sgd(0.1))
    own.fit(np.ones(8), validation=np.ones(8), steps=4, eval_every=2)
    bar = capsys.readouterr().err
    assert all(text in bar for text in ("4/4", "loss=-0.3", "val_miss=0.1")) if place != "file" else not bar
    own.fit(np.ones(8), steps=4, progress=False)
    assert not capsys.readouterr().err


def test_a_mesh_splits_a_python_model():
    mesh = shoal.Mesh(data=2, tensor=2, splits=shoal.TensorSplits().columns("hidden").rows("head"))
    split = trained(mesh=mesh, devices=shoal.devices()[:4])
    tree.map(lambda a, b: assert_allclose(a, b, atol=1e-4), split, trained())


def test_a_mean_loss_and_a_loop_of_ones_own_agree():
    def mean_loss(model, x, y):
        return jnp.mean((x @ model["w"] - y) ** 2)

    model, optimizer = (
        {"w": jnp.zeros(4)},
        optim.chain(optim.clip(0.5), optim.adamw(lambda step: 0.1 / (1 + step))),
    )
    own = Trainer(model, mean_loss, optimizer)
    own.fit(X, X[:, 0], batch_size=len(X), steps=5)
    state = optimizer.init(model)
    for _ in range(5):
        updates, state = optimizer.update(shoal.grad(mean_loss)(model, X, X[:, 0]), state, model)
        model = optim.apply_updates(model, updates)
    assert_allclose(own.model["w"], model["w"], atol=1e-5)


def test_batch_norm_keeps_its_statistics():
    own = Trainer(nn.BatchNorm.init(4), lambda norm, x, pass_: norm(x, pass_) ** 2, optim.sgd(0))
    own.fit(X + 5, batch_size=64, steps=100)
    assert_allclose(own.model.running_mean, 5, atol=0.3)


def test_layers_compose_and_all_get_gradients():
    model = {
        "embed": nn.Embedding.init(KEYS[0], 10, 8),
        "conv": nn.Conv.init(KEYS[1], 8, 8, 3, padding="SAME"),
        "attention": nn.MultiHeadAttention.init(KEYS[2], 8, 2),
        "lstm": nn.Lstm.init(KEYS[0], 8, 8),
        "norms": [nn.LayerNorm.init(8), nn.RmsNorm.init(8)],
    }

    def total(m, ids):
        x = m["norms"][0](nn.max_pool(m["conv"](m["embed"](ids))))
        x = m["norms"][1](m["lstm"](m["attention"](x, causal=True)))
        return nn.cross_entropy(m["embed"].attend(x), ids[:, ::2]).mean()

    gradients = shoal.jit(shoal.grad(total))(model, np.arange(12).reshape(2, 6) % 10)
    assert tree.all(tree.map(lambda g: jnp.isfinite(g).all() & (g != 0).any(), gradients))


def test_mistakes_name_their_cause(tmp_path):
    with pytest.raises(TypeError, match=r"'batchsize'.*batch_size"):
        trainer(batchsize=3)
    with pytest.raises(ValueError, match="255"):
        Trainer(NET, loss, optim.sgd(0.1)).fit(X, Y[1:], steps=1)
    with pytest.raises(shoal.Diverged):
        Trainer(NET, loss, optim.sgd(0.1)).fit(X * np.nan, Y, steps=1)
    shoal.save_weights(tmp_path / "w", NET)
    with pytest.raises(ValueError, match=r"head\.bias"):
        shoal.load_weights(tmp_path / "w", dataclasses.replace(NET, head=nn.Dense.init(KEYS[0], 32, 3)))


JOB = """
    import os, signal, sys
    import numpy as np
    import shoal

    shoal.distributed.initialize()
    count = shoal.pmap(lambda x: shoal.lax.psum(x, "all"), "all")(np.ones(1))[0]
    assert count == shoal.process_count() == shoal.distributed.all_sum(1)
    x = np.random.default_rng(0).standard_normal((256, 4))
    trainer = shoal.Trainer(np.zeros(4), lambda w, x: (x @ w - x[:, 0]) ** 2, shoal.optim.adam(0.1), x,
                            batch_size=48, shards=6, steps=30, out=sys.argv[1])
    if shoal.process_index() == 2:
        trainer.on_step(lambda report: report.step == 10 and os.kill(os.getpid(), signal.SIGKILL))
    trainer.fit()
"""


def test_a_launched_job_loses_a_worker_and_keeps_the_bits(run, script, tmp_path):
    run(*script(JOB), "alone")
    run("shoal", "launch", "-n", "3", "--", *script(JOB), "job")
    assert json.loads((tmp_path / "job/summary.json").read_text())["recoveries"] == 1
    tree.map(assert_array_equal, shoal.load_run(tmp_path / "job"), shoal.load_run(tmp_path / "alone"))


def test_a_launched_job_trains_on_parameter_servers(run, script, tmp_path):
    source = """
        import numpy as np
        import shoal

        shoal.distributed.initialize()
        trainer = shoal.Trainer({"w": 0.0}, lambda m, x: (m["w"] - x) ** 2, shoal.optim.sgd(0.05))
        trainer.fit(np.full(64, 3.0), batch_size=8, steps=100, strategy="ps-async", out="run")
    """
    run("shoal", "launch", "-n", "2", "--ps", "1", "--", *script(source))
    assert_allclose(shoal.load_run(tmp_path / "run", {"w": 0.0})["w"], 3, atol=0.01)


def test_the_workers_of_a_mesh_stay_in_step_when_the_writers_disk_is_full(run, script, tmp_path):
    source = """
    import resource
    import numpy as np, shoal

    x = np.ones((8, 64), np.float32)
    loss = lambda w, x: ((x @ w) ** 2).mean()
    trainer = shoal.Trainer(np.ones((64, 64), np.float32), loss, shoal.optim.adam(0.1), x, batch_size=8,
                            steps=9, shards=2, mesh=shoal.Mesh(zero="parameters"), out="run",
                            devices=shoal.devices()[:1])
    trainer.step()
    # There is room for the weights, but not for Adam's state too.
    resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
    try:
        trainer.save_checkpoint()
    except OSError:
        open("refused", "w").close()
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    trainer.save_checkpoint()
    trainer.step()
    """
    run("shoal", "launch", "-n", "2", "--", *script(source))
    assert (tmp_path / "refused").exists()
    assert (tmp_path / "run/checkpoints/step-000000001.safetensors").exists()
