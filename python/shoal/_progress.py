"""The progress bar of `Trainer.fit`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal import _core
from shoal._core import StepReport


def is_watched() -> bool:
    """Whether a person sees this process's output as it comes: in a terminal, or in a notebook."""
    is_live = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return is_live and _core.process_index() == 0


@contextmanager
def progress_bar(steps_done: int, total_steps: int) -> Iterator[Callable[[StepReport], None]]:
    """Gives the callback that moves the bar. It shows the last step's figures and the last validation's."""
    # Importing tqdm takes long enough to notice in a program that shows no bar.
    from tqdm.auto import tqdm

    figures: dict[str, float] = {}

    def show(report: StepReport) -> None:
        figures.update({"loss": report.loss} | report.metrics)
        if (validation := report.validation) is not None:
            figures["val_loss"] = validation.loss
            figures.update({f"val_{name}": value for name, value in validation.metrics.items()})
        bar.set_postfix(figures, refresh=False)
        bar.update(report.step - bar.n)

    with tqdm(initial=steps_done, total=total_steps or None, unit="step", dynamic_ncols=True) as bar:
        yield show
