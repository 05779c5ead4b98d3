"""Folders that transformers and timm save give their tokens, logits and texts, and exports give Shoal's."""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import peft
import pytest
import timm
import torch
import transformers
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers_to_compare import CHATML, CORPUS, MARKUP, TEMPLATES, TOKENIZERS, saved

import shoal.models
from shoal import tasks
from shoal.errors import InvalidArgument

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 500.0,
}
VARIANTS = {
    "llama2": ("llama", {"num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "head_dim": 16}),
    "biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "ministral": (
        "mistral",
        {"sliding_window": 5, "head_dim": 8, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 6, "rms_norm_eps": 1e-3}),
}
IDS = np.random.default_rng(0).integers(400, size=(2, 50))


def save_model(folder, variant="llama3", tokenizer="smollm", template=CHATML, dtype=torch.float32, **options):
    """Its embedding is padded, and its weights are large enough for every setting to show in the logits."""
    saved(folder, tokenizer, template)
    kind, own = VARIANTS.get(variant, (variant, {}))
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 300,
    }
    if kind != "gpt2":
        sizes |= {"intermediate_size": 40, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=704, bos_token_id=0, eos_token_id=1, **sizes | own
    )
    module = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in module.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    module.to(dtype).save_pretrained(folder, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(folder, module):
    own = shoal.models.load(folder)[0](IDS)
    assert_allclose(own, module(torch.tensor(IDS)).logits.detach(), atol=1e-3)


def edit_json(file, change):
    file.write_text(json.dumps(json.loads(file.read_text()) | change))


def write_chats(file):
    turns = [
        {"user": f"Fish {number % 7}?", "assistant": "herring " * (1 + number % 3)} for number in range(30)
    ]
    file.write_text(
        json.dumps(
            [
                {"messages": [{"role": role, "content": text} for role, text in chat.items()]}
                for chat in turns
            ],
            indent=2,
        )
    )
    return file


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokens_and_decoding_are_those_of_tokenizers(kind, tmp_path):
    save_model(tmp_path, tokenizer=kind)
    theirs, own = TOKENIZERS[kind](), shoal.models.load(tmp_path)[1]
    draw = random.Random(0)
    parts = [
        *"".join(CORPUS[:3]).split(" "),
        *MARKUP,
        *" \n\t.0ﬁİÅ\u180e\u3000😀",
        "  ",
        "e\u0301",
        "Fin",
        "[L]",
        "[R]",
        "[",
        "'S",
    ]
    for text in ["", *CORPUS[:3], *("".join(draw.choices(parts, k=12)) for _ in range(300))]:
        ids = theirs.encode(text).ids
        assert own.encode(text) == ids, text
        assert own.decode(ids) == theirs.decode(ids, skip_special_tokens=False), text


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_have_the_tokens_of_their_template(name, tmp_path):
    save_model(tmp_path, tokenizer=TEMPLATES[name][0], template=TEMPLATES[name][1])
    theirs, own = saved(tmp_path / "theirs", *TEMPLATES[name]), shoal.models.load(tmp_path)[1]
    roles = ["system", "user", "assistant", "user", "assistant"]
    texts = [" Be brief. ", "\nGröße 12?", "<think>\nHm.\n</think>\n\n cold ", "東京 ", "\n7.50\n"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    for chat in (turns[:2], turns[1:2], turns[:4], turns[1:4], turns[1:3], turns[1:]):
        asks = chat[-1]["role"] == "user"
        assert (
            own.encode_chat(chat, asks)
            == theirs.apply_chat_template(chat, add_generation_prompt=asks).input_ids
        )

    def markup_in(text):
        return [
            token
            for token in own.encode_chat([{"role": "user", "content": text}])
            if token in theirs.added_tokens_decoder
        ]

    assert markup_in("".join(MARKUP)) == markup_in("plain")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}",
            r"it writes .*<\|",
        ),
        (CHATML.replace("assistant\\n'", "assistant\\n<think>'"), "it writes .*<think>"),
        (CHATML.replace("+ '<|im_end|>\\n'", "+ ' <|im_end|>\\n'"), "not ChatML"),
        (TEMPLATES["mistral"][1].replace("system_message + ", "'<<SYS>>' + system_message + "), "<<SYS>>"),
        ("{% set system = given | default('Be a fish.') %}" + CHATML, "Be a fish"),
        (None, "no chat template"),
    ],
)
def test_another_template_is_refused_and_plain_text_still_works(template, cause, tmp_path):
    save_model(tmp_path, template=template)
    with pytest.raises(InvalidArgument, match=cause):
        tasks.generate(tmp_path, chat=True, prompt="Fish?")
    assert tasks.generate(tmp_path, prompt="Fish?", length=3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_gives_the_logits_and_the_greedy_text_and_is_exported(variant, tmp_path):
    dtype = {"llama2": torch.float16, "qwen2": torch.float32}.get(variant, torch.bfloat16)
    module = save_model(tmp_path / "hub", variant, dtype=dtype, max_shard_size="20KB")
    assert_same_logits(tmp_path / "hub", module)
    tokenizer = saved(tmp_path / "theirs")
    # It is longer than a chunk, and the text outgrows the first cache.
    prompt = tokenizer.decode(
        tokenizer("".join(CORPUS * 2)).input_ids[: 258 if variant == "mistral" else 250]
    )
    ids = torch.tensor([tokenizer(prompt).input_ids])
    tokens = module.generate(
        ids, max_new_tokens=20, do_sample=False, suppress_tokens=list(range(len(tokenizer), 704))
    )[0, ids.shape[1] :].tolist()
    expected = tokenizer.decode(
        tokens[: min((at for at, token in enumerate(tokens) if token in (1, 3)), default=20)]
    )
    assert tasks.generate(tmp_path / "hub", prompt=prompt, length=20, temperature=0) == expected
    tasks.export(tmp_path / "hub", out=tmp_path / "copy")
    assert_same_logits(
        tmp_path / "hub",
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy", dtype=torch.float32),
    )
    assert (tmp_path / "copy/tokenizer.json").read_bytes() == (tmp_path / "hub/tokenizer.json").read_bytes()


def test_the_older_rotary_settings_and_a_head_in_place_of_the_embedding(tmp_path):
    module = save_model(tmp_path)
    edit_json(
        tmp_path / "config.json",
        {
            "rope_parameters": None,
            "rope_theta": 500,
            "rope_scaling": {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"},
        },
    )
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "other.safetensors")
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, module)


