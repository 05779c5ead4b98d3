"""Compares Shoal with transformers on the real GPT-2: tokens, logits, greedy text, fine-tuning and export."""

import argparse
import json
import random
import sys
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from job import output_of

MODEL = "openai-community/gpt2"
TOLERANCE = 1e-3
GREEDY_TOKENS = 60
PROMPTS = ["The capital of France is", "Größe und 東京:", "def fibonacci(n):\n"]
TEXTS = [
    "It's 12\u00a0°C; they've, I'M, we'll  'd\t\ttabs \r\n\n  and trailing  ",
    "Ελληνικά, русский, עברית, العربية, हिन्दी, ไทย, 한국어, 日本語のテキスト, ①½²٣",
    "🐟👩‍👩‍👧🇫🇷 e\u0301\u200b\u2028\u3000\u0085\u001c\u180e\ufeff<|endoftext|> <|endoftext|x",
]

Check = tuple[str, bool]


def random_texts(count: int) -> list[str]:
    """From all of Unicode 14, which both sides know, with the characters that end words mixed in."""
    draw = random.Random(0)
    known = [chr(code) for code in range(1, 0x20000) if unicodedata.category(chr(code)) not in ("Cn", "Cs")]
    common = [" ", "  ", "\n", "'s", "'", "1", "the", ".", "\u00a0"]
    return ["".join(draw.choice(draw.choice([known, common])) for _ in range(40)) for _ in range(count)]


def compare(probe: list[str], folder: str, texts: list[str], results: Path) -> Iterator[Check]:
    output_of(probe)
    own = load_file(results)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    ids = [tokenizer(text)["input_ids"] for text in texts]
    equal = sum(own[f"ids.{index}"].tolist() == expected for index, expected in enumerate(ids))
    yield f"equal tokens for {equal} of {len(texts)} texts", equal == len(texts)

    def logits(index: int) -> torch.Tensor:
        with torch.no_grad():
            return torch.as_tensor(model(torch.tensor([ids[index][: model.config.n_positions]])).logits)

    def distance(first: torch.Tensor, second: torch.Tensor) -> float:
        return float((first - second).abs().max())

    worst = max(distance(logits(index), own[f"logits.{index}"]) for index in range(1, 1 + len(TEXTS)))
    yield f"logits of {len(TEXTS)} Unicode texts differ by at most {worst:.1e}", worst <= TOLERANCE
    # Over a full context, f32 itself rounds by more than the tolerance, on both sides.
    in_f32 = logits(0)
    model.double()
    worst, rounding = distance(in_f32, own["logits.0"]), distance(in_f32, logits(0))
    line = f"logits of a full context differ by at most {worst:.1e}"
    line += f"; transformers' from its own f64 by {rounding:.1e}"
    yield line, worst <= TOLERANCE + 2 * rounding


def greedy(shoal: str, folder: str) -> Iterator[Check]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).eval()
    for prompt in PROMPTS:
        ids = model.generate(
            **tokenizer(prompt, return_tensors="pt"), max_new_tokens=GREEDY_TOKENS, do_sample=False
        )
        expected = tokenizer.decode(ids[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
        own = output_of(
            [shoal, "generate", folder, "--prompt", prompt, "--temperature=0", f"--length={GREEDY_TOKENS}"]
        )
        yield f"the same greedy text after {prompt!r}", own == expected + "\n"


def all_checks(options: argparse.Namespace, scratch: Path) -> Iterator[Check]:
    folder = options.model or snapshot_download(
        MODEL, allow_patterns=["config.json", "token*.json", "model.safetensors"]
    )
    shoal = str(options.bin / "shoal")
    sample, run, exported = (str(scratch / name) for name in ["sample.txt", "run", "exported"])
    book = options.text.read_text()
    texts = [book, *TEXTS, *random_texts(2000)]
    (scratch / "texts").write_bytes("\0".join(texts).encode())
    results = scratch / "results.safetensors"
    probe = [str(options.bin / "gpt2_probe"), folder, str(scratch / "texts"), str(results)]
    yield from compare(probe, folder, texts, results)
    yield from greedy(shoal, folder)

    def held_out_loss(model: str) -> float:
        return float(json.loads(output_of([shoal, "eval", model, "--data", sample, "--json"]))["loss"])

    Path(sample).write_text(book[:100_000])
    recipe = ["--steps", "50", "--batch", "2", "--context", "128", "--warmup-steps", "5"]
    output_of([shoal, "train", "gpt2", "--init", folder, "--data", sample, "--out", run, *recipe])
    before, after = held_out_loss(folder), held_out_loss(run)
    yield f"50 steps take the held-out loss from {before:.3f} to {after:.3f}", after < before
    output_of([shoal, "export", run, "--out", exported])
    for line, passed in compare([*probe, run], exported, texts, results):
        yield f"exported: {line}", passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="holds shoal and gpt2_probe"
    )
    parser.add_argument("--model", help=f"a folder (default: download {MODEL})")
    parser.add_argument("--text", type=Path, required=True, help="a book in English, to fine-tune on")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        for line, passed in all_checks(parser.parse_args(), Path(scratch)):
            print("ok    " if passed else "FAILED", line, flush=True)
            failed |= not passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
