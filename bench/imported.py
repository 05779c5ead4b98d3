"""Times a model that is written for PyTorch or JAX, in its own framework or imported into Shoal.

A step is the forward pass, the backward pass and AdamW. Shoal's first step includes the import. The peak
memory is counted above what importing the framework takes.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from peer import measure, parse_options, peak_rss_mib, report
from workloads import WORKLOADS, Imported


def steps_of(make_trainer: Callable[[], Any]) -> Callable[[], None]:
    trainer = functools.cache(make_trainer)

    def step() -> None:
        trainer().step()

    return step


def main() -> None:
    options = parse_options(["shoal", "shoal-backend", "torch-eager", "torch-compile", "jax-jit"])
    workload = WORKLOADS[options.workload]
    if not isinstance(workload, Imported) or not options.mode.startswith(("shoal", workload.framework)):
        raise SystemExit(f"{options.workload} is no imported model that {options.mode} can run.")
    models = importlib.import_module(f"imported_{workload.framework}")
    imported_mib = peak_rss_mib()
    step = steps_of(models.trainer(options)) if options.mode == "shoal" else models.own_step(options)
    figures = measure(step, options.seconds)
    if options.profile:
        with importlib.import_module("shoal").Profiler() as profiler:
            measure(step, options.seconds)
        print(profiler.summary())
    if options.gpu:
        figures["peak_device_bytes"] = models.peak_device_bytes(options)
    report(figures | {"peak_rss_mib": figures["peak_rss_mib"] - imported_mib})


if __name__ == "__main__":
    main()
