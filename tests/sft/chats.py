"""A small tokenizer with the special tokens of three families, templates in their styles, and conversations."""

import functools
import json
import random
from typing import NamedTuple

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from megafp8.config import TokenizerConfig
from megafp8.data.loader import build_streams
from megafp8.sft.splits import prepare_conversations, with_chosen_template
from megafp8.tokenizer.tokenizers import build_tokenizer
from tests.runs import config

WORDS = "the a red blue stone river small bird runs sings over under why how yes no café 東京".split()  # noqa: SIM905
SPECIAL = "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> [INST] [/INST] <|aside|>"

CHATML = """{% for m in messages %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
LLAMA3 = """{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>{{ '\\n\\n' }}
{%- if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot_id|>{% endgeneration %}
{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}"""
MISTRAL = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Turns must alternate.') }}{% endif %}
{% if m.role == 'user' %}[INST] {% if loop.first and messages[0].role == 'system' %}{{ messages[0].content ~ '\\n\\n' }}
{%- endif %}{{ m.content }}[/INST]
{%- else %}{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}
{% endfor %}"""
STYLES = {"chatml": CHATML, "llama3": LLAMA3, "mistral": MISTRAL}
# These two rewrite earlier turns: one drops their reasoning, and one moves the system message to the last question.
FORGETFUL = """{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}
{{- m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
MOVING = MISTRAL.replace("loop.first", "loop.last")


@functools.cache
def _trained():
    model = Tokenizer(models.BPE())
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=352, special_tokens=SPECIAL.split(), initial_alphabet=alphabet, show_progress=False
    )
    model.train_from_iterator([" ".join(WORDS * 2), "user", "assistant", "system"], trainer)
    return model.to_str()


def save_tokenizer(folder, template=None):
    """Returns transformers' tokenizer of that folder."""
    model = Tokenizer.from_str(_trained())
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=model, bos_token="<s>", eos_token="</s>")
    fast.chat_template = template
    fast.save_pretrained(folder)
    return fast


def our_tokenizer(folder):
    return build_tokenizer(TokenizerConfig("HuggingFaceTokenizer", str(folder)))


def turns(*contents, system=None):
    """Questions and answers in turn."""
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


def conversations(count, seed=0, most_words=6):
    """Each answer repeats its question's last words."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        contents = []
        for _ in range(draw.randint(1, 2)):
            words = draw.choices(WORDS, k=draw.randint(1, most_words))
            contents += [" ".join(words), " ".join(words[draw.randrange(len(words)) :])]
        made.append(turns(*contents, system=draw.choice([None, None, "the river"])))
    return made


def write(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def save_model(folder, template=None):
    """A small Llama with its tokenizer. Returns both, as transformers has them."""
    tokenizer = save_tokenizer(folder, template)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    settings = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(settings)
    model.save_pretrained(folder)
    return model, tokenizer


class Passage(NamedTuple):
    text: str
    answers: list


def opened(folder, *flags):
    """The streams of a run on the tokenizer in `folder`, that tokenizer, and the run's settings."""
    given = "--sft --tokenizer-type HuggingFaceTokenizer --seq-length 128 --micro-batch-size 1 --eval-iters 0"
    settings = config(given, "--tokenizer-model", folder, *flags).replace(world_size=1)
    tokenizer = with_chosen_template(settings, build_tokenizer(settings.tokenizer))
    settings, prepared = prepare_conversations(settings, tokenizer)
    return build_streams(settings, tokenizer, None, {}, prepared), tokenizer, settings


def trained(folder, *flags):
    """Each passage of one epoch, as text, with the stretches of it that take a loss."""
    streams, tokenizer, _ = opened(folder, *flags)
    found = []
    for drawn in streams.train.samples.at(range(streams.train.pass_length)):
        cuts = drawn.sample.document_starts[1:]
        for ids, mask in zip(np.split(drawn.sample.tokens, cuts), np.split(drawn.sample.loss_mask, cuts), strict=True):
            edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
            found.append(Passage(tokenizer.decode(ids), [tokenizer.decode(ids[a:b]) for a, b in edges]))
    return sorted(found)
