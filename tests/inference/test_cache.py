"""Generation with the KV cache against whole passes, for every option that attention has."""

import pytest
import torch

import megafp8
from megafp8.inference import cache
from megafp8.inference.generation import Decoder, Prompt, Sampler, answers
from megafp8.tokenizer.tokenizers import build_tokenizer
from tests.checkpoint.models import random_model, save
from tests.engines import build
from tests.extension import zoo
from tests.runs import GPT, LLAMA, config, relative_error

POSITIONS = 16
ARCHITECTURES = {
    "learned positions": GPT,
    "no positions": f"{GPT} --position-embedding-type none",
    "groups": LLAMA,
    "one group, with a bias": f"{LLAMA} --num-query-groups 1 --add-qkv-bias --kv-channels 12",
    "partial, interleaved RoPE": f"{LLAMA} --rotary-percent 0.5 --rotary-interleaved",
    "scaled RoPE": f"{LLAMA} --use-rope-scaling --rotary-seq-len-interpolation-factor 2",
    "window": f"{LLAMA} --window-size 3,0",
    "YaRN, and a window and RoPE in some layers": f"""{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4
        --num-layers 3 --window-size 3,0 --window-attn-skip-freq 2 --no-rope-freq 3""",
    "QK norm": f"{LLAMA} --qk-layernorm",
}
PROMPTS = {"one": [[5]], "ragged": [[3, 1], [8, 1, 60, 4, 4, 17, 30], [7, 7, 2]]}


def per_token(site):
    gate = site.per_token("gate", lambda: zoo.Gate(site.hidden_size))
    return [site.attention(), gate, site.attention(name="again"), site.mlp(core=lambda n: zoo.Channels(n, site.gated))]


def per_sequence(site):
    return [site.attention(), site.per_sequence("conv", lambda: zoo.Convolution(site.hidden_size)), site.mlp()]


def own_core(site):
    return [site.attention(core=zoo.Heads), site.mlp()]


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """So that it grows several times."""
    monkeypatch.setattr(cache, "SLOT_MULTIPLE", 4)


def initial_model(folder, flags):
    save(build(flags, "--mock-data --init-method-std 0.3"), folder)
    return megafp8.load_model(folder)


def decode(model, prompts, monkeypatch, tolerance=1e-5):
    """Go past the model's length, holding each step's logits to a pass over that sample alone.

    Returns how many tokens of a sample each step passed through the model.
    """
    network, samples, widths = model.network(), [list(prompt) for prompt in prompts], []
    decoder, states = Decoder(network, prompts, POSITIONS), network.states

    def counted(tokens, *rest):
        widths.append(tokens.shape[1])
        return states(tokens, *rest)

    for step in range(POSITIONS + 2):
        with monkeypatch.context() as patch:
            patch.setattr(network, "states", counted)
            logits = decoder.logits()
        for ours, sample in zip(logits, samples, strict=True):
            assert relative_error(ours, model(torch.tensor([sample[-POSITIONS:]]))[0, -1]) < tolerance
            sample.append((7 * step + sample[0]) % 67)
        decoder.append([sample[-1] for sample in samples])
        if step == 4 and len(samples) > 1:
            decoder.keep([1, 2])
            samples = samples[1:]
    return widths


@pytest.mark.parametrize("flags", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_cache_gives_the_logits_of_a_whole_pass(flags, tmp_path, monkeypatch):
    """FP32 sums in another order differ by about 1e-6."""
    model = initial_model(tmp_path, flags)
    for prompts in PROMPTS.values():
        longest = max(map(len, prompts))
        widths = decode(model, prompts, monkeypatch)
        assert widths == [longest] + [1] * (POSITIONS - longest) + [POSITIONS] * (longest + 1)


@pytest.mark.parametrize("window", [0, 3, 5])
def test_a_layer_with_a_window_keeps_only_the_keys_in_it(window, tmp_path, monkeypatch):
    """Some prompts are shorter than the window, and some longer."""
    model = initial_model(tmp_path, f"{LLAMA} --window-size {window},0 --window-attn-skip-freq 2")
    decoder = Decoder(model.network(), PROMPTS["ragged"], POSITIONS)
    for slots in 7, 8, 12:
        decoder.logits()
        assert [kept.shape[3] for kept in decoder._cache._kept.values()] == [window + 1, slots]
        decoder.append([1, 2, 3])
    for prompts in PROMPTS.values():
        decode(model, prompts, monkeypatch)


def test_the_cache_works_in_bf16(tmp_path, monkeypatch):
    """Each rounding is up to 4e-3, and a key in the wrong slot is off by more than 0.2."""
    decode(initial_model(tmp_path, LLAMA).to(torch.bfloat16), PROMPTS["ragged"], monkeypatch, tolerance=3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_cache_works_on_a_gpu(flags, tmp_path, monkeypatch):
    """Products there may be TF32."""
    decode(initial_model(tmp_path, flags).cuda(), PROMPTS["ragged"], monkeypatch, tolerance=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("block", "caches"), [(per_token, True), (per_sequence, False), (own_core, False)])
def test_an_extension_has_the_cache_unless_it_looks_along_the_sequence(block, caches, corpus, tmp_path, monkeypatch):
    extension = megafp8.Extension(block=block)
    megafp8.train(config(LLAMA, corpus, "--train-iters 1 --save", tmp_path), extension)
    widths = decode(megafp8.load_model(tmp_path, extension=extension), PROMPTS["ragged"], monkeypatch)
    assert (1 in widths) == caches


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("GPT2", {}), ("Mistral", {"sliding_window": 4}), ("Qwen3", {})])
def test_a_batch_of_prompts_is_continued_as_transformers_continues_each(family, settings, tmp_path):
    theirs = random_model(family, eos_token_id=66, **settings)
    theirs.save_pretrained(tmp_path)
    prompts = [Prompt(tokens, count) for tokens, count in zip(PROMPTS["ragged"], (12, 3, 8), strict=True)]
    expected = [
        theirs.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()
        for tokens, count, *_ in prompts
    ]
    network, tokenizer = megafp8.load_model(tmp_path).network(), build_tokenizer(config(GPT).tokenizer)
    for batch_size in (1, 2, 3):
        assert answers(network, tokenizer, prompts, POSITIONS, batch_size, lambda count: None) == expected


@pytest.mark.parametrize(
    ("sampler", "shares"),
    [
        (Sampler(1.0), [0.1, 0.6, 0.3]),
        (Sampler(0.5), [1 / 46, 36 / 46, 9 / 46]),
        (Sampler(1.0, top_k=2), [0, 2 / 3, 1 / 3]),
        (Sampler(1.0, top_p=0.7), [0, 2 / 3, 1 / 3]),
        (Sampler(1.0, top_p=0.5), [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_they_should_be(sampler, shares):
    """A share of 2,000 draws has a standard deviation of at most 0.011."""
    logits, generator = torch.tensor([0.1, 0.6, 0.3]).log(), torch.Generator().manual_seed(0)
    draws = [sampler.choose(logits, generator) for _ in range(2000)]
    assert [draws.count(token) / len(draws) for token in range(3)] == pytest.approx(shares, abs=0.04)
