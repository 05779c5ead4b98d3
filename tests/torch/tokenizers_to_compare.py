"""Small tokenizers that are built as those of the Llama family are, and chat templates of their kinds."""

import json

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

CORPUS = [
    "A shoal of 12345 herring swims past the harbour, and they've seen it's cold.\n\n",
    "Größe, café und naïve Überfahrt: 東京の魚 🐟 costs $7.50!\n",
    "  system user assistant\tanswers   questions. The user's  turn\r\n",
] * 5
MARKUP = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
WORDS = r"(?i:'s|'ve)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(tokenizer, alphabet, special):
    tokenizer.train_from_iterator(
        CORPUS,
        trainers.BpeTrainer(
            vocab_size=420, initial_alphabet=alphabet, special_tokens=special, show_progress=False
        ),
    )
    return tokenizer


def of_bytes(steps, normalizer=None, *, use_regex=False, add_prefix_space=False, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer = normalizer
    last = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    tokenizer.decoder = decoders.ByteLevel()
    return trained(tokenizer, pre_tokenizers.ByteLevel.alphabet(), MARKUP)


def of_pieces(normalizer=None, pre_tokenizer=None, *, byte_fallback=True):
    """As converted from SentencePiece."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=byte_fallback, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    file = json.loads(trained(tokenizer, [], ["<unk>", *MARKUP]).to_str())
    tokens = file["model"]["vocab"]
    tokens |= {f"<0x{byte:02X}>": len(tokens) + byte for byte in range(256)}
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return with_start(tokenizer)


def with_start(tokenizer, template="<s> $A"):
    marks = [(mark, tokenizer.token_to_id(mark)) for mark in ("<s>", "</s>")]
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), processors.TemplateProcessing(template, special_tokens=marks)]
    )
    return tokenizer


def with_added_words(tokenizer):
    tokenizer.add_tokens(
        [
            AddedToken("Fin", single_word=True),
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            "[R][",
        ]
    )
    return tokenizer


def split(behavior, **options):
    return of_bytes([pre_tokenizers.Split(Regex(r"[ .]"), behavior, **options)])


TOKENIZERS = {
    "smollm": lambda: of_bytes([pre_tokenizers.Digits(individual_digits=True)], use_regex=True),
    "llama3": lambda: with_start(
        of_bytes([pre_tokenizers.Split(Regex(WORDS), "isolated")], ignore_merges=True)
    ),
    "qwen": lambda: of_bytes([pre_tokenizers.Split(Regex(WORDS), "isolated")], normalizers.NFC()),
    "llama2": lambda: of_pieces(
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral": lambda: of_pieces(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "unknowns": lambda: of_pieces(pre_tokenizer=pre_tokenizers.Metaspace(), byte_fallback=False),
    "added words": lambda: with_start(
        with_added_words(
            of_bytes(
                [pre_tokenizers.Digits()],
                normalizers.Sequence([normalizers.NFKD(), normalizers.Lowercase()]),
                use_regex=True,
                add_prefix_space=True,
            )
        ),
        "<s> $A </s>",
    ),
    "removed": lambda: split("removed"),
    "inverted": lambda: split("removed", invert=True),
    "with previous": lambda: split("merged_with_previous"),
    "with next": lambda: split("merged_with_next"),
    "contiguous": lambda: split("contiguous"),
}


def saved(folder, kind="smollm", template=None, end="</s>"):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=TOKENIZERS[kind](), bos_token="<s>", eos_token=end, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


CHATML = (
    "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nYou know fish.<|im_end|>\\n' }}{% endif %}"
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHATML_AS_TEXT = """\
{# Tools are beyond a chat. #}
{% if tools %}
Call these: {{ tools | tojson }}
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn['role'] }}
{{ turn['content'] | trim }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
CHATML_WITH_REASONING = """\
{%- set seen = namespace(question=0) %}
{%- for turn in messages %}
  {%- if turn.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}
{%- endfor %}
{%- for turn in messages %}
  {%- set said = turn.content.split('</think>')[-1].lstrip('\\n')
        if '</think>' in turn.content else turn.content %}
  {%- set thought = turn.content.split('</think>')[0].split('<think>')[-1]
        if '</think>' in turn.content else '' %}
  {%- if turn.role == 'assistant' and loop.index0 > seen.question %}
    {{- '<|im_start|>' + turn.role + '\\n<think>\\n' + thought.strip('\\n')
        + '\\n</think>\\n\\n' + said.lstrip('\\n') }}
  {%- else %}
    {{- '<|im_start|>' + turn.role + '\\n' + said }}
  {%- endif %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
HEADERS = (
    "{% for turn in turns %}"
    "{{ '<|start_header_id|>' + turn.role + '<|end_header_id|>\\n\\n' + turn.content | trim + '<|eot_id|>' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"
)
SPLIT_OFF_SYSTEM = (
    "{% set turns = messages %}{% if messages[0].role == 'system' %}"
    "{% set system_message = messages[0].content %}{% set turns = messages[1:] %}{% endif %}{{ bos_token }}"
)
WITH_DATES = (
    SPLIT_OFF_SYSTEM + "{% set day = '1 Jan 2025' %}{{ '<|start_header_id|>system<|end_header_id|>\\n\\n' }}"
    "{{ 'Cutting Knowledge Date: May 2024\\n' }}{{ 'Today Date: ' + day + '\\n\\n' }}"
    "{{ system_message | trim + '<|eot_id|>' }}" + HEADERS
)


def instructions(place, before, after, answer):
    return (
        SPLIT_OFF_SYSTEM
        + "{% for turn in turns %}{% if turn.role != 'user' %}{{ "
        + answer
        + " + eos_token }}"
        "{% elif loop." + place + " and system_message is defined %}"
        f"{{{{ '{before}' + system_message + '\\n\\n' + turn.content + '{after}' }}}}"
        f"{{% else %}}{{{{ '{before}' + turn.content + '{after}' }}}}{{% endif %}}{{% endfor %}}"
    )


# Each with the tokenizer of its models.
TEMPLATES = {
    "chatml": ("smollm", CHATML),
    "chatml without tools": (
        "smollm",
        CHATML.replace("if messages", "if tools is none and messages").replace("You know fish.", ""),
    ),
    "chatml as text": ("qwen", CHATML_AS_TEXT),
    "chatml with reasoning": ("qwen", CHATML_WITH_REASONING),
    "llama3": ("llama3", "{{ bos_token }}{% set turns = messages %}" + HEADERS),
    "llama3 with dates": ("llama3", WITH_DATES),
    "mistral": ("mistral", instructions("first", " [INST] ", " [/INST]", "' ' + turn.content")),
    "later mistral": ("llama2", instructions("last", "[INST] ", "[/INST]", "' ' + turn.content | trim")),
}
