"""The workloads in PyTorch: eager, compiled, or as one process per core under DistributedDataParallel."""

import argparse
import os
import tempfile
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from peer import make_batch, measure, parse_options, report
from workloads import (
    ADAMW_RATE,
    SGD_RATE,
    WEIGHT_DECAY,
    WORKLOADS,
    Cnn,
    Gpt,
    Linreg,
    Mlp,
    Workload,
    uses_bf16,
)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.contract = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(*qkv.chunk(3, dim=1), is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.contract(functional.gelu(self.expand(self.mlp_norm(x)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, sizes: Gpt) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.normal(0, 0.02, (sizes.vocabulary, sizes.width)))
        self.positions = nn.Parameter(torch.normal(0, 0.02, (sizes.context, sizes.width)))
        self.blocks = nn.Sequential(*[Block(sizes.width, sizes.heads) for _ in range(sizes.layers)])
        self.norm = nn.LayerNorm(sizes.width)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(ids, self.tokens) + self.positions)
        return functional.linear(self.norm(x), self.tokens)


def dense_layers(widths: tuple[int, ...]) -> list[nn.Module]:
    return [module for sizes in pairwise(widths) for module in (nn.ReLU(), nn.Linear(*sizes))][1:]


def make_model(workload: Workload) -> nn.Module:
    match workload:
        case Linreg():
            return nn.Linear(1, 1)
        case Mlp():
            return nn.Sequential(*dense_layers(workload.widths))
        case Cnn():
            model = nn.Sequential()
            for channels in pairwise(workload.channels):
                model.extend([nn.Conv2d(*channels, kernel_size=3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
            model.extend([nn.Flatten(), *dense_layers(workload.widths)])
            return model.to(memory_format=torch.channels_last)
        case Gpt():
            return Transformer(workload)
        case _:
            raise SystemExit("This workload is written for JAX alone.")


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(end_dim=-2), labels.flatten())


def first_rank_count(count: int) -> int:
    shared = torch.tensor(count)
    distributed.broadcast(shared, src=0)
    return int(shared)


def prepare_gpu() -> None:
    """What people who care for speed set: TF32, and convolutions that are chosen by timing."""
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True


def run(options: argparse.Namespace, rank: int = 0) -> None:
    ranks = options.devices if options.mode == "ddp" else 1
    torch.manual_seed(0)
    torch.set_num_threads(options.devices // ranks)
    torch.set_flush_denormal(True)

    workload = WORKLOADS[options.workload]
    device = "cuda" if options.gpu else "cpu"
    if options.gpu:
        prepare_gpu()
    model = make_model(workload).to(device)
    x, y = (torch.from_numpy(whole).to(device).tensor_split(ranks)[rank] for whole in make_batch(workload))
    if isinstance(workload, Cnn):
        x = x.permute(0, 3, 1, 2)
    if isinstance(workload, Linreg):
        criterion, optimizer = functional.mse_loss, torch.optim.SGD(model.parameters(), lr=SGD_RATE)
    else:
        criterion = cross_entropy
        optimizer = torch.optim.AdamW(model.parameters(), ADAMW_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    if ranks > 1:
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

    def eager_loss() -> Tensor:
        with torch.autocast(device, torch.bfloat16) if uses_bf16(workload) else nullcontext():
            return criterion(model(x), y)

    loss = torch.compile(eager_loss) if options.mode == "compile" else eager_loss

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        if options.gpu:
            torch.cuda.synchronize()

    result = measure(step, options.seconds, first_rank_count if ranks > 1 else int)
    if options.gpu:
        result["peak_device_bytes"] = torch.cuda.max_memory_allocated()
    if rank == 0:
        report(result)


def run_rank(rank: int, options: argparse.Namespace, store: str) -> None:
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=options.devices)
    run(options, rank)
    distributed.destroy_process_group()


def main() -> None:
    options = parse_options(["eager", "compile", "ddp"])
    if options.mode != "ddp":
        run(options)
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, f"{folder}/store"), nprocs=options.devices)


if __name__ == "__main__":
    main()
