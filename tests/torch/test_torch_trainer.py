"""shoal.torch.Trainer gives what a loop in PyTorch gives, with all of the Trainer's options."""

import copy
import itertools
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from agreement import assert_close, assert_steps_agree, losses_in_torch
from architectures import ARCHITECTURES
from architectures import loss as loss_of_batch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

import shoal
from shoal.torch import Trainer


def setup_function():
    torch.manual_seed(0)


def network(*middle):
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def examples(count=32):
    return torch.randn(count, 4), torch.randint(3, (count,))


def loss(module, x, y):
    return F.cross_entropy(module(x), y)


def assert_same_state(ours, theirs, tolerance=1e-4):
    for name, x in theirs.state_dict().items():
        assert_close(ours.state_dict()[name], x, tolerance, name)


def groups(module):
    return [
        {"params": module[0].parameters(), "lr": 0.03, "weight_decay": 0.0},
        {"params": [module[2].weight]},
    ]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(m.parameters(), 0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "adam": lambda m: optim.Adam(m.parameters(), 0.01, (0.8, 0.9), 1e-3, weight_decay=0.1, maximize=True),
    "adamw in groups": lambda m: optim.AdamW(groups(m), 0.01, weight_decay=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_with_a_scheduler_and_clipping(name):
    def recipe(module):
        optimizer = OPTIMIZERS[name](module)
        return optimizer, lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20, cycle_momentum=False)

    module, batch = network(), examples()
    twin = copy.deepcopy(module)
    optimizer, scheduler = recipe(twin)
    trained = [x for group in optimizer.param_groups for x in group["params"]]

    def clip():
        nn.utils.clip_grad_value_(trained, 0.05)
        nn.utils.clip_grad_norm_(trained, 0.1)

    losses_in_torch(twin, loss, optimizer, batch, 20, clip, scheduler)
    optimizer, scheduler = recipe(module)
    trainer = Trainer(module, loss, optimizer, scheduler=scheduler, max_grad_norm=0.1, max_grad_value=0.05)
    trainer.fit(*batch, batch_size=32, epochs=20)
    assert_same_state(module, twin)
    with pytest.raises(shoal.InvalidArgument, match="the schedule has ended"):
        trainer.step()


def test_a_scheduler_of_epochs():
    module = nn.Linear(1, 1, bias=False)
    first, optimizer = module.weight.item(), optim.SGD(module.parameters(), 1.0)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    trainer = Trainer(
        module, lambda m, x: m(x).mean(), optimizer, scheduler=scheduler, scheduler_interval="epoch"
    )
    trainer.fit(torch.ones(5, 1), batch_size=2, epochs=2)
    assert module.weight.item() == pytest.approx(first - 3 - 1.5)


def stepped(module):
    optimizer = optim.Adam(module.parameters())
    losses_in_torch(module, loss, optimizer, examples(), 1)
    return optimizer


@pytest.mark.parametrize(
    ("words", "make", "schedule"),
    [
        ("amsgrad", lambda m: optim.AdamW(m.parameters(), amsgrad=True), None),
        ("dampening", lambda m: optim.SGD(m.parameters(), momentum=0.9, dampening=0.1), None),
        ("RMSprop", lambda m: optim.RMSprop(m.parameters()), None),
        ("has taken steps", stepped, None),
        ("that the module lacks", lambda m: optim.SGD(network().parameters()), None),
        ("ReduceLROnPlateau", lambda m: optim.SGD(m.parameters()), lr_scheduler.ReduceLROnPlateau),
        (
            "Pass it as `scheduler`",
            lambda m: lr_scheduler.LinearLR(optim.SGD(m.parameters())).optimizer,
            None,
        ),
        ("changes betas", lambda m: optim.Adam(m.parameters()), lambda o: lr_scheduler.OneCycleLR(o, 1, 10)),
    ],
)
def test_what_an_optimizer_cannot_honour_is_refused(words, make, schedule):
    optimizer = make(module := network())
    with pytest.raises(shoal.InvalidArgument, match=words):
        Trainer(module, loss, optimizer, examples(), scheduler=schedule and schedule(optimizer), steps=10)


def test_what_has_no_gradient_is_not_even_decayed():
    module = nn.ModuleDict({"used": network(), "unused": nn.Linear(2, 2)})
    module.register_buffer("scale", torch.tensor(2.0))
    module.used[0].bias.requires_grad = False
    before = copy.deepcopy(module.state_dict())
    trainer = Trainer(
        module, lambda m, x, y: loss(m.used, x * m.scale, y), shoal.optim.adamw(0.1, weight_decay=0.5)
    )
    trainer.fit(*examples(), steps=2)
    changed = [name for name, x in module.state_dict().items() if not torch.equal(x, before[name])]
    assert changed == ["used.0.weight", "used.2.weight", "used.2.bias"]
    module.used[0].bias.requires_grad = True
    trainer.fit(steps=1)
    assert not torch.equal(module.used[0].bias, before["used.0.bias"])


def test_a_loss_with_metrics_is_imported_as_a_pair_whose_metrics_have_no_gradient():
    def with_metrics(module, batch):
        return module.used(batch).mean(), {"probe": module.probe(batch).mean(), "rows": batch.shape[0]}

    module, x = nn.ModuleDict({"used": network(), "probe": network()}), examples()[0]
    apply, model = shoal.torch.convert(module, shoal.torch._trainer._with_detached_metrics(with_metrics))
    value, metrics = apply(model, x)
    assert_close(value, module.used(x).mean(), 1e-5)
    assert_close(metrics["probe"], module.probe(x).mean(), 1e-5)
    assert metrics["rows"] == len(x)
    assert {name.partition(".")[0] for name in apply.exports[0].export.with_gradients} == {"used"}


def test_batch_norm_is_per_shard_and_its_buffers_come_back():
    module, (x, y) = network(nn.BatchNorm1d(8)), examples()
    twin = copy.deepcopy(module)
    losses_in_torch(twin, loss, optim.SGD(twin.parameters(), 0.1), (x, y), 3)
    trainer = Trainer(module, loss, optim.SGD(module.parameters(), 0.1))
    trainer.fit(x, y, batch_size=32, steps=3, shards=1)
    assert_same_state(module, twin)
    assert module.training
    assert trainer.evaluate(x, y).loss == pytest.approx(loss(twin.eval(), x, y).item(), rel=1e-4)
    with torch.inference_mode():
        assert_close(trainer.predict(lambda module, x: module(x), x), twin(x), 1e-4)
    # The last batch has one example, which PyTorch's own layer would refuse.
    trainer.fit(*examples(65), batch_size=64, epochs=1)
    assert trainer.shards == 2


@pytest.mark.parametrize("how", ["eval", "frozen"])
def test_a_frozen_batch_norm_uses_its_running_statistics(how):
    module, batch = network(nn.BatchNorm1d(8)), examples()
    twin = copy.deepcopy(module)
    twin[1].requires_grad_(False).eval()
    losses_in_torch(twin, loss, optim.SGD(twin.parameters(), 0.1), batch, 3)
    if how == "eval":
        module[1].requires_grad_(False).eval()
    Trainer(module, loss, optim.SGD(module.parameters(), 0.1)).fit(
        *batch, batch_size=32, steps=3, frozen=["1"] * (how == "frozen")
    )
    assert_same_state(module, twin)


def test_a_gradient_inside_the_loss_is_refused():
    def penalised(module, x, y):
        value = loss(module, x, y)
        return value + torch.autograd.grad(value, next(module.parameters()), create_graph=True)[0].norm()

    with pytest.raises(shoal.InvalidArgument, match="cannot import grad"):
        Trainer(network(), penalised, shoal.optim.sgd(0.1), examples())


def test_a_loss_that_is_not_a_function_of_its_arguments_stops_the_run():
    calls = itertools.count(1)
    with pytest.raises(shoal.InvalidArgument, match=r"the imported loss is .* where PyTorch computes"):
        Trainer(network(), lambda m, x, y: loss(m, x, y) * next(calls), shoal.optim.sgd(0.1), examples())


def test_a_loss_with_random_numbers_passes_the_check_and_trains():
    def noisy(module, x, y):
        x = (
            x
            + torch.randn_like(x) * torch.rand(x.shape[0], 1)
            + torch.randint(3, x.shape)
            + torch.normal(x, 0.1)
        )
        hidden = module["lstm"](module["encoder"](torch.stack([x, -x])))[0][1]
        return F.nll_loss(F.gumbel_softmax(F.dropout1d(hidden[..., None], 0.2)[..., 0]).log(), y)

    module = nn.ModuleDict(
        {"encoder": nn.TransformerEncoderLayer(4, 2, 8, 0.3), "lstm": nn.LSTM(4, 3, 2, dropout=0.3)}
    )
    trainer = Trainer(module, noisy, shoal.optim.sgd(0.0), examples(64), batch_size=64, steps=2)
    assert trainer.step().loss != trainer.step().loss
    assert trainer.shards == 2


def test_autocast_rounds_the_products():
    def mixed(module, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return loss(module, x, y)

    module, batch = network(), examples()
    exact, rounded = (
        Trainer(module, each, shoal.optim.sgd(0.1), batch).step().loss for each in (loss, mixed)
    )
    assert 1e-6 < abs(rounded - exact) < 1e-2


class Sentences(torch.utils.data.Dataset):
    def __len__(self):
        return 150

    def __getitem__(self, index):
        return {"ids": torch.arange(index + 1) % 7 + 1, "label": index % 3}


def padded(rows):
    ids = nn.utils.rnn.pad_sequence([row["ids"] for row in rows], batch_first=True, padding_side="left")
    return {"ids": ids, "labels": torch.tensor([row["label"] for row in rows])}


def test_batches_of_varying_length_have_few_shapes():
    lengths = set()

    def pooled(module, batch):
        if torch.compiler.is_exporting():
            lengths.add(batch["ids"].shape[1])
        return F.cross_entropy(module(batch["ids"]).sum(1) / 50, batch["labels"])

    module, dataset = nn.Embedding(8, 3, padding_idx=0), Sentences()
    trainer = Trainer(module, pooled, optim.SGD(module.parameters(), 0.1), collate_fn=padded)
    trainer.fit(dataset, batch_size=4, shards=2, epochs=1)
    assert {96, 128, 150} <= lengths <= {1, 16, 24, 32, 48, 64, 96, 128, 150}
    evaluation = trainer.evaluate(dataset)
    assert evaluation.loss == pytest.approx(
        pooled(module, padded([dataset[at] for at in range(150)])).item(), rel=1e-5
    )


def sorted_by_length(rows):
    return padded(sorted(rows, key=lambda row: -len(row["ids"])))


@pytest.mark.parametrize(("pool", "collate"), [(torch.mean, padded), (torch.sum, sorted_by_length)])
def test_a_loss_that_more_padding_would_change_gets_the_batches_of_pytorch(pool, collate):
    def pooled(module, batch):
        return F.cross_entropy(pool(module(batch["ids"]), 1), batch["labels"])

    module, dataset = nn.Embedding(8, 3, padding_idx=0), [Sentences()[at] for at in (1, 3, 8, 12)]
    twin = copy.deepcopy(module)
    losses_in_torch(twin, pooled, optim.SGD(twin.parameters(), 0.1), [collate(dataset)], 2)
    trainer = Trainer(module, pooled, optim.SGD(module.parameters(), 0.1), collate_fn=collate)
    with pytest.warns(UserWarning, match="depends on how far a batch is padded"):
        trainer.fit(dataset, batch_size=4, steps=2)
    assert_same_state(module, twin)


def test_tokens_that_are_masked_at_random_keep_their_shards_under_autocast():
    def masked(rows):
        ids = padded(rows)["ids"]
        return ids * (torch.rand(ids.shape) < 0.8), ids

    def of_tokens(module, x, y):
        with torch.autocast("cpu"):
            return F.cross_entropy(module(x).flatten(0, 1), y.flatten(), ignore_index=0)

    module = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
    trainer = Trainer(module, of_tokens, shoal.optim.sgd(0.1), Sentences(), collate_fn=masked, batch_size=64)
    assert trainer.shards == 2


def test_a_batch_with_time_first_is_refused():
    texts, collate = [torch.ones(length) for length in (5, 9, 20)], nn.utils.rnn.pad_sequence
    with pytest.raises(shoal.InvalidArgument, match="batch_first=True"):
        Trainer(nn.PReLU(), lambda m, x: m(x).mean(), shoal.optim.sgd(0.1), texts, collate_fn=collate)


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_dict_keeps_the_order_of_its_keys(as_rows):
    def denoising(module, batch):
        noisy, clean = batch.values()
        return F.mse_loss(module(noisy), clean)

    module, batch = nn.Linear(4, 4), {"noisy": torch.randn(3, 4), "clean": torch.randn(3, 4)}
    rows = [{key: batch[key][at] for key in sorted(batch, reverse=at == 0)} for at in range(3)]
    trainer = Trainer(module, denoising, shoal.optim.sgd(0.1), rows if as_rows else batch)
    assert trainer.step().loss == pytest.approx(denoising(module, batch).item(), rel=1e-5)


def test_a_module_that_was_changed_is_scored_as_it_is_and_is_not_overwritten():
    module, other, (x, y) = network(), network(), examples()
    trainer = Trainer(module, loss, shoal.optim.sgd(0.1), (x, y), steps=3)
    trainer.step()
    module.load_state_dict(other.state_dict())
    for go_on in (trainer.step, trainer.fit):
        with pytest.raises(shoal.InvalidArgument, match=r'"0\.weight" was changed'):
            go_on()
    assert trainer.evaluate(x, y).loss == pytest.approx(loss(other, x, y).item(), rel=1e-5)
    assert_same_state(trainer.module, other, 0)
    trainer.fit(steps=1)
    module[2].weight.data.zero_()
    assert_close(trainer.predict(lambda module, x: module(x), x), module(x), 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda trainer, _: trainer.module[0].weight.data.clamp_(-0.1, 0.1),
        lambda trainer, _: trainer.module[0].requires_grad_(False),
        lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5),
    ],
)
def test_a_change_that_a_callback_makes_is_refused_and_not_lost(change):
    optimizer = optim.SGD((module := network()).parameters(), 0.1)
    trainer = Trainer(module, loss, optimizer)
    trainer.on_step(lambda _: change(trainer, optimizer))
    with pytest.raises(shoal.InvalidArgument, match="changed after the run began"):
        trainer.fit(*examples(), steps=2)


