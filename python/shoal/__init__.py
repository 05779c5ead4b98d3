"""Shoal trains neural networks on many devices and machines, with the same bits on any number of them.

The transforms, `numpy`, `lax`, `random`, `tree`, `sharding` and `nn` take JAX's arguments, and `optim`
takes optax's.
"""

from shoal import (
    _core,
    config,
    data,
    debug,
    distributed,
    flow,
    lax,
    models,
    nn,
    numpy,
    optim,
    random,
    sharding,
    tasks,
    tree,
    tree_util,
    typing,
)
from shoal._compile import Compiled, Placement, jit, pmap, shard_sum
from shoal._core import Array, Device, Evaluation, StepReport, TensorSplits, TrainingSummary
from shoal._devices import (
    block_until_ready,
    default_backend,
    device_count,
    device_get,
    device_put,
    device_put_replicated,
    device_put_sharded,
    devices,
    local_device_count,
    local_devices,
    process_count,
    process_index,
    replicate,
    shard,
)
from shoal._options import LocalOptions, Mesh, ParameterServerOptions
from shoal._profile import Profiler
from shoal._scopes import OpInfo, device_scope, named_scope
from shoal._shard_map import shard_map
from shoal._trainer import Trainer, evaluate, predict
from shoal._transforms import (
    ShapeDtypeStruct,
    checkpoint,
    custom_vjp,
    eval_shape,
    grad,
    graph_text,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    mixed_precision,
    value_and_grad,
    vjp,
    vmap,
)
from shoal._weights import load_run, load_weights, save_model, save_weights
from shoal.errors import (
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Diverged,
    Error,
    InvalidArgument,
    IoError,
    OutOfMemory,
    OutOfRange,
    TaskLost,
    WorkerLost,
)
from shoal.sharding import NamedSharding, P, make_mesh, set_mesh

jacobian = jacrev
remat = checkpoint
__version__: str = _core.version

__all__ = [
    "Array", "Cancelled", "Compiled", "DataLoss", "DeadlineExceeded", "Device", "Diverged", "Error",
    "Evaluation", "InvalidArgument", "IoError", "LocalOptions", "Mesh", "NamedSharding", "OpInfo",
    "OutOfMemory", "OutOfRange", "P", "ParameterServerOptions", "Placement", "Profiler", "ShapeDtypeStruct",
    "StepReport", "TaskLost", "TensorSplits", "Trainer", "TrainingSummary", "WorkerLost",
    "block_until_ready", "checkpoint",
    "config", "custom_vjp", "data", "debug", "default_backend", "device_count", "device_get", "device_put",
    "device_put_replicated", "device_put_sharded", "device_scope", "devices", "distributed", "eval_shape",
    "evaluate", "flow", "grad", "graph_text", "hessian", "jacfwd", "jacobian", "jacrev", "jit", "jvp", "lax",
    "load_run", "load_weights", "local_device_count", "local_devices", "make_mesh", "mixed_precision",
    "models", "named_scope", "nn", "numpy", "optim", "pmap", "predict", "process_count", "process_index",
    "random", "remat", "replicate", "save_model", "save_weights", "set_mesh", "shard", "shard_map",
    "shard_sum", "sharding", "tasks", "tree", "tree_util", "typing", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
