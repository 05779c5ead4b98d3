"""Compares real models in Shoal with transformers, PEFT and timm: tokens, logits, text, training, export."""

import argparse
import csv
import gzip
import io
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import peft
import timm
import torch
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

import shoal.models
from job import output_of, running
from language import MODEL, download

TOLERANCE = 1e-3
GREEDY_TOKENS = 60
PROMPTS = ["The capital of France is", "Größe und 東京:", "def fibonacci(n):\n"]
TEXTS = [
    "It's 12345\u00a0°C; they've, I'M, we'll  'd\t\ttabs \r\n\n  and trailing  ",
    "Ελληνικά, русский, עברית, العربية, हिन्दी, ไทย, 한국어, 日本語のテキスト, ①½²٣",
    "🐟👩‍👩‍👧🇫🇷 e\u0301\u200b\u2028\u3000\u0085\u001c\u180e\ufeff<|endoftext|> <|endoftext|x",
]
QUESTIONS = {
    "TRACK": ["Where is my {}?", "Please tell me where the {} is now."],
    "CANCEL": ["I want to cancel my {}.", "Stop my {} please."],
    "REPAIR": ["My {} is not working.", "The {} is broken, help!"],
    "PRICE": ["How much does the {} cost?", "What is the price of a new {}?"],
}
THINGS = [
    "order",
    "parcel",
    "invoice",
    "password",
    "account",
    "delivery",
    "card",
    "phone",
    "laptop",
    "coupon",
]

Check = tuple[str, bool]


def random_texts(count: int) -> list[str]:
    """From all of Unicode 14, which both sides know, with the characters that end words mixed in."""
    draw = random.Random(0)
    known = [chr(code) for code in range(1, 0x20000) if unicodedata.category(chr(code)) not in ("Cn", "Cs")]
    common = [" ", "  ", "\n", "'s", "'", "1", "the", ".", "\u00a0"]
    return ["".join(draw.choice(draw.choice([known, common])) for _ in range(40)) for _ in range(count)]


