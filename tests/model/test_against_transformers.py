"""With the same weights, logits and gradients are those of `transformers` in FP32."""

import re

import pytest
import torch
import transformers

from tests import engines
from tests.reference import assert_tensors_close
from tests.runs import GPT, LLAMA, relative_error

SIZES = dict(vocab_size=67, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, rms_norm_eps=1e-5, bos_token_id=0, eos_token_id=0)
LLAMA_3 = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA_3 |= dict(original_max_position_embeddings=8192)
SHORT = dict(original_max_position_embeddings=64, low_freq_factor=0.5, high_freq_factor=6.0)
GPT_2 = dict(vocab_size=67, n_embd=32, n_inner=48, n_layer=2, n_head=4, n_positions=16, bos_token_id=0, eos_token_id=0)
# Samples have 48 tokens: three times the original context, and many windows.
LONG = f"{LLAMA} --seq-length 48 --kv-channels 32 --rotary-base 100"
YARN_FLAGS = "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 16"
YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=16)
LONG_SIZES = SIZES | dict(head_dim=32, max_position_embeddings=64, rope_parameters=dict(rope_theta=100.0))
DEEP = LONG_SIZES | dict(num_hidden_layers=4)
FULL, SLIDING = "full_attention", "sliding_attention"
CASES = {
    "llama": (LLAMA, "Llama", SIZES),
    "llama tied": (
        LLAMA.replace("--untie-embeddings-and-output-weights", ""),
        "Llama",
        SIZES | dict(tie_word_embeddings=True),
    ),
    "llama 3.1": (
        f"{LLAMA} --use-rope-scaling --rotary-base 500000 --kv-channels 32 --seq-length 160",
        "Llama",
        SIZES | dict(head_dim=32, rope_parameters=LLAMA_3, max_position_embeddings=131072),
    ),
    "llama 3.1 from a short context": (
        f"""{LLAMA} --use-rope-scaling --rotary-base 500000 --kv-channels 32 --rope-scaling-original-context 64
            --rope-scaling-low-freq-factor 0.5 --rope-scaling-high-freq-factor 6""",
        "Llama",
        SIZES | dict(head_dim=32, rope_parameters=LLAMA_3 | SHORT),
    ),
    "mistral": (f"{LLAMA} --window-size 4,0", "Mistral", SIZES | dict(sliding_window=5)),
    "qwen2": (f"{LLAMA} --add-qkv-bias", "Qwen2", SIZES),
    "qwen3": (f"{LLAMA} --qk-layernorm --kv-channels 16", "Qwen3", SIZES | dict(head_dim=16)),
    "qwen2 with yarn": (f"{LONG} {YARN_FLAGS} --add-qkv-bias", "Qwen2", LONG_SIZES | dict(rope_parameters=YARN)),
    "qwen3 with all of yarn's settings": (
        f"""{LONG} {YARN_FLAGS} --qk-layernorm --yarn-beta-fast 2 --yarn-beta-slow 0.25 --mscale 2 --mscale-all-dim 0.5
            --no-yarn-correction-range-round-to-int""",
        "Qwen3",
        LONG_SIZES
        | dict(rope_parameters=YARN | dict(beta_fast=2, beta_slow=0.25, mscale=2, mscale_all_dim=0.5, truncate=False)),
    ),
    "yarn with a blend that ends past the last pair": (
        f"{LONG} {YARN_FLAGS} --yarn-beta-fast 1 --yarn-beta-slow 1e-5",
        "Llama",
        LONG_SIZES | dict(rope_parameters=YARN | dict(beta_fast=1, beta_slow=1e-5)),
    ),
    "qwen2 with a window in its last layers": (
        f"{LONG} --num-layers 4 --add-qkv-bias --window-size 4,0 --window-attn-skip-freq [0]+[1]*3",
        "Qwen2",
        DEEP | dict(use_sliding_window=True, sliding_window=5, max_window_layers=1),
    ),
    "ministral": (
        f"{LONG} --num-layers 4 --window-size 4,0 --window-attn-skip-freq 3",
        "Ministral",
        DEEP | dict(sliding_window=5, layer_types=[SLIDING, SLIDING, FULL, SLIDING]),
    ),
    "smollm3": (
        f"{LONG} --num-layers 4 --no-rope-freq 2",
        "SmolLM3",
        DEEP | dict(no_rope_layer_interval=2, tie_word_embeddings=False, pad_token_id=None),
    ),
    "smollm3 with yarn, a window and an fp32 stream": (
        f"""{LONG} {YARN_FLAGS} --num-layers 4 --no-rope-freq [1,0,0,1] --window-size 6,0 --window-attn-skip-freq 2
            --fp32-residual-connection""",
        "SmolLM3",
        DEEP
        | dict(rope_parameters=YARN, no_rope_layers=[0, 1, 1, 0], tie_word_embeddings=False, pad_token_id=None)
        | dict(use_sliding_window=True, sliding_window=7, layer_types=[SLIDING, FULL] * 2),
    ),
    "gpt2": (GPT, "GPT2", GPT_2),
    "gpt2 with the exact gelu": (f"{GPT} --no-bias-gelu-fusion", "GPT2", GPT_2 | dict(activation_function="gelu")),
}
LLAMA_NAMES = {
    r"model\.embed_tokens": "embedding",
    r"model\.norm": "final_norm",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "mlp_norm",
    "o_proj": "attention_out",
    r"model\.|self_attn\.|mlp\.|_proj": "",
}
GPT_NAMES = {
    r"transformer\.": "",
    "wte": "embedding",
    "wpe": "positions",
    r"^h\.": "layers.",
    "ln_1": "attention_norm",
    "ln_2": "mlp_norm",
    "ln_f": "final_norm",
    r"attn\.c_proj": "attention_out",
    r"mlp\.c_fc": "up",
    r"mlp\.c_proj": "down",
}


def by_our_names(model, pick):
    """Views of `pick(parameter)` for each of the model's parameters."""
    is_gpt, views = model.config.model_type == "gpt2", {}
    for name, parameter in model.named_parameters():
        for pattern, ours in (GPT_NAMES if is_gpt else LLAMA_NAMES).items():
            name = re.sub(pattern, ours, name)
        tensor = pick(parameter).t() if is_gpt and name.startswith("layers") else pick(parameter)
        parts = ["q", "k", "v"] if "attn.c_attn" in name else [""]
        views |= {name.replace("attn.c_attn", p): view for p, view in zip(parts, tensor.chunk(len(parts)), strict=True)}
    return views


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_logits_and_every_gradient_match(case, kernels, corpus):
    flags, family, settings = CASES[case]
    run = engines.build(flags, corpus, "--global-batch-size 2 --kernels", kernels)
    weights = engines.random_weights(run)
    engines.set_weights(run, weights)
    theirs = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**settings)).eval()
    for name, view in by_our_names(theirs, lambda parameter: parameter.data).items():
        view.copy_(weights[name])

    (microbatch,) = engines.next_batch(run)
    logits = theirs(torch.tensor(microbatch.tokens)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(microbatch.labels).flatten())
    loss.backward()

    assert relative_error(engines.logits(run, microbatch), logits.detach()) < 1e-5
    outcome = engines.step(run, apply=False)
    assert outcome.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_tensors_close(engines.gradients(run, outcome), by_our_names(theirs, lambda parameter: parameter.grad))
