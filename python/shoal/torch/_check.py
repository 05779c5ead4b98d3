"""Before a run, the imported loss is compared with PyTorch's own."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch

from shoal import _core, tree
from shoal import numpy as snp
from shoal._compile import jit
from shoal._core import Array
from shoal._importing import check_imported_loss, unsupported
from shoal.data import Source
from shoal.torch._export import TORCH_LOCK
from shoal.torch._function import Imported, Model
from shoal.torch._random import FixedDraws, FixedDrawsInTorch
from shoal.torch._tensors import as_input, to_tensor
from shoal.tree import Tree

_FEW_ROWS = 4
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-3, 5e-2
_ROUNDING, _ROUNDING_IN_16_BITS = 1e-5, 2e-3


def _value_of(result: Any) -> Any:
    """A loss may come with metrics."""
    return result[0] if isinstance(result, tuple | list) and result else result


def _refuse_gradient(_: object) -> torch.Tensor:
    raise unsupported("grad", None, "Shoal takes no gradient inside the loss")


def _loss_in_torch(module: torch.nn.Module, loss: Callable[..., Any], batch: Tree) -> float:
    """Leaves the buffers and the random generator as they were."""
    device = next((tensor.device for tensor in module.parameters()), None)
    tensors = tree.map(lambda x: to_tensor(as_input(x)).to(device), batch)
    buffers = [(part, dict(part._buffers)) for part in module.modules()]
    try:
        for part, own in buffers:
            part._buffers.update({name: x.clone() for name, x in own.items() if x is not None})
        # Some layers take another path without gradients. No backward pass follows, so nothing is kept.
        keep_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_gradient)
        with TORCH_LOCK, torch.random.fork_rng([]), torch.enable_grad(), keep_nothing, FixedDrawsInTorch():
            value = _value_of(loss(module, tensors))
    finally:
        for part, own in buffers:
            part._buffers.update(own)
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"the loss is a {type(value).__name__}. Return a tensor, such as `outputs.loss`.")
    return float(value.detach().double().mean())


def has_same_loss(
    module: torch.nn.Module, loss: Callable[..., Any], batch: Tree, others: Sequence[Tree]
) -> bool:
    """Whether any of `others` has the loss of `batch`, to rounding. One that the loss fails on has not."""

    def of(batch: Tree) -> float:
        # The rounding of autocast would hide a small difference.
        with (
            mock.patch("torch.set_autocast_enabled"),
            contextlib.suppress(IndexError, RuntimeError, ValueError),
        ):
            return _loss_in_torch(module, loss, batch)
        return math.nan

    tolerance = _ROUNDING_IN_16_BITS if any(x.itemsize == 2 for x in module.parameters()) else _ROUNDING
    own = of(batch)
    return any(math.isclose(of(other), own, rel_tol=tolerance) for other in others)


def check_loss(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    imported: Imported,
    model: Model,
    source: Source,
    batch_size: int,
) -> set[str]:
    """`imported` is `loss(module, batch)`. Gives the names in `model` that a step would change."""
    changing: set[str] = set()
    tolerances = []

    def imported_loss(model: Model, batch: Tree) -> Array:
        after = dict(model)
        result, program = imported.run(after, ((batch,), {}), lambda _: FixedDraws(), False, False)
        changing.update(
            program.export.with_gradients, (name for name in model if after[name] is not model[name])
        )
        is_rough = program.graph.autocasts or any(x.itemsize == 2 for x in model.values())
        tolerances.append(_TOLERANCE_IN_16_BITS if is_rough else _TOLERANCE)
        return snp.mean(_core.astype(_value_of(result), _core.DType.f32))

    whole = min(batch_size, source.size)
    try:
        # A whole batch may be more than one device can hold.
        batch = source.read(range(min(whole, _FEW_ROWS)))
        theirs = _loss_in_torch(module, loss, batch)
    except (RuntimeError, ValueError):
        if whole <= _FEW_ROWS:
            raise
        batch = source.read(range(whole))
        theirs = _loss_in_torch(module, loss, batch)
    ours = float(jit(imported_loss)(model, batch))
    check_imported_loss("PyTorch", theirs, ours, tolerances[0])
    return changing
