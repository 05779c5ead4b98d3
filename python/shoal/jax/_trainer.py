"""`shoal.Trainer` for a model, a loss and an optimizer that are JAX code."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import jax

import shoal
from shoal.data._source import Stream
from shoal.errors import InvalidArgument
from shoal.jax._arrays import to_jax, to_shoal
from shoal.jax._data import count_of, first_examples, joined, numbered
from shoal.jax._function import Traced
from shoal.jax._objective import STEP, Imported, Model
from shoal.jax._optimizer import ImportedOptimizer
from shoal.jax._splits import splits_by_path
from shoal.tree import Tree

Function = Callable[..., Any]
Options = dict[str, Any]

# The loss is compared with JAX's on this many examples, which bounds the time and the memory that it takes.
_CHECKED_EXAMPLES = 8
# That of `shoal.Trainer`. Only a loss that needs whole batches is traced on it here.
_DEFAULT_BATCH = 32
# Sets a loss's keys apart from those that its first weights may have taken from the same seed.
_KEY_STREAM = 0x6C6F7373


def _held_out(function: Imported, x: Tree, y: Tree = None) -> Tree:
    """The data of an evaluation by `function`."""
    return numbered(joined(x, y)) if function.may_draw else joined(x, y)


class Trainer:
    """Trains a JAX tree or an Equinox or NNX module, with all the options and methods of `shoal.Trainer`.

    The loss is `loss(model, batch)`, or `loss(model, x, y)` for a batch that is a tuple. It also gets
    whichever of these it has a parameter for:

    - `key`: a new key in each step, `jax.random.fold_in(key, step)`. By default `key` follows from `seed`.
    - `train`: False while the Trainer evaluates or predicts.
    - `state`: a tree that is not trained, such as batch statistics. The loss returns `(loss, new_state)`.

    The optimizer is an optax transformation, or one of `shoal.optim`. With the option `dtype="bf16"`, the
    operands of float32 products are rounded to bfloat16, unless their `precision` asks for more.
    """

    def __init__(
        self,
        model: Tree,
        loss: Function,
        optimizer: Any,
        data: Tree = None,
        *,
        state: Tree = None,
        key: Any = None,
        **options: Any,
    ) -> None:
        self._model, arrays = Model.of(model, state)
        self._loss = Imported(loss, self._model, is_loss=True)
        self._optax = None
        if not isinstance(optimizer, shoal.optim.Optimizer):
            self._optax = ImportedOptimizer(optimizer, self._model.weights)
            optimizer = shoal.optim.custom(self._optax.init, self._optax.update)
        if self._loss.takes_key:
            arrays[STEP] = shoal.numpy.int32(0)
        self._key = None if key is None else to_shoal(key, key.dtype)
        self._options = self._run_options = options
        self._data = data = joined(data, trains=True)
        own = self._begin(arrays, data, options)
        self._trainer = shoal.Trainer(arrays, self._loss, optimizer, data, **own)

    def _trace(self, data: Tree, options: Options) -> tuple[Traced, Tree]:
        rows = data.size if isinstance(data, Stream) else max(options.get("batch_size") or _DEFAULT_BATCH, 1)
        if rows > _CHECKED_EXAMPLES:
            try:
                return self._loss.trace_batch(batch := first_examples(data, _CHECKED_EXAMPLES)), batch
            except Exception:  # It may work only on whole batches. Any other error comes again below.
                pass
        return self._loss.trace_batch(batch := first_examples(data, rows)), batch

    def _begin(self, arrays: dict[str, Any], data: Tree, options: Options) -> Options:
        """Imports and checks the loss for a new run, and gives its options as `shoal.Trainer` takes them."""
        own = dict(options)
        if (dtype := own.pop("dtype", "f32")) not in ("f32", "bf16"):
            raise InvalidArgument(f'dtype is {dtype!r}. Choose "f32" or "bf16".')
        if isinstance(frozen := own.get("frozen") or (), str):
            raise TypeError(f"frozen is {frozen!r}, but has to be a list of paths, such as [{frozen!r}].")
        self._loss.forget(train=True)
        if self._optax is not None:
            self._optax.forget()
        # What is no data at all, `shoal.Trainer` refuses in its own words.
        if count_of(data):
            traced, batch = self._trace(data, own)
            self._loss.check(traced, arrays, batch)
            own["frozen"] = [*frozen, *self._loss.idle_paths(traced)]
            if isinstance(mesh := own.get("mesh"), shoal.Mesh):
                shapes = {path: self._model.types[path].shape for path in self._loss.weights_in_order(traced)}
                own["mesh"] = replace(mesh, splits=splits_by_path(mesh.splits, shapes))
        seeded = shoal.random.fold_in(shoal.random.key(own.get("seed") or 0), _KEY_STREAM)
        self._model.key = seeded if self._key is None else self._key
        self._model.rounds_products = dtype == "bf16"
        return own

    def fit(self, x: Tree = None, y: Tree = None, **options: Any) -> Any:
        """As `shoal.Trainer.fit`. A new run first compares the imported loss with JAX's on a few examples."""
        of_this_call = inspect.signature(self._trainer.fit).parameters
        given = {name: value for name, value in options.items() if name not in of_this_call}
        x = None if x is None else joined(x, y, trains=True)
        if x is not None or (given and self._data is not None):
            data = self._data if x is None else x
            run_options = (self._run_options if x is None else self._options) | given
            own = self._begin(self._trainer.model, data, run_options)
            self._data, self._run_options = data, run_options
            options |= {name: own[name] for name in ("frozen", "mesh") if name in own}
        options.pop("dtype", None)
        if options.get("validation") is not None:
            self._loss.forget(train=False)
            options["validation"] = _held_out(self._loss, options["validation"])
        return self._trainer.fit(x, **options)

    def evaluate(self, x: Tree, y: Tree = None) -> Any:
        """As `shoal.Trainer.evaluate`."""
        self._loss.forget(train=False)
        return self._trainer.evaluate(_held_out(self._loss, x, y))

    @property
    def model(self) -> Any:
        """The current weights, in a new tree or module of the kind that was given."""
        return self._model.weights.to_jax(self._trainer.model)

    @property
    def state(self) -> Any:
        """The current state, in the tree that was given."""
        return self._model.state.to_jax(self._trainer.model)["state"]

    def predict(self, function: Function, x: Tree) -> Any:
        """`function(model, batch)` for every example. It may name `state`, `key` and `train` too."""
        forward = Imported(function, self._model, is_loss=False)
        rows = self._trainer.predict(forward, _held_out(forward, x))
        return jax.tree.map(lambda own: to_jax(own, own.dtype), rows)

    def save_model(
        self, folder: Any, forward: Function, example: Tree, labels: Sequence[object] = ()
    ) -> None:
        """As `shoal.Trainer.save_model`, for a `forward` that is JAX code, as for `predict`."""
        self._trainer.save_model(folder, Imported(forward, self._model, is_loss=False), example, labels)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._trainer, name)

    def __dir__(self) -> list[str]:
        return sorted(
            {*super().__dir__(), *(name for name in dir(self._trainer) if not name.startswith("_"))}
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._trainer.close()
