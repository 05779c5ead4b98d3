"""From one row to eight devices. To run it on JAX, change `shoal` to `jax` in the imports.

The plot needs matplotlib, and goes to the file that the first argument names, or to regression.png.
"""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from shoal import Array, config, device_get, lax, local_device_count, pmap, random, tree, value_and_grad, vmap
from shoal import numpy as jnp

config.update("jax_num_cpu_devices", 8)
DEVICES = local_device_count()


def show(label: str, value: Any) -> None:
    print(f"{label}: {np.asarray(value).astype(float).round(5).tolist()}")


def convolve(x: Array, w: Array) -> Array:
    """The dot product of `w` with each window of three elements of `x`."""
    return jnp.array([jnp.dot(x[i - 1 : i + 2], w) for i in range(1, len(x) - 1)])


def maps() -> None:
    w = jnp.array([2.0, 3.0, 4.0])
    xs = jnp.arange(5 * DEVICES).reshape(-1, 5)
    ws = jnp.stack([w] * DEVICES)
    show("one row", convolve(xs[0], w))

    # vmap turns the function's ops into whole-batch ops on one device.
    show("vmap, last row", vmap(convolve)(xs, ws)[-1])

    # pmap compiles the function, and runs one row on each device.
    result = pmap(convolve)(xs, ws)
    show("pmap, last row", device_get(result)[-1])

    # Each row is still on the device that computed it, so using it again copies nothing.
    show("fed back, first row", device_get(pmap(convolve)(xs, result))[0])

    # An argument can go whole to every device instead.
    show("one shared w, last row", device_get(pmap(convolve, in_axes=(0, None))(xs, w))[-1])

    # Naming the mapped axis lets its instances communicate.
    def share_of_sum(x: Array, w: Array, axes: str | tuple[str, ...]) -> Any:
        own = convolve(x, w)
        return own / lax.psum(own, axes)

    shares = pmap(functools.partial(share_of_sum, axes="rows"), axis_name="rows")(xs, ws)
    show("share of the sum, first row", device_get(shares)[0])
    show("all shares together", device_get(shares).sum(0))

    # Maps nest, and a collective says which of their axes it spans.
    for axes in ("inner", "outer", ("inner", "outer")):
        inner = vmap(functools.partial(share_of_sum, axes=axes), (0, None), axis_name="inner")
        nested = pmap(inner, "outer", in_axes=(0, None))(jnp.stack([xs, xs + 100], axis=1), w)
        show(f"nested, over {axes}", device_get(nested)[0, 0])


class Params(NamedTuple):
    weight: Array
    bias: Array


def loss(params: Params, x: Array, y: Array) -> Array:
    return jnp.mean((params.weight * x + params.bias - y) ** 2)


@functools.partial(pmap, axis_name="data")
def update(params: Params, x: Array, y: Array) -> tuple[Params, Array]:
    """What one device does. All apply the same mean gradient, so their copies stay equal."""
    value, gradient = lax.pmean(value_and_grad(loss)(params, x, y), "data")
    return tree.map(lambda p, g: p - 0.05 * g, params, gradient), value


def regression(picture: str) -> None:
    keys = random.split(random.key(0), 4)
    x = random.normal(keys[0], (1024,))
    y = 2 * x - 1 + 0.5 * random.normal(keys[1], x.shape)

    # Each device gets a copy of the model, and a part of the data.
    first = Params(random.normal(keys[2]), random.normal(keys[3]))
    copies = tree.map(lambda p: jnp.stack([p] * DEVICES), first)
    x_parts, y_parts = x.reshape(DEVICES, -1), y.reshape(DEVICES, -1)
    for step in range(200):
        copies, value = update(copies, x_parts, y_parts)
        if step % 40 == 0:
            show(f"loss at step {step}", device_get(value)[0])

    params = tree.map(lambda p: p[0], device_get(copies))
    show("gradient descent", params)
    x, y = device_get((x, y))
    show("least squares", np.polyfit(x, y, 1))

    figure = Figure()
    axes = figure.subplots()
    axes.scatter(x, y, s=4, label="data")
    axes.plot(x, params.weight * x + params.bias, color="red", label="model")
    axes.legend()
    figure.savefig(picture)


if __name__ == "__main__":
    maps()
    regression(sys.argv[1] if len(sys.argv) > 1 else "regression.png")
