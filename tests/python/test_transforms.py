import dataclasses
import functools
import gc
import re
import resource
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shoal
import shoal.numpy as jnp
from shoal import grad, jit, lax, pmap, tree, vmap


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True)
class Scaled:
    weight: object
    power: int = dataclasses.field(metadata={"static": True})


def test_every_kind_of_tree_comes_back_as_it_went_in():
    value = {"b": [1.0, (2.0, None)], "a": Pair(3.0, Scaled(4.0, 2))}
    assert tree.leaves(value) == [3, 4, 1, 2]
    assert tree.structure(value).paths() == ["a.left", "a.right.weight", "b.0", "b.1.0"]
    slopes = jit(grad(lambda t: sum(x ** t["a"].right.power for x in tree.leaves(t))))(value)
    assert tree.map(float, slopes) == tree.map(lambda x: 2 * x, value)
    with pytest.raises(ValueError, match="trees differ"):
        tree.map(max, value, {"a": 1})


def test_jit_compiles_once_for_each_static_value_and_shape():
    @functools.partial(jit, static_argnames="kind")
    def reduce(x, kind="sum"):
        return {kind: getattr(x, kind)()}

    assert reduce(np.arange(4), "max") == {"max": 3}
    assert reduce(np.arange(4) + 1, "max") == {"max": 4}
    assert reduce.compile_count() == 1
    assert reduce(np.arange(5), kind="min") == {"min": 0}
    assert reduce(np.arange(5)) == {"sum": 10}
    with pytest.raises(ValueError, match="hashable"):
        reduce(1, ["max"])


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda s: s, lambda s: s),
        (lambda s: ((s,), "name"), lambda s: s[0][0]),
        (lambda s: frozenset([s]), lambda s: next(iter(s))),
        (lambda s: Pair(s, None), lambda s: s.left),
        (Settings, lambda s: s.scale),
    ],
)
def test_static_values_that_are_only_equal_get_their_own_programs(wrap, unwrap):
    scaled = jit(lambda x, s: x * unwrap(s), static_argnums=1)
    for _ in range(2):
        for zero in (0.0, -0.0, np.float32(0.0), np.float32(-0.0)):
            assert np.signbit(scaled(1.0, wrap(zero))) == np.signbit(zero)
        assert [scaled(True, wrap(one)).dtype for one in (1, 1.0, True)] == [np.int32, np.float32, np.bool_]
    assert scaled.compile_count() == 7


def test_static_fields_that_are_only_equal_get_their_own_programs_and_results():
    def scale(model, rows):
        return Scaled(rows * model.power, model.power)

    for compiled in (jit(scale), shoal.shard_sum(scale, 1)):
        for power, dtype in ((1, np.int32), (1.0, np.float32)):
            result = compiled(Scaled(None, power), jnp.arange(2))
            assert (result.weight.dtype, type(result.power)) == (dtype, type(power))


def test_programs_share_the_table_that_they_capture():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    table = np.ones(1_000_000)
    lookup, before = jit(lambda i: jnp.asarray(table)[i].sum()), resident_bytes()
    assert [lookup(np.zeros(n, int)) for n in range(1, 26)] == list(range(1, 26))
    assert resident_bytes() - before < 40 << 20
    table[0] = 2
    assert (lookup(np.zeros(25, int)), lookup(np.zeros(26, int))) == (25, 52)


def test_a_compiled_function_drops_the_programs_that_it_has_not_used_for_longest(monkeypatch):
    monkeypatch.setattr(shoal._programs, "MOST_PROGRAMS", 4)
    scaled = jit(lambda x, settings: x * settings.scale, static_argnums=1)
    references = []
    for scale in range(1, 11):
        references.append(weakref.ref(settings := Settings(scale)))
        assert (scaled(2, settings), scaled(2, Settings(0))) == (2 * scale, 0)
    assert [reference() is not None for reference in references] == [False] * 7 + [True] * 3
    assert scaled.compile_count() == 11
    for size in range(10):
        assert scaled(jnp.ones(size), Settings(3)).sum() == 3 * size
    assert len(scaled.compile_reasons()) <= 4


def test_a_donated_array_is_gone_but_its_numpy_view_is_not():
    x = jnp.arange(1000.0)
    view = np.asarray(x)
    assert jit(lambda x: x + 1, donate_argnums=0)(x)[5] == 6
    assert view[5] == 5
    with pytest.raises(ValueError, match="donated"):
        x + 1


def test_an_exception_passes_through_any_nest_of_transforms():
    class Mine(Exception):
        pass

    def fail(x):
        raise Mine

    with pytest.raises(Mine):
        pmap(vmap(jit(grad(fail))))(jnp.ones((2, 3)))
    assert jnp.ones(()) + 1 == 2
    with pytest.raises(ValueError, match="cond"):
        jit(lambda x: x if x > 0 else -x)(1.0)


def test_derivatives_of_every_kind():
    def cubes(x):
        return (x**3).sum()

    x = jnp.array([1.0, 2.0])
    assert grad(grad(cubes))(2.0) == 12
    assert_allclose(shoal.hessian(cubes)(x), [[6, 0], [0, 12]])
    assert shoal.jvp(cubes, (x,), (jnp.ones(2),)) == (9, 15)
    assert grad(lambda a, b: (a * b, a + b), (0, 1), has_aux=True)(2.0, 3.0) == ((3, 2), 5)
    assert_allclose(grad(shoal.checkpoint(cubes))(x), [3, 12])

    clipped = shoal.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -5, 5),))
    assert_allclose(grad(lambda x: cubes(clipped(x)))(x), [3, 5])


