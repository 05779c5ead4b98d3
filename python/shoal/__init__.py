"""Shoal trains neural networks on many devices and machines, with the same bits on any number of them.

The transforms, `numpy`, `lax`, `random`, `tree` and `nn` take JAX's arguments, and `optim` takes optax's.
"""

from shoal import _core, config, data, distributed, flow, lax, nn, numpy, optim, random, tree, tree_util
from shoal._core import Array, Device, Evaluation, StepReport, TensorSplits, TrainingSummary
from shoal._compile import Placement, Compiled, jit, pmap, shard_sum
from shoal._devices import (
    default_backend,
    devices,
    local_devices,
    device_count,
    local_device_count,
    process_index,
    process_count,
    device_put,
    device_get,
    device_put_replicated,
    device_put_sharded,
    replicate,
    shard,
    block_until_ready,
)
from shoal._scopes import OpInfo, named_scope, device_scope
from shoal._trainer import (
    Mesh,
    LocalOptions,
    ParameterServerOptions,
    TrainerOptions,
    evaluate,
    predict,
    Trainer,
)
from shoal._transforms import (
    vmap,
    value_and_grad,
    grad,
    vjp,
    jvp,
    jacrev,
    hessian,
    checkpoint,
    mixed_precision,
    custom_vjp,
    ShapeDtypeStruct,
    eval_shape,
    graph_text,
)
from shoal._weights import save_weights, load_weights, load_run
from shoal.errors import (
    Error,
    InvalidArgument,
    DataLoss,
    IoError,
    OutOfMemory,
    DeadlineExceeded,
    Cancelled,
    Diverged,
    OutOfRange,
    WorkerLost,
    TaskLost,
)

jacfwd = jacrev
jacobian = jacrev
remat = checkpoint
__version__: str = _core.version

__all__ = [
    "Array", "Cancelled", "Compiled", "DataLoss", "DeadlineExceeded", "Device", "Diverged", "Error",
    "Evaluation", "InvalidArgument", "IoError", "LocalOptions", "Mesh", "OpInfo", "OutOfMemory", "OutOfRange",
    "ParameterServerOptions", "Placement", "ShapeDtypeStruct", "StepReport", "TaskLost", "TensorSplits",
    "Trainer", "TrainerOptions", "TrainingSummary", "WorkerLost", "block_until_ready", "checkpoint", "config",
    "custom_vjp", "data", "default_backend", "device_count", "device_get", "device_put",
    "device_put_replicated", "device_put_sharded", "device_scope", "devices", "distributed", "eval_shape",
    "evaluate", "flow", "grad", "graph_text", "hessian", "jacfwd", "jacobian", "jacrev", "jit", "jvp", "lax",
    "load_run", "load_weights", "local_device_count", "local_devices", "mixed_precision", "named_scope", "nn",
    "numpy", "optim", "pmap", "predict", "process_count", "process_index", "random", "remat", "replicate",
    "save_weights", "shard", "shard_sum", "tree", "tree_util", "value_and_grad", "vjp", "vmap",
]  # fmt: skip
