"""Shoal in one process with PyTorch and JAX, and the same programs on both."""

import re
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import torch
from differential import agree

import shoal

NUMBER = r"-?\d+\.?\d*(?:e-?\d+)?"


def test_the_tour_prints_the_same_on_jax(run, script):
    tour = Path(__file__).parents[2] / "examples" / "pmap_tour.py"
    own, theirs = (
        run(sys.executable, tour),
        run(*script(tour.read_text().replace("from shoal ", "from jax "))),
    )
    assert re.sub(NUMBER, "", own) == re.sub(NUMBER, "", theirs)
    np.testing.assert_allclose(
        *[np.array(re.findall(NUMBER, text), float) for text in (own, theirs)], atol=2e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_tensors_go_both_ways_without_a_copy(dtype):
    tensor = torch.arange(6).reshape(2, 3).to(dtype)
    array = shoal.numpy.from_dlpack(tensor, copy=False)
    assert torch.from_dlpack(array).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(array.T), tensor.T)


@pytest.mark.parametrize("order", ["shoal, torch, jax", "jax, torch, shoal"])
def test_all_three_compute_in_one_process(order, run, script):
    source = f"""
        import {order}
        import numpy as np

        x, kernel = np.ones((2, 8, 16, 16), np.float32), np.ones((8, 8, 3, 3), np.float32)
        for _ in range(3):
            print(float(torch.conv2d(torch.from_numpy(x), torch.from_numpy(kernel)).mean()))
            for library in (shoal, jax):
                print(float(library.jit(lambda x: library.lax.conv(x, kernel, (1, 1), "VALID").mean())(x)))
        assert shoal.numpy.sum(jax.numpy.ones(3)) == jax.numpy.asarray(shoal.numpy.ones(3)).sum().item() == 3
    """
    np.testing.assert_allclose(np.array(run(*script(source)).split(), float), [72] * 9, rtol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "rmsprop", "adam", "adamw"])
def test_optimizers_take_the_steps_of_optax(name):
    def descend(library, params):
        rules = shoal.optim if library is shoal else optax
        rate = rules.warmup_cosine_decay_schedule(0.01, 0.2, 2, 5)
        optimizer = rules.chain(rules.clip_by_global_norm(2.0), getattr(rules, name)(rate))
        state = optimizer.init(params)
        for _ in range(5):
            updates, state = optimizer.update(library.tree.map(library.numpy.sin, params), state, params)
            params = rules.apply_updates(params, updates)
        return params

    agree(descend, {"a": np.arange(6, dtype=np.float32), "b": [np.ones((2, 2), np.float32)]})


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "sigmoid_binary_cross_entropy", "l2_loss"])
def test_losses_are_those_of_optax(name):
    x = np.linspace(-3, 3, 12, dtype=np.float32).reshape(3, 4)
    agree(lambda m, x: getattr(shoal.optim if m is shoal else optax, name)(x, abs(x) / 3), x)