def test_axes_may_differ_within_a_tree():
    columns = np.arange(6.0).reshape(3, 2)
    for transform in (vmap, pmap):
        mapped = transform(
            lambda p: Pair(p.left * p.right, p.right), in_axes=(Pair(1, None),), out_axes=Pair(1, None)
        )
        result = mapped(Pair(columns, 2.0))
        assert_array_equal(result.left, 2 * columns)
        assert result.right == 2


def test_pmap_nests_and_keeps_its_rows_on_their_devices():
    x = jnp.arange(8.0).reshape(2, 4)
    sums = pmap(pmap(lambda x: lax.psum(x, "i") + 100 * lax.axis_index("j"), "j"), "i")(x)
    assert_array_equal(sums, [[4, 106, 208, 310]] * 2)
    assert pmap(jnp.sin)(x.T).devices() == set(shoal.devices()[:4])
    assert shoal.device_put(x, shoal.devices()[3]).devices() == {shoal.devices()[3]}
    with pytest.raises(ValueError, match=r"16 rows.*8 devices"):
        pmap(jnp.sin)(jnp.ones(16))


def test_a_device_says_how_much_memory_is_in_use():
    gc.collect()
    before = shoal.devices()[0].memory_stats()
    x = jnp.arange(2**20) + 1
    after = shoal.devices()[0].memory_stats()
    assert after["bytes_in_use"] - before["bytes_in_use"] == pytest.approx(x.nbytes, rel=0.1)
    assert after["peak_bytes_in_use"] >= after["bytes_in_use"]


def test_shard_sum_gives_the_same_bits_on_any_devices():
    rows = shoal.random.normal(shoal.random.key(0), (50, 7))
    part = grad(lambda w, x: jnp.tanh(x @ w).sum())
    sums = [shoal.shard_sum(part, 6, devices=shoal.devices()[:n])(jnp.ones(7), rows) for n in (1, 4)]
    assert_array_equal(*sums)
    assert_allclose(sums[0], part(jnp.ones(7), rows), rtol=1e-4)


def test_loops_and_branches():
    def collatz(n):
        def step(state):
            return lax.cond(state[0] % 2, lambda n: 3 * n + 1, lambda n: n // 2, state[0]), state[1] + 1

        return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    assert vmap(collatz)(jnp.array([1, 6, 27])).tolist() == [0, 8, 111]
    assert grad(lambda x: lax.fori_loop(0, 3, lambda _, y: y * x, 1.0))(2.0) == 12
    assert jit(lambda n: lax.fori_loop(0, n, lambda i, total: total + i, 0))(5) == 10
    assert lax.scan(lambda total, x: (total + x, total), 0, jnp.arange(4))[1].tolist() == [0, 0, 1, 3]
    assert lax.switch(9, [jnp.sin, jnp.cos, jnp.negative], 2.0) == -2


def test_a_device_scope_pins_ops_under_jit():
    def pinned(x):
        with shoal.device_scope("/cpu:9"):
            return x + 1

    with pytest.raises(ValueError, match="CPU:9"):
        jit(pinned)(1.0)
    assert jit(pinned, placement=shoal.Placement(soft=True))(1.0) == 2


def test_the_tour_finds_the_least_squares_line(run, tmp_path):
    output = run(sys.executable, Path(__file__).parents[2] / "examples" / "pmap_tour.py")
    shown = {
        label: np.array(re.findall(r"[-\d.]+", text), float)
        for label, text in re.findall("(.*): (.*)", output)
    }
    assert_array_equal(shown["pmap, last row"], [326, 335, 344])
    assert_allclose(shown["all shares together"], 1, atol=1e-5)
    assert_allclose(shown["gradient descent"], shown["least squares"], atol=1e-4)
    assert (tmp_path / "regression.png").read_bytes().startswith(b"\x89PNG")


def test_sharded_flags_and_half_floats_keep_their_values():
    mesh = shoal.make_mesh((4,), ("a",))
    flags = shoal.device_put(np.arange(8) > 2, shoal.NamedSharding(mesh, shoal.P("a")))
    assert shoal.jit(lambda x, i: ~x[i])(flags, np.array([1, 5, 6, 7])).tolist() == [
        True,
        False,
        False,
        False,
    ]
    large = shoal.device_put(
        np.array([6e4, 6e4, -6e4, -6e4], np.float16), shoal.NamedSharding(mesh, shoal.P("a"))
    )
    assert shoal.jit(lambda x: x.sum())(large).tolist() == 0


def test_zeros_like_a_varying_value_have_a_gradient_for_each_device():
    def own_slope(x):
        return shoal.grad(lambda shift: ((x + shift) ** 2).sum())(shoal.numpy.zeros_like(x))

    mesh = shoal.make_mesh((4,), ("a",))
    mapped = shoal.shard_map(own_slope, mesh=mesh, in_specs=shoal.P("a"), out_specs=shoal.P("a"))
    assert mapped(np.arange(4, dtype=np.float32)).tolist() == [0, 2, 4, 6]
