"""Settings, which have to come before the first array or device is used."""

import os
import re
from typing import Any

from shoal import _core
from shoal._devices import platform_of
from shoal.errors import InvalidArgument

# Programs for JAX ask for several CPU devices in this way too.
if _asked := re.search(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", "")):
    os.environ.setdefault("SHOAL_CPU_DEVICES", _asked[1])


def configure_cpu(devices: int = 0, threads: int = 0) -> None:
    """Sets the number of CPU devices, and the threads of each. 0 keeps the default."""
    _core.configure_cpu(devices, threads)


def configure_gpu(split: int = 0, memory_fraction: float = 0, tf32: bool = False) -> None:
    """Sets the devices on each card, the share of a card that this process may take, and the use of TF32."""
    _core.configure_gpu(split, memory_fraction, tf32)


def update(name: str, value: Any) -> None:
    """Takes JAX's `jax_num_cpu_devices` and `jax_platforms`."""
    if name == "jax_num_cpu_devices":
        configure_cpu(value)
    elif name in ("jax_platforms", "jax_platform_name"):
        if value and platform_of(value) == "cpu":
            os.environ["SHOAL_PLATFORM"] = "cpu"
    elif name != "jax_enable_x64":
        raise InvalidArgument(
            f"there is no setting {name!r}. Shoal has jax_num_cpu_devices and jax_platforms."
        )
    elif value:
        raise InvalidArgument(
            "there is no 64-bit mode. Ask for the dtype instead, as in asarray(x, float64)."
        )