def test_a_callback_may_call_the_module():
    module, (x, y) = network(nn.BatchNorm1d(8)), examples()
    trainer = Trainer(module, loss, shoal.optim.sgd(0.1))
    trainer.on_step(lambda report: trainer.module(x) if report.step < 3 else None)
    trainer.fit(x, y, steps=3)
    assert module[1].num_batches_tracked == 3


def test_a_schedule_goes_on_after_a_resume(tmp_path):
    first, batch = network(), examples()

    def trained(folder, steps):
        optimizer = optim.AdamW(groups(module := copy.deepcopy(first)), 0.01)
        with Trainer(module, loss, optimizer, scheduler=lr_scheduler.StepLR(optimizer, 2, 0.5)) as trainer:
            trainer.fit(*batch, batch_size=8, steps=steps, out=tmp_path / folder, resume=True)
        return module

    trained("resumed", 3)
    assert_same_state(trained("resumed", 6), trained("whole", 6), 0)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.randn(4) + np.random.random() + random.random(), index % 3


def test_an_augmentation_follows_the_step_and_the_example_whatever_the_shards():
    module = network()

    def epochs(shards):
        trainer = Trainer(
            module, loss, shoal.optim.sgd(0.0), Augmented(), batch_size=2, shards=shards, epochs=2
        )
        return [sum(trainer.step().loss for _ in range(32)) for _ in range(2)]

    first, second = epochs(shards=2)
    assert first != pytest.approx(second, rel=1e-4)
    assert epochs(shards=1) == pytest.approx([first, second], rel=1e-6)


