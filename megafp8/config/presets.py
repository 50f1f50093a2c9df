"""Well-known models, each as the training flags that describe it."""


def _gpt(layers: int, hidden: int, heads: int, length: int) -> str:
    sizes = f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} --seq-length {length}"
    return f"{sizes} --vocab-size 50257"


def _llama(layers: int, hidden: int, heads: int, groups: int, width: int, family: str) -> str:
    grouped = f"--group-query-attention --num-query-groups {groups}" if groups < heads else ""
    return f"""--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} {grouped}
        --ffn-hidden-size {width} --swiglu --normalization RMSNorm --position-embedding-type rope
        --disable-bias-linear --hidden-dropout 0 --attention-dropout 0 {family}"""


_LLAMA_2 = "--untie-embeddings-and-output-weights --seq-length 4096 --vocab-size 32000"
_LLAMA_3_TIED = "--rotary-base 500000 --seq-length 8192 --vocab-size 128256"
_LLAMA_3 = f"--untie-embeddings-and-output-weights {_LLAMA_3_TIED}"
_LLAMA_3_2 = f"--use-rope-scaling --rope-scaling-factor 32 {_LLAMA_3_TIED}"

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
}


def preset_flags(name: str) -> list[str] | None:
    """Case and hyphens do not matter, so "Llama-2-7B" is "llama2-7b"."""
    found = (flags for key, flags in PRESETS.items() if key.replace("-", "") == name.lower().replace("-", ""))
    return next((flags.split() for flags in found), None)