@pytest.mark.parametrize("variant", ["qwen3", "gpt2"])
def test_peft_loads_the_adapter_and_transformers_the_merged_model(variant, tmp_path):
    base = save_model(tmp_path / "hub", variant, dtype=torch.bfloat16)
    before = base(torch.tensor(IDS)).logits
    options = {"lora": 4, "lora_alpha": 6, "lora_layers": "all", "steps": 10, "lr": 0.01}
    tasks.train(
        init=tmp_path / "hub", data=write_chats(tmp_path / "chats.json"), out=tmp_path / "run", **options
    )
    tasks.export(tmp_path / "run", out=tmp_path / "merged")
    tasks.export(tmp_path / "run", out=tmp_path / "adapter", adapter=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert (merged(torch.tensor(IDS)).logits - before).abs().max() > 0.1
    assert_same_logits(tmp_path / "run", merged)
    assert_same_logits(tmp_path / "run", peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))


def test_a_llama_that_learnt_chats_from_scratch_is_exported_with_its_template(tmp_path):
    tasks.train(
        "llama",
        data=write_chats(tmp_path / "chats.json"),
        width=16,
        heads=4,
        kv_heads=2,
        layers=1,
        context=80,
        steps=3,
        out=tmp_path / "run",
    )
    tasks.export(tmp_path / "run", out=tmp_path / "copy")
    model, own = shoal.models.load(tmp_path / "run")
    chat = [{"role": "user", "content": "Fish 3?"}]
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "copy").apply_chat_template(chat).input_ids
    assert own.encode_chat(chat) == ids
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    assert_allclose(model(np.array([ids])), module(torch.tensor([ids])).logits.detach(), atol=1e-4)