def test_a_dataset_of_batches_takes_the_steps_of_pytorchs_own_loop():
    module = network()
    own = copy.deepcopy(module)
    x, y = torch.utils.data.default_collate([Augmented()[index] for index in range(64)])
    optimizer = torch.optim.SGD(own.parameters(), 0.1)
    for rows in torch.arange(64).split(40):
        optimizer.zero_grad()
        loss(own, x[rows], y[rows]).backward()
        optimizer.step()
    batches = shoal.data.Dataset.from_tensor_slices((x.numpy(), y.numpy())).batch(40)
    summary = Trainer(module, loss, torch.optim.SGD(module.parameters(), 0.1)).fit(
        batches, validation=batches
    )
    torch.testing.assert_close(module.state_dict(), own.state_dict())
    assert summary.validation.loss == pytest.approx(loss(own, x, y).item(), rel=1e-5)


def test_dropout_and_augmentation_give_the_same_bits_on_any_devices_and_after_a_resume(tmp_path):
    first = network(nn.BatchNorm1d(8), nn.Dropout(0.3))

    def weights(folder, devices, *lengths):
        for steps in lengths:
            module, options = (
                copy.deepcopy(first),
                {"out": tmp_path / folder, "devices": shoal.devices()[:devices]},
            )
            with Trainer(
                module, loss, optim.AdamW(module.parameters(), 0.01), resume=True, **options
            ) as trainer:
                trainer.fit(Augmented(), batch_size=48, shards=3, steps=steps)
        saved = safetensors.torch.load_file(tmp_path / folder / "model.safetensors")
        assert all(torch.equal(saved[name], x) for name, x in module.state_dict().items())
        return (tmp_path / folder / "model.safetensors").read_bytes()

    assert weights("one", 1, 6) == weights("three", 3, 3, 6)


