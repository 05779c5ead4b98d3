"""The models that `shoal.tasks.train` saves, and those in the folders of Hugging Face's `transformers`."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal import _core, tree
from shoal._convert import operand
from shoal._core import Array, Pass, Tokenizer
from shoal.errors import InvalidArgument
from shoal.typing import ArrayLike

__all__ = ["Model", "Preparation", "Tokenizer", "load"]

_PREFIX = "model."


@tree.register_dataclass
@dataclass
class Model:
    """A tree with the paths that its file has, so every transform and the Trainer take it."""

    model: dict[str, Array]
    """The arrays, by their paths after "model."."""
    kind: str = field(metadata={"static": True})
    labels: tuple[str, ...] = field(metadata={"static": True})
    """A classifier's classes, in the order of its outputs."""
    _forward: Callable[[dict[str, Array], Array, Pass], Array] = field(metadata={"static": True}, repr=False)

    def __call__(self, inputs: ArrayLike, pass_: Pass | None = None) -> Array:
        """The logits for a batch, or a regression's standardised values. Without a pass it evaluates."""
        return self._forward(self.model, operand(inputs), pass_ or Pass.evaluation())


class Preparation:
    """What a model learnt of its table, to turn rows into its features."""

    def __init__(self, engine: _core.Preparation) -> None:
        self._engine = engine

    @property
    def columns(self) -> list[str]:
        """The columns that the features come from."""
        return self._engine.columns()

    def features(self, rows: Iterable[Mapping[str, Any]]) -> Array:
        """The model's inputs for rows of cells by column name. None and NaN are missing values."""
        features, far = self._engine.features(
            [{name: _cell(value) for name, value in row.items()} for row in rows]
        )
        if far:
            warnings.warn(far[0], stacklevel=2)
        return features

    def to_value(self, output: float) -> float:
        """A regression's output in the units of the table."""
        return self._engine.to_value(float(output))


def _cell(value: Any) -> str:
    return "" if value is None or value != value else str(value)


def load(folder: str | os.PathLike[str]) -> tuple[Model, Tokenizer | Preparation | None]:
    """The model, with its tokenizer if it reads text, or its preparation if it reads tables."""
    saved = _core.SavedModel.load(folder)
    if not saved.kind():
        raise InvalidArgument(
            f"{folder} was written by save_model. Run it with shoal.tasks.predict or serve."
        )
    paths = [path.removeprefix(_PREFIX) for path in saved.paths()]

    def forward(arrays: dict[str, Array], inputs: Array, pass_: Pass) -> Array:
        leaves, outputs = saved.forward([arrays[path] for path in paths], inputs, pass_)
        arrays.update(zip(paths, leaves, strict=True))
        return outputs

    model = Model(dict(zip(paths, saved.leaves(), strict=True)), saved.kind(), tuple(saved.labels()), forward)
    table = saved.preparation()
    return model, saved.vocabulary if table is None else Preparation(table)
