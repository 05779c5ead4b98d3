"""Settings, which have to come before the first array or device is used."""

import os
import re
from typing import Any

from shoal import _core
from shoal._devices import check_backend
from shoal.errors import InvalidArgument

# Programs for JAX ask for several CPU devices in this way too.
if _asked := re.search(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", "")):
    os.environ.setdefault("SHOAL_CPU_DEVICES", _asked[1])


def configure_cpu(devices: int = 0, threads: int = 0) -> None:
    """Sets the number of CPU devices, and the threads of each. 0 keeps the default."""
    _core.configure_cpu(devices, threads)


def update(name: str, value: Any) -> None:
    """Takes JAX's `jax_num_cpu_devices` and `jax_platforms`."""
    if name == "jax_num_cpu_devices":
        configure_cpu(value)
    elif name in ("jax_platforms", "jax_platform_name"):
        check_backend(value or None)
    elif name != "jax_enable_x64":
        raise InvalidArgument(
            f"there is no setting {name!r}. Shoal has jax_num_cpu_devices and jax_platforms."
        )
    elif value:
        raise InvalidArgument(
            "there is no 64-bit mode. Ask for the dtype instead, as in asarray(x, float64)."
        )