JOB = """
    import os, signal
    import torch, shoal.torch
    from torch import nn

    def train(**options):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
        x, y = torch.randn(96, 4), torch.randint(3, (96,))
        adamw = torch.optim.AdamW(module.parameters(), 0.01)
        trainer = shoal.torch.Trainer(module, lambda m, x, y: nn.functional.cross_entropy(m(x), y), adamw)
        trainer.on_step(die)
        return trainer.fit(x, y, batch_size=48, shards=3, steps=12, **options)

    def die(report):
        if report.step == 5 and shoal.process_count() == 3 and shoal.process_index() == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        print("recoveries", train(out="job").recoveries)
"""


def test_a_job_that_loses_a_worker_gives_the_bits_of_one_and_of_three_devices(run, script, tmp_path):
    words = script(JOB)
    assert "recoveries 1" in run("shoal", "launch", "-n", "3", "--restarts", "0", "--", *words)
    for devices in (1, 3):
        runpy.run_path(words[-1])["train"](out=tmp_path / str(devices), devices=shoal.devices()[:devices])
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("job", "1", "3")}) == 1


def llama_splits():
    splits = shoal.TensorSplits().vocabulary("model.embed_tokens")
    for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"):
        splits.columns(f"model.layers.*.{name}")
    return splits.rows("model.layers.*.self_attn.o_proj").rows("model.layers.*.mlp.down_proj")


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": shoal.Mesh(data=2, tensor=2, pipe=2, zero="optimizer", splits=llama_splits())},
        {"remat": True},
    ],
    ids=["mesh", "remat"],
)
def test_a_mesh_and_remat_take_the_steps_of_pytorch(options):
    module, batch = ARCHITECTURES["Llama"]()
    assert_steps_agree(module, loss_of_batch, batch, steps=4, rate=1e-2, **options).close()
    assert module.lm_head.weight is module.model.embed_tokens.weight


