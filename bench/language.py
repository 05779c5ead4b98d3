"""Times SmolLM2-135M-Instruct in Shoal and in transformers: a step of LoRA, generation, and concurrent chats.

Each contestant runs in a process of its own, on the same cores. transformers is timed in f32 and in bf16.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from openai import OpenAI

from compare import PEER_ENVIRONMENT, run_json, take_cores
from job import print_table, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH, CONTEXT, RANK = 4, 256, 8
NEW_TOKENS = 128
ROUNDS = 7
TOPICS = ["herring", "lighthouses", "tides", "coral", "whales", "harbours", "storms", "seaweed"]
DTYPES = ["float32", "bfloat16"]


def download(model: str) -> str:
    return str(snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model.safetensors"]))


def question(topic: str) -> list[Any]:
    return [{"role": "user", "content": f"Write a long story about {topic}."}]


def peer_figures(part: str, folder: str, dtype: str) -> dict[str, float]:
    """Runs in the peer's process, which alone imports PyTorch."""
    import peft
    import torch
    import transformers

    if part == "bandwidth":
        numbers, seconds = torch.ones(2**28), []
        for _ in range(9):
            start = time.perf_counter()
            numbers.sum()
            seconds.append(time.perf_counter() - start)
        return {"bytes_per_second": numbers.nbytes / min(seconds)}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    if part == "generation":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(
            question(TOPICS[0]), add_generation_prompt=True, return_tensors="pt"
        )
        for tokens in (4, NEW_TOKENS):
            start = time.perf_counter()
            model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return {"tokens_per_second": NEW_TOKENS / (time.perf_counter() - start)}
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model = peft.get_peft_model(
        model.train(), peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=layers)
    )
    optimizer = torch.optim.AdamW(
        [weight for weight in model.parameters() if weight.requires_grad], fused=True
    )
    ids, seconds = torch.randint(model.config.vocab_size, (BATCH, CONTEXT)), []
    for _ in range(4):
        start = time.perf_counter()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"step_ms": 1e3 * statistics.median(seconds[1:]), "peak_rss_mib": peak_mib}


def run_peer(part: str, folder: str, dtype: str = DTYPES[0]) -> Any:
    return run_json([sys.executable, __file__, "--model", folder, "--peer", part, dtype], PEER_ENVIRONMENT)


def lora_flops(config: dict[str, int]) -> float:
    """Frozen weights are multiplied forward and backward, and get no gradient. A query sees half the keys."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    columns = 2 * width * (heads + config["num_key_value_heads"]) / heads + 3 * config["intermediate_size"]
    layers = config["num_hidden_layers"]
    return BATCH * CONTEXT * width * (4 * (layers * columns + config["vocab_size"]) + 6 * layers * CONTEXT)


def time_lora(shoal: str, folder: str, peak_gflops: float) -> None:
    flags = f"bench llama-135m --lora {RANK} --batch {BATCH} --context {CONTEXT} --seconds 4 --json".split()
    results = {
        "Shoal": run_json([shoal, *flags], {}),
        "Shoal, --dtype bf16": run_json([shoal, *flags, "--dtype=bf16"], {}),
    }
    results |= {f"PEFT, {dtype}": run_peer("lora", folder, dtype) for dtype in DTYPES}
    flops = lora_flops(json.loads((Path(folder) / "config.json").read_text()))
    rows = [
        [
            name,
            f"{own['step_ms']:.0f}",
            f"{own['step_ms'] / results['Shoal']['step_ms']:.2f}x",
            f"{flops / own['step_ms'] / 1e6 / peak_gflops:.0%}",
            f"{own['peak_rss_mib']:.0f}",
        ]
        for name, own in results.items()
    ]
    print_table(["A step of LoRA", "ms", "Against Shoal", "Share of the f32 peak", "Peak memory, MiB"], rows)


@contextmanager
def serving(shoal: str, folder: str) -> Iterator[OpenAI]:
    with running([shoal, "serve", folder, "--port=0"], stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        yield OpenAI(base_url=server.stdout.readline().partition("/models/")[0], api_key="none")


def chat(client: OpenAI, topics: list[str], at_once: int) -> tuple[list[str | None], float]:
    """The answers, and their tokens a second."""

    def answer(topic: str) -> Any:
        return client.chat.completions.create(
            model="model", messages=question(topic), max_tokens=NEW_TOKENS, temperature=0
        )

    start = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        answers = list(pool.map(answer, topics))
    rate = sum(answer.usage.completion_tokens for answer in answers) / (time.perf_counter() - start)
    return [answer.choices[0].message.content for answer in answers], rate


def time_generation(shoal: str, folder: str) -> bool:
    with serving(shoal, folder) as client:
        # Each number of rows is compiled when it first occurs, and that depends on when the requests arrive.
        rounds = [chat(client, TOPICS, len(TOPICS)) for _ in range(ROUNDS)]
        texts, alone = chat(client, TOPICS, 1)
    are_same = all(shared == texts for shared, _ in rounds)
    rates = {
        "Shoal": alone,
        f"Shoal, {len(TOPICS)} chats at once": statistics.median(rate for _, rate in rounds),
        "The same in the slowest round": min(rate for _, rate in rounds),
    }
    rates |= {
        f"transformers, {dtype}": run_peer("generation", folder, dtype)["tokens_per_second"]
        for dtype in DTYPES
    }
    print_table(
        ["Generation", "Tokens a second", "Of Shoal's"],
        [[name, f"{rate:.1f}", f"{rate / alone:.2f}x"] for name, rate in rates.items()],
    )
    read = alone * (Path(folder) / "model.safetensors").stat().st_size
    bandwidth = run_peer("bandwidth", folder)["bytes_per_second"]
    print(
        f"One chat reads the weights at {read / 1e9:.1f} GB/s. A plain sum reads {bandwidth / 1e9:.1f} GB/s."
    )
    print(f"The chats at once gave {'the same' if are_same else 'OTHER'} texts.")
    return are_same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bin", type=Path, default=Path("build/release/bin"), help="holds shoal and fma_peak"
    )
    parser.add_argument("--model", help=f"a folder with {MODEL} (default: download it)")
    parser.add_argument("--parts", nargs="+", choices=["lora", "generation"], default=["lora", "generation"])
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder, shoal = options.model or download(MODEL), str(options.bin / "shoal")
    if options.peer:
        print("\n" + json.dumps(peer_figures(options.peer[0], folder, options.peer[1])))
        return 0
    peak_gflops = take_cores(sorted(os.sched_getaffinity(0))[:2], options.bin)
    if "lora" in options.parts:
        time_lora(shoal, folder, peak_gflops)
    return 0 if "generation" not in options.parts or time_generation(shoal, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