def test_the_openai_client_chats_streams_and_completes(tmp_path):
    save_model(tmp_path, dtype=torch.bfloat16)
    with subprocess.Popen(
        ["shoal", "serve", tmp_path, "--name=fish", "--port=0", "--token=secret"],
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = server.stdout.readline().partition("/models/")[0]
            client = openai.OpenAI(
                base_url=url, api_key="secret", http_client=openai.DefaultHttpxClient(trust_env=False)
            )
            assert (
                [model.id for model in client.models.list()]
                == [client.models.retrieve("fish").id]
                == ["fish"]
            )

            def chat(seed, **options):
                messages = [{"role": "user", "content": [{"type": "text", "text": "herring " * seed}]}]
                return client.chat.completions.create(
                    **{"model": "fish", "messages": messages, "seed": seed, "max_tokens": 40} | options
                )

            alone = [chat(seed) for seed in range(1, 9)]
            with ThreadPoolExecutor(8) as pool:
                streams = list(
                    pool.map(
                        lambda seed: list(chat(seed, stream=True, stream_options={"include_usage": True})),
                        range(1, 9),
                    )
                )
            for whole, (*parts, last) in zip(alone, streams, strict=True):
                assert (
                    "".join(part.choices[0].delta.content or "" for part in parts)
                    == whole.choices[0].message.content
                )
                assert parts[-1].choices[0].finish_reason == whole.choices[0].finish_reason
                assert last.usage == whole.usage
            completion = client.completions.create(
                model="fish", prompt="A shoal", temperature=0, max_tokens=9
            )
            assert completion.choices[0].text == tasks.generate(
                tmp_path, prompt="A shoal", temperature=0, length=9
            )
            with pytest.raises(openai.BadRequestError, match="context is 300"):
                chat(400, stream=True)
            with pytest.raises(openai.BadRequestError, match='"n" is 2'):
                chat(1, n=2)
            with pytest.raises(openai.NotFoundError, match="only"):
                chat(1, model="whale")
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="guess").models.list()
        finally:
            server.terminate()


def saved_by_timm(folder, name):
    module = timm.create_model(name, num_classes=7, pretrained_cfg_overlay={"input_size": (3, 40, 40)})
    return (
        module,
        lambda: timm.models._hub.save_for_hf(module, folder, safe_serialization=True),
        timm.data.create_transform(**timm.data.resolve_model_data_config(module)),
    )


def saved_by_transformers(folder, layer_type):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 2, 1], layer_type=layer_type, num_labels=7
    )
    module = transformers.ResNetForImageClassification(config)
    module.register_forward_hook(lambda _module, _inputs, outputs: outputs.logits)
    processor = transformers.ConvNextImageProcessor(
        size={"shortest_edge": 40},
        crop_pct=0.8,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
        resample=3,
    )
    processor.save_pretrained(folder)
    return (
        module,
        lambda: module.save_pretrained(folder),
        lambda image: processor(image, return_tensors="pt").pixel_values[0],
    )


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (saved_by_timm, "resnet18"),
        (saved_by_timm, "resnet34"),
        (saved_by_timm, "resnet50"),
        (saved_by_transformers, "basic"),
        (saved_by_transformers, "bottleneck"),
    ],
)
def test_a_resnet_gives_its_librarys_answers_for_a_picture(make, name, tmp_path):
    torch.manual_seed(0)
    module, save, prepare = make(tmp_path / "hub", name)
    for vector in (value for value in module.state_dict().values() if value.ndim == 1):
        vector += 0.1 * torch.rand_like(vector)
    save()
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize(
        (131, 90), Image.BICUBIC
    )
    picture.save(tmp_path / "a.png")
    prepared = prepare(picture)
    logits = module.eval()(prepared[None]).detach()
    # Black and white show the library's normalisation, and so give its pixels back.
    black, white = (prepare(Image.new("RGB", (50, 50), colour)) for colour in ("black", "white"))
    pixels = ((prepared - black) / (white - black)).permute(1, 2, 0)[None].numpy()
    assert_allclose(shoal.models.load(tmp_path / "hub")[0](pixels), logits, atol=1e-3)
    predicted = tasks.predict(tmp_path / "hub", data=tmp_path / "a.png")
    assert predicted["probability"] == pytest.approx([logits.softmax(-1).max().item()], abs=2e-3)