def test_splits_cut_the_axes_that_pytorch_has():
    module = nn.ModuleDict({"words": nn.Embedding(6, 4), "block": nn.TransformerEncoderLayer(4, 2, 8)})
    splits = (
        shoal.TensorSplits()
        .vocabulary("words")
        .heads("*.self_attn", 2)
        .columns("*.linear1")
        .rows("*.linear2")
    )
    rules = shoal._core.rules_of_splits(shoal.torch._splits.imported_splits(splits, module))
    assert {path.removeprefix("block."): axis for path, axis, *_ in rules} == {
        "words.weight": 0, "self_attn.in_proj_weight": 0, "self_attn.in_proj_bias": 0,
        "self_attn.out_proj.weight": 1, "linear1.weight": 0, "linear1.bias": 0, "linear2.weight": 1,
    }  # fmt: skip


def test_remat_covers_each_layer_and_keeps_its_statistics():
    module, batch = ARCHITECTURES["ResNet"]()
    twin = copy.deepcopy(module)
    for each, remat in ((module, True), (twin, False)):
        Trainer(each, loss_of_batch, shoal.optim.sgd(0.1)).fit(batch, steps=2, remat=remat)
    assert_same_state(module, twin)


def test_validation_is_in_evaluation_mode_and_is_imported_before_the_first_step():
    module, batch = network(nn.Dropout(0.5)), examples()
    trainer = Trainer(module, loss, shoal.optim.sgd(0.1))
    validation = trainer.fit(*batch, validation=batch, steps=2).validation
    assert validation.loss == pytest.approx(loss(module.eval(), *batch).item(), rel=1e-5)
    trainer = Trainer(
        module.train(),
        lambda m, x, y: loss(m, x if m.training else x.lgamma(), y),
        shoal.optim.sgd(0.1),
        batch,
    )
    with pytest.raises(shoal.InvalidArgument, match="lgamma"):
        trainer.fit(validation=batch)
    assert trainer.steps_done == 0


def test_a_data_loader_is_refused():
    with pytest.raises(shoal.InvalidArgument, match="a DataLoader cannot give examples by number"):
        Trainer(network(), loss, shoal.optim.sgd(0.1), torch.utils.data.DataLoader(Augmented()))


def test_shoal_alone_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import shoal, sys; assert 'torch' not in sys.modules"], check=True)


def test_the_manual_runs(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    source = "\n".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    monkeypatch.chdir(tmp_path)
    exec(compile(source, "pytorch.md", "exec"), {"__name__": "manual"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  +# (.*)", source)
