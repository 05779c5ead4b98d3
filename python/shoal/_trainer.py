"""Training whose result is a function of model, data, seed, batch and shards alone."""

import inspect
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from shoal import _core, tree
from shoal._callbacks import Callbacks
from shoal._convert import as_float, flatten_arrays, named_arrays, operand
from shoal._core import Array, Evaluation, Pass, StepReport, TrainingSummary
from shoal._options import OPTIONS_HELP, Options, engine_options
from shoal._progress import is_watched, progress_bar
from shoal._tracing import Results, check_same_structure
from shoal._weights import Path, save_model
from shoal.data import Source
from shoal.data._source import Stream, source_of
from shoal.errors import InvalidArgument
from shoal.nn import Loss
from shoal.numpy import float32
from shoal.optim import Optimizer
from shoal.tree import PyTreeDef, Tree

Function = Callable[..., Any]


def _caller(function: Function) -> Callable[[Tree, Tree, Pass], Any]:
    """`function` gets the pass if it has a parameter `pass_`, and a tuple's parts if it has room for them."""
    parameters = dict(inspect.signature(function).parameters)
    takes_pass = parameters.pop("pass_", None) is not None
    needed = [p for p in parameters.values() if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    takes_parts = len(needed) > 2 or any(p.kind is p.VAR_POSITIONAL for p in needed)

    def call(model: Tree, batch: Tree, pass_: Pass) -> Any:
        parts = batch if takes_parts and isinstance(batch, tuple) else (batch,)
        return function(model, *parts, **({"pass_": pass_} if takes_pass else {}))

    return call


def _sums(result: Any) -> tuple[Array, Array | None, dict[str, Array]]:
    """The fields of an nn.Loss. A scalar has no count: the engine sees how it combines the rows."""
    if isinstance(result, Loss):
        return as_float(result.sum), as_float(result.count), tree.map(as_float, result.metrics)
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        return _with_metrics(*result)
    if isinstance(result, tuple | list | dict | None):
        raise TypeError(
            f"the loss is a {type(result).__name__}. Return a scalar, each example's loss or an nn.Loss, "
            "alone or in a pair with a dict of metrics."
        )
    losses = as_float(result)
    return (losses, None, {}) if losses.ndim == 0 else (losses.sum(), float32(losses.size), {})


def _with_metrics(loss: Any, metrics: Mapping[str, Any]) -> tuple[Array, None, dict[str, Array]]:
    """Each metric combines the rows in its own way, so the loss becomes a plain scalar like them."""
    for name in metrics:
        if not isinstance(name, str) or name == "loss":
            raise InvalidArgument(f'a metric is named {name!r}. Name it with a text other than "loss".')
    total, count, sums = _sums(loss)
    if count is not None:
        total, sums = Loss(total, count).mean(), {name: Loss(x, count).mean() for name, x in sums.items()}
    values = {name: as_float(value) for name, value in metrics.items()}
    return total, None, sums | {name: x.mean() if x.ndim > 0 else x for name, x in values.items()}


def _flat_loss(loss: Function, structure: PyTreeDef, source: Source) -> Function:
    call = _caller(loss)

    def flat(leaves: list[Array], batch: list[Array], pass_: Pass) -> tuple[Any, ...]:
        model = structure.unflatten(leaves)
        sums = _sums(call(model, source.structure.unflatten(batch), pass_))
        after, changed = flatten_arrays(model)
        check_same_structure("the model before and after the loss", structure, changed)
        return after, *sums

    return flat


def evaluate(model: Tree, loss: Function, x: Tree, y: Tree = None, *, batch_size: int = 128) -> Evaluation:
    """Scores each example once, in an evaluation pass. The loss and the data are as for a Trainer."""
    leaves, structure = flatten_arrays(model)
    source = source_of(x, y)
    return _core.evaluate(leaves, _flat_loss(loss, structure, source), source.engine, batch_size)


def predict(model: Tree, function: Function, x: Tree, *, batch_size: int = 128) -> Any:
    """`function(model, batch)` for every example, in order. It returns a tree with one row for each."""
    leaves, structure = flatten_arrays(model)
    source, call, results = source_of(x), _caller(function), Results()

    def flat(inputs: Sequence[Array]) -> tuple[list[Array], int]:
        own, batch = (
            structure.unflatten(inputs[: len(leaves)]),
            source.structure.unflatten(inputs[len(leaves) :]),
        )
        return results.flatten(call(own, batch, Pass.evaluation()))

    return results.unflatten(_core.predict(leaves, flat, source.engine, batch_size))


# By run folder, those whose `fit` has ended. They yield to a new one, as when a notebook's cell runs again.
_resting: "weakref.WeakValueDictionary[str, Trainer]" = weakref.WeakValueDictionary()


class Trainer:
    """Trains any tree of arrays, on all devices and processes. Use it from one thread at a time.

    The loss is `loss(model, batch)`, or `loss(model, x, y)` for a batch that is a tuple, and gets an
    `nn.Pass` if it has a parameter `pass_`. It returns a scalar, each example's loss, or an `nn.Loss`,
    and a step is that on the whole batch. It may return `(loss, metrics)`, with a dict of scalars or of
    values to average. Leaves that it reassigns, such as running statistics, get no gradient.

    `data` is a tree of arrays, a `data.Source`, or a `data.Dataset` whose elements are batches. It can be
    left for `fit`. The options are:

    """

    __doc__ = f"{__doc__}".rstrip(" ") + OPTIONS_HELP

    def __init__(
        self,
        model: Tree,
        loss: Function,
        optimizer: Optimizer,
        data: Tree = None,
        **options: Any,
    ) -> None:
        engine_options(options)
        self._model: Tree = tree.map(operand, model)
        self._structure = tree.structure(model)
        self._loss = loss
        self._optimizer = optimizer
        self._options = self._run_options = options
        self._folder = ""
        self._callbacks: list[Callable[[StepReport], object]] = []
        self._engine: _core.Trainer | None = None
        self._source = None if data is None else source_of(data, trains=True)
        if self._source is not None:
            self._start(self._source, options)

    def _start(self, source: Source, options: Options) -> None:
        """Begins a run from the current weights."""
        resolved = engine_options(options)
        self.close()
        # Starting again is meant for this run alone.
        self._options = self._options | {"overwrite": False}
        self._run_options = options | {"overwrite": False}
        self._folder = os.path.realpath(options["out"]) if options.get("out") else ""
        if (earlier := _resting.get(self._folder)) is not None:
            earlier.close()
        named, structure = named_arrays(self._model)
        statics = {
            path: str(value) for path, value in structure.static_fields().items() if not callable(value)
        }
        self._functions = Callbacks()
        loss = self._functions.weak(_flat_loss(self._loss, structure, source))
        if log := options.get("log"):
            resolved.log = self._functions.weak(log)
        self._engine = _core.trainer(
            list(named.values()),
            list(named),
            statics,
            loss,
            source.engine,
            source.batches if isinstance(source, Stream) else None,
            self._optimizer.engine,
            resolved,
            options.get("timeout"),
        )
        self._source = source
        # The first weights would otherwise stay in memory beside the trained ones.
        self._model = None
        # The engine's reference is hidden from the garbage collector, so it must not close a cycle.
        report = weakref.WeakMethod(self._report)
        self._engine.on_step(lambda step: method(step) if (method := report()) else None)

    def _report(self, step: StepReport) -> None:
        try:
            for callback in self._callbacks:
                callback(step)
        except KeyboardInterrupt:
            self.save_checkpoint()
            raise

    def _running(self) -> _core.Trainer:
        if self._engine is None:
            raise InvalidArgument("the Trainer has no data, or is closed. Pass data to it, or to its fit.")
        return self._engine

    def fit(
        self,
        x: Tree = None,
        y: Tree = None,
        *,
        validation: Tree = None,
        progress: bool | None = None,
        **options: Any,
    ) -> TrainingSummary:
        """Takes the remaining steps, then writes a checkpoint, the final weights and the summary to `out`.

        With data or options, it begins a new run from the current weights, with a new optimizer state.
        Options without data amend the last run's. Ctrl-C saves a checkpoint, and a call with neither goes on.

        `progress` turns the progress bar on or off. By default it shows in a terminal and in a notebook.
        The summary's `history` has the loss and the metrics by step.
        """
        if x is not None or (options and self._source is not None):
            kept = self._run_options if x is None else self._options
            if options.keys() & {"steps", "epochs"}:
                kept = kept | {"steps": 0, "epochs": 0}
            self._start(source_of(self._source if x is None else x, y, trains=True), kept | options)
        held_out = None if validation is None else source_of(validation)
        loss = _flat_loss(self._loss, self._structure, held_out) if held_out else self._loss
        engine = self._running()
        _resting.pop(self._folder, None)
        try:
            with ExitStack() as stack:
                if is_watched() if progress is None else progress:
                    show = stack.enter_context(progress_bar(*engine.progress()[:2]))
                    self._callbacks.append(show)
                    stack.callback(self._callbacks.remove, show)
                return engine.fit(loss, held_out.engine if held_out else None)
        finally:
            if self._folder:
                _resting[self._folder] = self

    def step(self) -> StepReport:
        """Trains on the next batch. Raises Diverged, with the model unchanged, if the loss is not finite."""
        return self._running().step()

    def on_step(self, callback: Callable[[StepReport], object]) -> None:
        """Adds a function to call after each step. It may use the Trainer, except to train."""
        self._callbacks.append(callback)

    def stop(self) -> None:
        """From a callback: makes `fit` finish now, as if this were the last step."""
        self._running().stop()

    def save_checkpoint(self) -> None:
        """For loops around `step`. It does nothing without `out`."""
        self._running().save_checkpoint()

    @property
    def model(self) -> Any:
        """The current weights, which later steps leave alone."""
        return self._model if self._engine is None else self._structure.unflatten(self._engine.leaves())

    def evaluate(self, x: Tree, y: Tree = None) -> Evaluation:
        """`shoal.evaluate` with the current weights."""
        if self._engine is None:
            return evaluate(self._model, self._loss, x, y)
        source = source_of(x, y)
        return self._engine.evaluate(_flat_loss(self._loss, self._structure, source), source.engine)

    def predict(self, function: Function, x: Tree) -> Any:
        """`shoal.predict` with the current weights."""
        return predict(self.model, function, x)

    def save_model(
        self, folder: Path, forward: Function, example: Tree, labels: Sequence[object] = ()
    ) -> None:
        """`shoal.save_model` with the current weights. A parameter `pass_` gets an evaluation pass."""
        call = _caller(forward)
        save_model(folder, self.model, lambda model, x: call(model, x, Pass.evaluation()), example, labels)

    @property
    def steps_done(self) -> int:
        """Since the run began."""
        return self._running().progress()[0]

    @property
    def total_steps(self) -> int:
        """Where `fit` ends, or 0 if only the end of a Dataset will tell."""
        return self._running().progress()[1]

    @property
    def shards(self) -> int:
        """How many parts a batch is cut into. Equal shards give the same bits on any devices."""
        return self._running().progress()[2]

    def close(self) -> None:
        """Unlocks the run folder, and keeps only the weights."""
        if self._engine is not None:
            self._model = self.model
            self._engine.close()
            self._engine = None
            _resting.pop(self._folder, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
