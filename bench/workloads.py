"""The work that every contestant does in one step, with the batch already in memory."""

from dataclasses import dataclass, replace
from itertools import pairwise

CLASSES = 10
IMAGE_SIDE = 28
VOCABULARY = 65
SGD_RATE = 0.005
ADAMW_RATE = 1e-3
FINE_TUNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
IN_BF16 = "-bf16"


def training_flops(multiply_adds: list[int]) -> int:
    """Each layer does its product three times, but the first needs no gradient for its input."""
    return 2 * (3 * sum(multiply_adds) - multiply_adds[0])


@dataclass(frozen=True)
class Linreg:
    """One weight and one bias under SGD, so a step is all overhead. The other workloads use AdamW."""

    batch: int = 128

    def flops(self) -> int:
        return 0


@dataclass(frozen=True)
class Mlp:
    batch: int = 128
    widths: tuple[int, ...] = (IMAGE_SIDE**2, 512, 256, CLASSES)

    def flops(self) -> int:
        return self.batch * training_flops([inputs * outputs for inputs, outputs in pairwise(self.widths)])


@dataclass(frozen=True)
class Cnn:
    """Stages of 3x3 convolution, ReLU and 2x2 max-pooling, then dense layers."""

    batch: int = 128
    channels: tuple[int, ...] = (1, 32, 64)
    widths: tuple[int, ...] = (7 * 7 * 64, 128, CLASSES)

    def flops(self) -> int:
        stages = [(IMAGE_SIDE >> i) ** 2 * 9 * a * b for i, (a, b) in enumerate(pairwise(self.channels))]
        return self.batch * training_flops(stages + [a * b for a, b in pairwise(self.widths)])


@dataclass(frozen=True)
class Gpt:
    """GPT-2 with its output layer tied to the token embedding."""

    batch: int
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int = VOCABULARY
    # Products in bf16, on f32 weights. All other workloads are in f32 throughout.
    bf16: bool = False

    def flops(self) -> int:
        # Attention has two products over the context, and the causal mask leaves half of each.
        block = 12 * self.width**2 + self.context * self.width
        return 6 * self.batch * self.context * (self.layers * block + self.vocabulary * self.width)


@dataclass(frozen=True)
class Rotary:
    """Blocks from plain ops: rotary positions, softmax attention, a hand-written norm and a gated MLP."""

    batch: int = 8
    layers: int = 2
    heads: int = 4
    width: int = 256
    hidden: int = 688
    context: int = 128

    def flops(self) -> int:
        block = self.width * (4 * self.width + 3 * self.hidden + 2 * self.context)
        return 6 * self.batch * self.context * (self.layers * block + VOCABULARY * self.width)


@dataclass(frozen=True)
class ScanLstm:
    """One LSTM layer from plain ops, through scan."""

    batch: int = 32
    width: int = 256
    context: int = 64

    def flops(self) -> int:
        return 6 * self.batch * self.context * self.width * (8 * self.width + VOCABULARY)


@dataclass(frozen=True)
class Imported:
    """A model that is written for "torch" or "jax", in imported_torch.py or imported_jax.py."""

    framework: str
    # Those of the blocks and the output layer of a transformer, for a whole batch.
    multiply_adds: int = 0
    # Products in bf16, as under PyTorch's autocast.
    bf16: bool = False

    def flops(self) -> int:
        return 6 * self.multiply_adds


def transformer(
    framework: str, tokens: int, layers: int, width: int, columns: int, seen: int, words: int = 0
) -> Imported:
    """A block's matrices have `columns` times `width` elements, and a query sees `seen` keys on average."""
    return Imported(framework, tokens * width * (layers * (columns + 2 * seen) + words))


# user_models.cpp has these for Shoal. Of the peers, JAX alone has them.
UserModel = Rotary | ScanLstm
Workload = Linreg | Mlp | Cnn | Gpt | UserModel | Imported

WORKLOADS: dict[str, Workload] = {
    "linreg": Linreg(),
    "mlp": Mlp(),
    "cnn": Cnn(),
    "gpt-tiny": Gpt(batch=12, layers=4, heads=4, width=128, context=64),
    "gpt-small": Gpt(batch=8, layers=6, heads=6, width=384, context=256),
    "gpt2": Gpt(batch=16, layers=12, heads=12, width=768, context=1024, vocabulary=50257, bf16=True),
    "rotary": Rotary(),
    "scan-lstm": ScanLstm(),
    "llama": transformer("torch", 4 * 256, 4, 576, 2 * 576 + 2 * 192 + 3 * 1536, seen=128, words=8192),
    "bert": transformer("torch", 8 * 128, 6, 384, 4 * 384 + 2 * 1536, seen=128),
    "resnet18": Imported("torch"),
    "vit": transformer("torch", 16 * 65, 6, 384, 4 * 384 + 2 * 1536, seen=65),
    "flax-llama": transformer("jax", 4 * 256, 4, 256, 2 * 256 + 2 * 64 + 3 * 704, seen=128, words=4096),
    "flax-vit": transformer("jax", 16 * 64, 4, 192, 4 * 192 + 2 * 768, seen=64),
    "flax-resnet": Imported("jax"),
    "flax-mobilenet": Imported("jax"),
    "equinox-mlp": Imported("jax"),
}
WORKLOADS |= {
    name + IN_BF16: replace(workload, bf16=True)
    for name, workload in WORKLOADS.items()
    if isinstance(workload, Imported) and workload.framework == "torch"
}
ON_CPU = [name for name in WORKLOADS if name != "gpt2"]
ON_GPU = ["gpt2", "mlp", "cnn", "gpt-tiny"]


def uses_bf16(workload: Workload) -> bool:
    return isinstance(workload, Gpt | Imported) and workload.bf16
