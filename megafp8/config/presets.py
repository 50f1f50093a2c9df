"""Well-known models, each as the training flags that describe it."""

import os


def _gpt(layers: int, hidden: int, heads: int, length: int) -> str:
    sizes = f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} --seq-length {length}"
    return f"{sizes} --vocab-size 50257"


def _llama(layers: int, hidden: int, heads: int, groups: int, width: int, family: str) -> str:
    grouped = f"--group-query-attention --num-query-groups {groups}" if groups < heads else ""
    return f"""--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} {grouped}
        --ffn-hidden-size {width} --swiglu --normalization RMSNorm --position-embedding-type rope
        --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 {family}"""


_UNTIED = "--untie-embeddings-and-output-weights"
_LLAMA_2 = f"{_UNTIED} --seq-length 4096 --vocab-size 32000"
_LLAMA_3_TIED = "--rotary-base 500000 --seq-length 8192 --vocab-size 128256"
_LLAMA_3 = f"{_UNTIED} {_LLAMA_3_TIED}"
_LLAMA_3_2 = f"--use-rope-scaling --rope-scaling-factor 32 {_LLAMA_3_TIED}"
_QWEN = "--rotary-base 1000000 --seq-length 4096"
_QWEN_2_TIED = f"{_QWEN} --add-qkv-bias --norm-epsilon 1e-6 --vocab-size 151936"
_QWEN_2 = f"{_QWEN} --add-qkv-bias {_UNTIED} --vocab-size 152064"
_QWEN_3_TIED = f"{_QWEN} --qk-layernorm --kv-channels 128 --norm-epsilon 1e-6 --vocab-size 151936"
_QWEN_3 = f"{_QWEN_3_TIED} {_UNTIED}"
_MISTRAL = f"{_UNTIED} --seq-length 8192"
_NEMO = f"{_MISTRAL} --kv-channels 128 --vocab-size 131072"
_MINISTRAL = f"{_NEMO} --rotary-base 1e8 --window-size 32767,0 --window-attn-skip-freq ([0]+[1]*3)*9"
_SMOLLM_3 = "--rotary-base 5000000 --no-rope-freq 4 --norm-epsilon 1e-6 --seq-length 4096 --vocab-size 128256"
_MIXTRAL = f"{_MISTRAL} --rotary-base 1000000 --vocab-size 32000 --num-experts 8 --moe-router-topk 2"
_QWEN_3_MOE = f"{_QWEN_3} --num-experts 128 --moe-router-topk 8"

# Before these were presets, such a name meant a folder. It still does, if there is a model in one.
_BEHIND_FOLDERS = {
    "qwen2.5-0.5b": _llama(24, 896, 14, 2, 4864, _QWEN_2_TIED),
    "qwen2.5-1.5b": _llama(28, 1536, 12, 2, 8960, _QWEN_2_TIED),
    "qwen2.5-3b": _llama(36, 2048, 16, 2, 11008, _QWEN_2_TIED),
    "qwen2.5-7b": _llama(28, 3584, 28, 4, 18944, f"{_QWEN_2} --norm-epsilon 1e-6"),
    "qwen2.5-14b": _llama(48, 5120, 40, 8, 13824, _QWEN_2),
    "qwen2.5-32b": _llama(64, 5120, 40, 8, 27648, _QWEN_2),
    "qwen2.5-72b": _llama(80, 8192, 64, 8, 29568, _QWEN_2),
    "qwen3-0.6b": _llama(28, 1024, 16, 8, 3072, _QWEN_3_TIED),
    "qwen3-1.7b": _llama(28, 2048, 16, 8, 6144, _QWEN_3_TIED),
    "qwen3-4b": _llama(36, 2560, 32, 8, 9728, _QWEN_3_TIED),
    "qwen3-8b": _llama(36, 4096, 32, 8, 12288, _QWEN_3),
    "qwen3-14b": _llama(40, 5120, 40, 8, 17408, _QWEN_3),
    "qwen3-32b": _llama(64, 5120, 64, 8, 25600, _QWEN_3),
    "mistral-7b": _llama(32, 4096, 32, 8, 14336, f"{_MISTRAL} --window-size 4095,0 --vocab-size 32000"),
    "mistral-7b-v0.3": _llama(32, 4096, 32, 8, 14336, f"{_MISTRAL} --rotary-base 1000000 --vocab-size 32768"),
    "mistral-nemo-12b": _llama(40, 5120, 32, 8, 14336, f"{_NEMO} --rotary-base 1000000"),
    "ministral-8b": _llama(36, 4096, 32, 8, 12288, _MINISTRAL),
    "smollm3-3b": _llama(36, 2048, 16, 4, 11008, _SMOLLM_3),
    "mixtral-8x7b": _llama(32, 4096, 32, 8, 14336, _MIXTRAL),
    "qwen3-30b-a3b": _llama(48, 2048, 32, 4, 6144, f"{_QWEN_3_MOE} --moe-ffn-hidden-size 768"),
}
PRESETS = {
    "gpt2": _gpt(12, 768, 12, 1024),
    "gpt2-medium": _gpt(24, 1024, 16, 1024),
    "gpt2-large": _gpt(36, 1280, 20, 1024),
    "gpt2-xl": _gpt(48, 1600, 25, 1024),
    "gpt3-125m": _gpt(12, 768, 12, 2048),
    "gpt3-350m": _gpt(24, 1024, 16, 2048),
    "gpt3-760m": _gpt(24, 1536, 16, 2048),
    "gpt3-1.3b": _gpt(24, 2048, 16, 2048),
    "gpt3-2.7b": _gpt(32, 2560, 32, 2048),
    "gpt3-6.7b": _gpt(32, 4096, 32, 2048),
    "gpt3-13b": _gpt(40, 5120, 40, 2048),
    "gpt3-175b": _gpt(96, 12288, 96, 2048),
    "llama2-7b": _llama(32, 4096, 32, 32, 11008, _LLAMA_2),
    "llama2-13b": _llama(40, 5120, 40, 40, 13824, _LLAMA_2),
    "llama2-70b": _llama(80, 8192, 64, 8, 28672, _LLAMA_2),
    "llama3-1b": _llama(16, 2048, 32, 8, 8192, _LLAMA_3_2),
    "llama3-3b": _llama(28, 3072, 24, 8, 8192, _LLAMA_3_2),
    "llama3-8b": _llama(32, 4096, 32, 8, 14336, _LLAMA_3),
    "llama3-70b": _llama(80, 8192, 64, 8, 28672, _LLAMA_3),
    "llama3-405b": _llama(126, 16384, 128, 8, 53248, f"--use-rope-scaling {_LLAMA_3}"),
    **_BEHIND_FOLDERS,
}


def preset_flags(name: str) -> list[str] | None:
    """Case and hyphens do not matter, so "Llama-2-7B" is "llama2-7b"."""
    key = next((key for key in PRESETS if key.replace("-", "") == name.lower().replace("-", "")), None)
    if key is None or (key in _BEHIND_FOLDERS and os.path.isfile(os.path.join(name, "config.json"))):
        return None
    return PRESETS[key].split()
