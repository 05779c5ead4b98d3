"""`shoal.Trainer` for a PyTorch module."""

import contextlib
import dataclasses
import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch

import shoal
from shoal import _core, optim, tree
from shoal._core import Evaluation, Pass, StepReport
from shoal.data import Source
from shoal.data._source import Stream
from shoal.errors import Error, InvalidArgument
from shoal.torch._changes import Changes
from shoal.torch._check import check_loss, has_same_loss
from shoal.torch._datasets import Collate, Survey, source_of, survey
from shoal.torch._function import Function, Imported, Model, model_of
from shoal.torch._optimizers import imported_optimizer, scheduled_rates
from shoal.torch._splits import imported_splits
from shoal.torch._tensors import shared_tensor, state_of, to_tensor, with_arrays
from shoal.tree import Tree

Options = dict[str, Any]


def _of_batch(function: Function) -> Function:
    """`function(module, batch)`. As for `shoal.Trainer`, it gets a tuple's parts if it has room for them."""
    parameters = inspect.signature(function).parameters.values()
    needed = [each for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
    takes_parts = len(needed) > 2 or any(each.kind is each.VAR_POSITIONAL for each in needed)

    def call(module: torch.nn.Module, batch: Tree) -> Any:
        parts = batch if takes_parts and isinstance(batch, tuple) else (batch,)
        return function(module, *parts)

    return call


def _with_detached_metrics(loss: Function) -> Function:
    """A parameter that only a metric reads then has no gradient, as in PyTorch."""

    def call(module: torch.nn.Module, batch: Tree) -> Any:
        match loss(module, batch):
            case (value, {**metrics}):
                return value, tree.map(lambda x: x.detach() if torch.is_tensor(x) else x, metrics)
            case result:
                return result

    return call


def _for_engine(imported: Imported) -> Function:
    def call(model: Model, batch: Tree, pass_: Pass) -> Any:
        return imported(model, batch, pass_=pass_)

    return call


def _batch_size(options: Options) -> int:
    """One that is not valid is left for `shoal.Trainer` to refuse."""
    return max(int(options.get("batch_size") or _core.default_batch_size()), 1)


def _check_module(module: torch.nn.Module) -> None:
    if not any(part.training for part in module.modules()):
        warnings.warn("the module trains in evaluation mode, without dropout. See its train().", stacklevel=4)
    for name, x in module.named_parameters():
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise InvalidArgument(f'"{name}" has a hook, which Shoal would not call. Remove it.')


def _warn_of(data: Survey) -> None:
    if data.lengths_vary and not data.ignores_padding:
        warnings.warn(
            "the loss depends on how far a batch is padded, so each length is compiled by itself, and by "
            "default a batch is one shard. For more speed, mask the padding or pad to one length.",
            stacklevel=4,
        )


def _shards_for(data: Survey, options: Options) -> Options:
    """Each shard is collated by itself, so some datasets need a default of their own."""
    is_open = not options.get("shards") and not options.get("mesh")
    return {"shards": 1} if is_open and data.lengths_vary and not data.ignores_padding else {}


class Trainer:
    """Trains a PyTorch module with `shoal.Trainer`, whose options and other methods it has.

    The loss is PyTorch code: `loss(module, batch)`, or `loss(module, x, y)` for a batch that is a tuple.
    It is traced in the modes that the module has when a run begins, and in evaluation mode for validation.

    `optimizer` is SGD, Adam or AdamW of `torch.optim`, or one of `shoal.optim`. It is only read, and so is
    `scheduler`, which advances after each step or each epoch. `max_grad_norm` and `max_grad_value` clip as
    `clip_grad_norm_` and `clip_grad_value_` do.

    Data is a tree of tensors or arrays, a `data.Source` or `data.Dataset`, or a map-style Dataset of
    PyTorch's for `collate_fn`.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        loss: Function,
        optimizer: torch.optim.Optimizer | optim.Optimizer,
        data: Any = None,
        *,
        scheduler: torch.optim.lr_scheduler.LRScheduler | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        collate_fn: Collate | None = None,
        **options: Any,
    ) -> None:
        if scheduler_interval not in ("step", "epoch"):
            raise InvalidArgument(f'scheduler_interval is {scheduler_interval!r}. Use "step" or "epoch".')
        if scheduler is not None and isinstance(optimizer, optim.Optimizer):
            raise InvalidArgument(
                "a scheduler needs a PyTorch optimizer. Give Shoal's a schedule as its rate."
            )
        self._module = module
        self._loss = _with_detached_metrics(_of_batch(loss))
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._schedules_epochs = scheduler_interval == "epoch"
        self._clipping = [] if max_grad_value is None else [optim.clip(max_grad_value)]
        self._clipping += [] if max_grad_norm is None else [optim.clip_by_global_norm(max_grad_norm)]
        self._collate = collate_fn
        self._options = self._run_options = options
        self._callbacks: list[Callable[[StepReport], object]] = []
        self._data: tuple[Any, Any] | None = None
        self._run: shoal.Trainer | None = None
        self._module_is_behind = False
        self._buckets = False
        if data is not None:
            self._start((data, None), options)

    def _source(self, x: Any, y: Any = None, options: Options | None = None) -> Source:
        """With `options`, it is to be trained on in a run that has those."""
        seed = (self._run_options if options is None else options).get("seed") or 0
        return source_of(x, y, self._collate, seed, self._buckets, trains=options is not None)

    def _optimizer_for(self, source: Source, options: Options) -> tuple[optim.Optimizer, set[str]]:
        """And the names of the parameters that it updates."""
        if isinstance(self._optimizer, optim.Optimizer):
            return self._optimizer, {name for name, _ in self._module.named_parameters()}
        if self._scheduler is None:
            return imported_optimizer(self._optimizer, self._module)
        if isinstance(source, Stream) and (self._schedules_epochs or not options.get("steps")):
            raise InvalidArgument(
                "a schedule has to be known in advance, and the length of a Dataset is not. "
                'Set steps, and scheduler_interval="step".'
            )
        epoch = math.ceil(source.size / _batch_size(options))
        steps = options.get("steps") or epoch * (options.get("epochs") or 1)
        interval = epoch if self._schedules_epochs else 1
        rates = scheduled_rates(self._optimizer, self._scheduler, max(math.ceil(steps / interval), 1))
        return imported_optimizer(self._optimizer, self._module, rates, interval)

    def _start(self, data: tuple[Any, Any], options: Options) -> None:
        """Begins a run from the module as it is now."""
        self.close()
        self._buckets = False
        module, source = self._module, self._source(*data, options)
        optimizer, optimized = self._optimizer_for(source, options)
        _check_module(module)
        model, imported = model_of(module), Imported(module, self._loss)
        found = survey(data[0], self._collate, functools.partial(has_same_loss, module, self._loss))
        if found.ignores_padding:
            self._buckets = True
            source = self._source(*data, options)
        rows = source.size if isinstance(source, Stream) else _batch_size(options)
        changing = check_loss(module, self._loss, imported, model, source, rows)
        # PyTorch's optimizers skip a parameter without a gradient, so not even weight decay changes it.
        fixed = (model.keys() - changing) | ({name for name, _ in module.named_parameters()} - optimized)
        frozen = options.get("frozen") or []
        own: Any = options | {"frozen": [*([frozen] if isinstance(frozen, str) else frozen), *sorted(fixed)]}
        own |= _shards_for(found, options)
        if isinstance(mesh := options.get("mesh"), shoal.Mesh):
            own["mesh"] = dataclasses.replace(mesh, splits=imported_splits(mesh.splits, module))
        optimizer = optim.chain(*self._clipping, optimizer) if self._clipping else optimizer
        self._run = shoal.Trainer(model, _for_engine(imported), optimizer, source, **own)
        _warn_of(found)
        # A stream has taken its first batch, which a queue would not give again.
        self._imported, self._data = imported, (source, None) if isinstance(source, Stream) else data
        self._changes = Changes(module, self._optimizer)
        self._types = {name: shoal.ShapeDtypeStruct(x.shape, x.dtype) for name, x in model.items()}
        # Starting again is meant for this run alone.
        self._options = self._options | {"overwrite": False}
        self._run_options = options | {"overwrite": False}
        # A resumed run has other weights from the start.
        self._module_is_behind = self._run.steps_done > 0
        report = weakref.WeakMethod(self._report)
        self._run.on_step(lambda step: method(step) if (method := report()) else None)

    def _report(self, step: StepReport) -> None:
        self._module_is_behind = True
        for callback in self._callbacks:
            callback(step)
        if self._callbacks:
            self._refuse_changes()

    def _refuse_changes(self) -> None:
        # Reading all weights at every step would be slow, so that is done only after the module got them.
        self._changes.refuse(by_value=not self._module_is_behind)

    def _run_has_the_weights(self) -> bool:
        """It has not once the user has changed the module, as `load_state_dict` does."""
        tensors = state_of(self._module).items()
        return self._run is not None and not self._changes.among(tensors, by_value=True)

    def _weights(self) -> Model:
        model: Model = self._running().model if self._run_has_the_weights() else model_of(self.module)
        return model

    def _running(self) -> shoal.Trainer:
        if self._run is None:
            raise InvalidArgument("the Trainer has no data yet. Pass data to it, or to its fit.")
        return self._run

    def fit(self, x: Any = None, y: Any = None, *, validation: Any = None, **options: Any) -> Any:
        """As `shoal.Trainer.fit`. The module then holds the trained weights and buffers.

        With data or options, it begins a new run from the module as it is then, with a new optimizer state
        and from the start of the schedule.
        """
        keywords = options.keys() & inspect.signature(shoal.Trainer.fit).parameters.keys()
        of_fit = {name: options.pop(name) for name in keywords}
        self._collate = options.pop("collate_fn", self._collate)
        if (data := (x, y) if x is not None else self._data if options else None) is not None:
            kept = self._run_options if x is None else self._options
            if options.keys() & {"steps", "epochs"}:
                kept = kept | {"steps": 0, "epochs": 0}
            self._start(data, kept | options)
        run, held_out = self._running(), None if validation is None else self._source(validation)
        self._refuse_changes()
        if held_out is not None:
            # Evaluation mode is another graph, whose refusal must not wait for the end of an epoch.
            evaluate = functools.partial(self._imported, pass_=Pass.evaluation())
            shoal.eval_shape(evaluate, self._types, held_out.read(range(min(held_out.size, 2))))
        try:
            result = run.fit(validation=held_out, **of_fit)
        except BaseException:
            with contextlib.suppress(Error):
                self._update_module()
            raise
        # Early stopping may have gone back to the best weights.
        self._module_is_behind = True
        self._update_module()
        return result

    def step(self) -> StepReport:
        """Trains on the next batch. The weights reach the module with `close`, or through `module`."""
        run = self._running()
        self._refuse_changes()
        if self._scheduler is not None and run.steps_done >= run.total_steps:
            raise InvalidArgument(f"the schedule has ended after {run.total_steps} steps. Set more `steps`.")
        return run.step()

    def on_step(self, callback: Callable[[StepReport], object]) -> None:
        """Adds a function to call after each step."""
        self._callbacks.append(callback)

    def _update_module(self) -> None:
        if not self._module_is_behind:
            return
        self._module_is_behind = False
        model, tensors = self._running().model, state_of(self._module)
        # What the user has loaded or replaced since is newer than the run's. Any call may change a buffer.
        if self._changes.among(self._module.named_parameters(), by_value=False):
            for name in self._changes.among(tensors.items(), by_value=False):
                del tensors[name]
        try:
            with torch.no_grad():
                for name, tensor in tensors.items():
                    tensor.copy_(shared_tensor(model[name]))
            self._changes.accept(tensors.items())
        except Error:
            # A mesh that spans workers gathers its weights only for the first, or for those with a folder.
            if shoal.process_index() == 0:
                raise

    @property
    def module(self) -> torch.nn.Module:
        """The module, after it has been given the current weights and buffers."""
        self._update_module()
        return self._module

    def evaluate(self, x: Any, y: Any = None) -> Evaluation:
        """The loss over all examples, with the module in evaluation mode."""
        if self._run_has_the_weights():
            return self._running().evaluate(self._source(x, y))
        loss = _for_engine(Imported(self._module, self._loss))
        return shoal.evaluate(model_of(self.module), loss, self._source(x, y))

    def predict(self, function: Function, x: Any) -> Any:
        """`function(module, batch)` in evaluation mode, as tensors with one row for each example."""
        model = self._weights()
        forward = _for_engine(Imported(self._module, _of_batch(function)))
        return tree.map(to_tensor, shoal.predict(model, forward, self._source(x)))

    def save_model(self, folder: Any, forward: Function, example: Any, labels: Sequence[object] = ()) -> None:
        """As `shoal.Trainer.save_model`, for `forward(module, x)` in evaluation mode."""
        model = self._weights()
        imported = functools.partial(Imported(self._module, _of_batch(forward)), pass_=Pass.evaluation())
        shoal.save_model(folder, model, imported, with_arrays(example), labels)

    def close(self) -> None:
        """Gives the module the current weights, and unlocks the run folder."""
        if self._run is not None:
            self._update_module()
            self._run.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(shoal.Trainer, name):
            raise AttributeError(f"a shoal.torch.Trainer has no attribute {name!r}")
        return getattr(self._running(), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
