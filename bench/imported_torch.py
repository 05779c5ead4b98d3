"""Four models from Hugging Face's transformers, for imported.py."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import shoal.torch
from peer_torch import prepare_gpu
from workloads import CLASSES, FINE_TUNING_RATE, IN_BF16, WORKLOADS, uses_bf16

Batch = tuple[Tensor, Tensor]
WORDS = 8192
# transformers loads a model's code when its class is first named, which is part of importing the framework.
CLASSES_IN_USE = (
    transformers.LlamaForCausalLM,
    transformers.BertForSequenceClassification,
    transformers.ResNetForImageClassification,
    transformers.ViTForImageClassification,
)


def llama() -> tuple[nn.Module, Batch]:
    """Four blocks with the sizes of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=4,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    text = torch.randint(WORDS, (4, 256))
    return transformers.LlamaForCausalLM(config), (text, text.clone())


ENCODER = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


def bert() -> tuple[nn.Module, Batch]:
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=WORDS, num_attention_heads=12, **ENCODER, **no_dropout)
    return transformers.BertForSequenceClassification(config), (
        torch.randint(WORDS, (8, 128)),
        torch.randint(2, (8,)),
    )


def images() -> Batch:
    return torch.rand(16, 3, 128, 128), torch.randint(CLASSES, (16,))


def resnet18() -> tuple[nn.Module, Batch]:
    config = transformers.ResNetConfig(
        layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], num_labels=CLASSES
    )
    return transformers.ResNetForImageClassification(config), images()


def vit() -> tuple[nn.Module, Batch]:
    config = transformers.ViTConfig(image_size=128, num_attention_heads=6, num_labels=CLASSES, **ENCODER)
    return transformers.ViTForImageClassification(config), images()


MODELS = {make.__name__: make for make in (llama, bert, resnet18, vit)}


def loss_of(options: argparse.Namespace) -> Callable[[Any, Tensor, Tensor], Tensor]:
    def loss(module: Any, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=uses_bf16(WORKLOADS[options.workload])):
            return module(x, labels=y).loss

    return loss


def build(options: argparse.Namespace) -> tuple[nn.Module, Batch]:
    torch.manual_seed(0)
    torch.set_num_threads(options.devices)
    torch.set_flush_denormal(True)
    return MODELS[options.workload.removesuffix(IN_BF16)]()


def trainer(options: argparse.Namespace) -> Callable[[], shoal.torch.Trainer]:
    module, batch = build(options)
    optimizer = torch.optim.AdamW(module.parameters(), FINE_TUNING_RATE)
    loss = loss_of(options)
    settings: dict[str, Any] = {"batch_size": len(batch[0]), "steps": 10**6}
    settings |= {"devices": shoal.devices("gpu")[:1]} if options.gpu else {}
    return lambda: shoal.torch.Trainer(module, loss, optimizer, batch, **settings)


def own_step(options: argparse.Namespace) -> Callable[[], None]:
    module, (x, y) = build(options)
    if options.gpu:
        prepare_gpu()
        module, x, y = module.cuda(), x.cuda(), y.cuda()
    if x.ndim == 4 and options.mode != "shoal-backend":
        # PyTorch's convolutions are faster in this layout.
        module, x = module.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), FINE_TUNING_RATE, fused=True)
    if backend := {"torch-compile": "inductor", "shoal-backend": "shoal"}.get(options.mode):
        module = torch.compile(module, backend=backend)

    loss = loss_of(options)

    def step() -> None:
        optimizer.zero_grad()
        loss(module, x, y).backward()
        optimizer.step()
        if options.gpu:
            torch.cuda.synchronize()

    return step


def peak_device_bytes(options: argparse.Namespace) -> int:
    if options.mode != "shoal":
        return int(torch.cuda.max_memory_allocated())
    return shoal.devices("gpu")[0].memory_stats()["peak_bytes_in_use"]