def in_f32(folder: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def same_logits(what: str, folder: str | Path, module: Any, batches: list[list[int]]) -> Check:
    model, _ = shoal.models.load(folder)
    worst = max(
        float(
            np.abs(
                np.asarray(model(np.array([ids]))) - module(torch.tensor([ids])).logits.detach().numpy()
            ).max()
        )
        for ids in batches
    )
    return f"{what}: logits differ by at most {worst:.1e}", worst <= TOLERANCE


def language_model(command: str, name: str) -> Iterator[Check]:
    folder = download(name)
    # This class follows tokenizer.json. AutoTokenizer gives SmolLM2 the steps of GPT-2 in its place.
    theirs, module = PreTrainedTokenizerFast.from_pretrained(folder), in_f32(folder)
    own = shoal.models.load(folder)[1]
    assert isinstance(own, shoal.models.Tokenizer)
    texts = [*TEXTS, *random_texts(2000)]
    equal = sum(own.encode(text) == theirs(text).input_ids for text in texts)
    yield f"{name}: equal tokens for {equal} of {len(texts)} texts", equal == len(texts)
    yield same_logits(name, folder, module, [own.encode(text) for text in TEXTS])
    asked: list[tuple[list[str], Any]] = [
        (["--prompt", prompt], theirs(prompt, return_tensors="pt")) for prompt in PROMPTS
    ]
    if theirs.chat_template:
        roles = ["system", "user", "assistant", "user"]
        chats = [
            [{"role": role, "content": text} for role, text in zip(roles[at % 2 :], texts[at:], strict=False)]
            for at in range(len(TEXTS), 500)
        ]
        equal = sum(
            own.encode_chat(chat, True)
            == theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids
            for chat in chats
        )
        yield f"{name}: equal tokens for {equal} of {len(chats)} chats", equal == len(chats)
        chat = [{"role": "user", "content": "Why do fish swim in shoals?"}]
        ids = theirs.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        asked.append((["--chat", "--prompt", chat[0]["content"]], ids))
    for flags, ids in asked:
        tokens = module.generate(**ids, max_new_tokens=GREEDY_TOKENS, do_sample=False)[0]
        expected = theirs.decode(
            tokens[ids.input_ids.shape[1] * ("--chat" in flags) :], skip_special_tokens=True
        )
        text = output_of(
            [command, "generate", folder, *flags, "--temperature=0", f"--length={GREEDY_TOKENS}"]
        )
        yield f"{name}: the same greedy text after {flags[-1]!r}", text == expected + "\n"


def write_chats(file: Path) -> None:
    draw = random.Random(0)
    with file.open("w") as lines:
        for _ in range(200):
            kind, thing = draw.choice(list(QUESTIONS)), draw.choice(THINGS)
            question = draw.choice(["", "Hi. ", "Good morning. "]) + draw.choice(QUESTIONS[kind]).format(
                thing
            )
            turns = {"user": question, "assistant": f"[{kind}] topic={thing} | We are on it."}
            print(
                json.dumps({"messages": [{"role": role, "content": text} for role, text in turns.items()]}),
                file=lines,
            )


def lora(options: argparse.Namespace, scratch: Path) -> Iterator[Check]:
    command, base, run = options.shoal, download(MODEL), scratch / "tuned"
    write_chats(scratch / "chats.jsonl")
    train = [command, "train", "--init", base, "--data", str(scratch / "chats.jsonl"), "--lora", "8", "--out"]
    start = time.perf_counter()
    output_of([*train, str(run)])
    size = sum(file.stat().st_size for file in run.rglob("*")) / 1e6
    yield (
        f"LoRA on 200 chats takes {time.perf_counter() - start:.0f} s, and its run has {size:.0f} MB",
        size < 50,
    )

    def in_format(model: str) -> int:
        asked = [(kind, thing) for kind in QUESTIONS for thing in ("bicycle", "ticket")]
        return sum(
            output_of(
                [
                    command,
                    "generate",
                    model,
                    "--chat",
                    "--length=30",
                    "--temperature=0",
                    "--prompt",
                    QUESTIONS[kind][0].format(thing),
                ]
            )
            == f"[{kind}] topic={thing} | We are on it.\n"
            for kind, thing in asked
        )

    before, after = in_format(base), in_format(str(run))
    yield (
        f"of 8 questions on new topics, the base answers {before} in the format, and the run {after}",
        (before, after) == (0, 8),
    )
    for flags in (["merged"], ["adapter", "--adapter"]):
        output_of([command, "export", str(run), "--out", str(scratch / flags[0]), *flags[1:]])
    ids = (
        AutoTokenizer.from_pretrained(scratch / "merged")
        .apply_chat_template([{"role": "user", "content": "Stop my card."}])
        .input_ids
    )
    yield same_logits(
        "the merged export", run, AutoModelForCausalLM.from_pretrained(scratch / "merged"), [ids]
    )
    yield same_logits(
        "the adapter in PEFT", run, peft.PeftModel.from_pretrained(in_f32(base), scratch / "adapter"), [ids]
    )

    with running(
        [*train, str(scratch / "killed"), "--checkpoint-every=20"], stderr=subprocess.DEVNULL
    ) as process:
        while (
            process.poll() is None
            and not (scratch / "killed/checkpoints/step-000000020.safetensors").exists()
        ):
            time.sleep(0.5)
    assert process.returncode == -signal.SIGKILL
    output_of([command, "train", "--resume", "--out", str(scratch / "killed")])
    output_of([command, "launch", "-n", "3", "--", *train, str(scratch / "workers")])
    for name, what in (("killed", "a kill and a resume"), ("workers", "three workers")):
        same = (scratch / name / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()
        yield f"{what} give the same model.safetensors", same


def write_pictures(data: Path, part: str, folder: Path, each: int) -> None:
    def read(kind: str, header: int) -> Any:
        return np.frombuffer(
            gzip.decompress((data / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    for label in range(5):
        (folder / str(label)).mkdir(parents=True)
        for index in np.flatnonzero(labels == label)[:each]:
            Image.fromarray(images[index]).save(folder / str(label) / f"{index:05}.png")


def timm_model(**options: Any) -> tuple[Any, Callable[[Any], Any]]:
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, **options).eval()
    return module, timm.data.create_transform(**timm.data.resolve_model_data_config(module))


def resnets(options: argparse.Namespace, scratch: Path) -> Iterator[Check]:
    module, transform = timm_model()
    other = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50")
    write_pictures(options.data, "t10k", scratch / "few", 2)
    for file in (scratch / "few").rglob("*.png"):
        Image.open(file).convert("RGB").resize((401, 300)).save(file)
    peers: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
        "timm/resnet18.a1_in1k": (module, transform),
        "microsoft/resnet-50": (
            lambda x: other(x).logits,
            lambda image: processor(image, return_tensors="pt").pixel_values[0],
        ),
    }
    pixels = np.random.default_rng(0).integers(256, size=(2, 224, 224, 3), dtype=np.uint8)
    scaled = (pixels / 255 - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD
    for name, (logits, prepare) in peers.items():
        expected = logits(torch.tensor(scaled).float().permute(0, 3, 1, 2)).detach().numpy()
        worst = float(np.abs(np.asarray(shoal.models.load(download(name))[0](pixels)) - expected).max())
        yield f"{name}: logits differ by at most {worst:.1e}", worst <= TOLERANCE
        rows = csv.DictReader(
            io.StringIO(output_of([options.shoal, "predict", download(name), "--data", str(scratch / "few")]))
        )
        worst = max(
            abs(
                float(row["probability"])
                - logits(prepare(Image.open(row["file"]))[None]).softmax(-1).max().item()
            )
            for row in rows
        )
        yield (
            f"{name}: from files, the likeliest class's probability differs by at most {worst:.3f}",
            worst <= 0.01,
        )


def pictures_in(folder: Path, transform: Callable[[Any], Any]) -> tuple[Any, Any]:
    files = sorted(folder.rglob("*.png"))
    return torch.stack([transform(Image.open(file).convert("RGB")) for file in files]), torch.tensor(
        [int(file.parent.name) for file in files]
    )


def shifted_and_flipped(image: Any) -> Any:
    """Shoal's `--augment crop,flip`."""
    side = image.shape[-1]
    rows, columns = (
        (torch.arange(side) + torch.randint(-(side // 8), side // 8 + 1, ())).clamp(0, side - 1)
        for _ in range(2)
    )
    image = image[:, rows][:, :, columns]
    return image.flip(-1) if torch.rand(()) < 0.5 else image


def transfer(options: argparse.Namespace, scratch: Path) -> Iterator[Check]:
    write_pictures(options.data, "train", scratch / "photos", 60)
    write_pictures(options.data, "t10k", scratch / "unseen", 400)
    flags = ["--data", str(scratch / "photos"), "--out", str(scratch / "run"), "--seed", str(options.seed)]
    output_of([options.shoal, "train", "--init", download("timm/resnet18.a1_in1k"), *flags])
    own = json.loads(
        output_of([options.shoal, "eval", str(scratch / "run"), "--data", str(scratch / "unseen"), "--json"])
    )["accuracy"]

    recipe = tomllib.loads((scratch / "run/config.toml").read_text())
    torch.manual_seed(options.seed)
    module, transform = timm_model(num_classes=5)
    x, y = pictures_in(scratch / "photos", transform)
    # A fifth is held out, as it is by Shoal.
    kept = torch.arange(len(y))[torch.arange(len(y)) % 5 != options.seed % 5]
    batches = [
        batch
        for _ in range(recipe["epochs"])
        for batch in kept[torch.randperm(len(kept))].split(recipe["batch"])
    ]
    optimizer = torch.optim.AdamW(module.train().parameters(), weight_decay=recipe["weight-decay"])
    warmup, peak, last = recipe["warmup-steps"], recipe["lr"], recipe["final-lr-fraction"]
    for step, batch in enumerate(batches):
        decay = last + (1 - last) * (1 + np.cos(np.pi * (step - warmup) / (len(batches) - warmup))) / 2
        optimizer.param_groups[0]["lr"] = peak * ((step + 1) / (warmup + 1) if step < warmup else decay)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            module(torch.stack([shifted_and_flipped(image) for image in x[batch]])), y[batch]
        ).backward()
        optimizer.step()
    x, y = pictures_in(scratch / "unseen", transform)
    with torch.no_grad():
        theirs = (
            (torch.cat([module.eval()(part).argmax(-1) for part in x.split(20)]) == y).float().mean().item()
        )
    yield (
        f"resnet18 on 300 pictures has an accuracy of {own:.1%} on {len(y)} others, and timm's {theirs:.1%}",
        own >= theirs - 0.02,
    )


PARTS: dict[str, Callable[[argparse.Namespace, Path], Iterator[Check]]] = {
    "smollm": lambda options, _: language_model(options.shoal, MODEL),
    "gpt2": lambda options, _: language_model(options.shoal, "openai-community/gpt2"),
    "lora": lora,
    "resnets": resnets,
    "transfer": transfer,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shoal", default="build/release/bin/shoal")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0, help="for the part transfer")
    options, failed = parser.parse_args(), False
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for line, passed in PARTS[part](options, Path(scratch)):
                print("ok    " if passed else "FAILED", line, flush=True)
                failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
