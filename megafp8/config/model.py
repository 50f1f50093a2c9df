"""What the model is, and the numbers it computes in."""

import dataclasses
import math
from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag
from megafp8.config.layer_patterns import Marks, expert_marks, marks_of

# The fields that count only under `use_rope_scaling`.
ROPE_SCALING = (
    "rope_scaling_factor",
    "rope_scaling_original_context",
    "rope_scaling_low_freq_factor",
    "rope_scaling_high_freq_factor",
)
# Those that count only under YaRN, and those whose place it takes.
YARN = (
    "rotary_scaling_factor",
    "yarn_original_max_position_embeddings",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_correction_range_round_to_int",
    "mscale",
    "mscale_all_dim",
)
REPLACED_BY_YARN = ("rotary_seq_len_interpolation_factor", "use_rope_scaling", *ROPE_SCALING)
ROTARY_TYPES = ("rope", "yarn")
# Those that count only with experts: how tokens are routed, and then also what decides which tensors there are.
ROUTING = (
    "moe_router_topk",
    "moe_router_score_function",
    "moe_router_pre_softmax",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
)
EXPERTS = (
    *ROUTING,
    "moe_layer_freq",
    "moe_ffn_hidden_size",
    "moe_router_enable_expert_bias",
    "moe_shared_expert_intermediate_size",
    "moe_shared_expert_gate",
)
# The values of `--recompute-modules` that never have work, and why.
IDLE_MODULES = {
    "layernorm": "norms are always recomputed",
    "moe_act": "activations are always recomputed",
    "shared_experts": "only moe recomputes a shared expert",
    "mla_up_proj": "without --multi-latent-attention",
}


@dataclass(frozen=True)
class ModelConfig:
    """Architecture.

    Everything needed to give stored weights their meaning, so a checkpoint records this section.
    """

    num_layers: int = flag(
        0, "Transformer layers. Required.", also=["--encoder-num-layers"], at_least=1, at_most=limits.MAX_LAYERS
    )
    hidden_size: int = flag(0, "Width of the residual stream. Required.", at_least=1, at_most=limits.MAX_WIDTH)
    num_attention_heads: int = flag(0, "Attention heads. Required.", at_least=1, at_most=limits.MAX_HEADS)
    group_query_attention: bool = flag(False, "Use grouped-query attention (GQA), with --num-query-groups KV heads.")
    num_query_groups: int = flag(1, "KV heads under --group-query-attention.", at_least=1)
    kv_channels: int | None = flag(
        None, "Head dimension; hidden size / heads if unset.", at_least=1, at_most=limits.MAX_WIDTH
    )
    ffn_hidden_size: int | None = flag(
        None,
        "MLP width; 4 x the hidden size if unset, or about 8/3 x with --swiglu.",
        at_least=1,
        at_most=limits.MAX_WIDTH,
    )
    normalization: str = flag("LayerNorm", "Type of the normalisation layers.", choices=["LayerNorm", "RMSNorm"])
    norm_epsilon: float = flag(1e-5, "Added to the variance in norms.", also=["--layernorm-epsilon"], at_least=0)
    apply_layernorm_1p: bool = flag(False, "Use zero-centred gains, so that norms multiply by 1 + weight.")
    qk_layernorm: bool = flag(False, "Normalise each Q and K head before RoPE.")
    swiglu: bool = flag(False, "Use SwiGLU, a gated SiLU, in the MLP.")
    squared_relu: bool = flag(False, "Use relu(x)^2 in the MLP.")
    no_bias_gelu_fusion: bool = flag(False, "Use the exact GELU instead of the tanh form, as Megatron then does.")
    disable_bias_linear: bool = flag(False, "Give the linear layers no bias.")
    add_qkv_bias: bool = flag(False, "Keep the QKV bias under --disable-bias-linear.")
    untie_embeddings_and_output_weights: bool = flag(False, "Give the output projection its own matrix.")
    position_embedding_type: str = flag(
        "learned_absolute",
        "Type of position embedding; yarn is RoPE with YaRN's context extension.",
        choices=["learned_absolute", "rope", "yarn", "none"],
    )
    max_position_embeddings: int = flag(0, "Longest sequence; --seq-length if unset.", at_least=1)
    rotary_base: float = flag(10000.0, "RoPE's theta.", at_least=1)
    rotary_percent: float = flag(1.0, "Fraction of each head that RoPE rotates.", at_least=0)
    rotary_interleaved: bool = flag(False, "Rotate adjacent channels as pairs, not the two halves of a head.")
    rotary_seq_len_interpolation_factor: float | None = flag(
        None, "Linear position interpolation: divide RoPE's positions by this.", at_least=1
    )
    use_rope_scaling: bool = flag(False, "Scale down the low RoPE frequencies, as Llama 3.1 does.")
    rope_scaling_factor: float = flag(8.0, "The factor of --use-rope-scaling.", at_least=1)
    rope_scaling_original_context: int = flag(8192, "The model's context length before --use-rope-scaling.", at_least=1)
    rope_scaling_low_freq_factor: float = flag(
        1.0, "A frequency with fewer rotations than this in the original context is scaled in full.", at_least=1e-30
    )
    rope_scaling_high_freq_factor: float = flag(
        4.0, "A frequency with more rotations than this in the original context is not scaled.", at_least=1e-30
    )
    rotary_scaling_factor: float = flag(1.0, "The factor by which YaRN extends the context.", at_least=1)
    yarn_original_max_position_embeddings: int = flag(4096, "The model's context length before YaRN.", at_least=1)
    yarn_beta_fast: float = flag(
        32.0, "YaRN does not scale a frequency with more rotations than this in the original context.", at_least=1e-30
    )
    yarn_beta_slow: float = flag(1.0, "YaRN scales in full a frequency with fewer rotations than this.", at_least=1e-30)
    yarn_correction_range_round_to_int: bool = flag(
        True, "Round YaRN's correction range out to whole pairs of channels; on if unset.", negatable=True
    )
    mscale: float = flag(1.0, "YaRN multiplies Q and K by 1 + 0.1 X ln(--rotary-scaling-factor).", at_least=0)
    mscale_all_dim: float = flag(0.0, "YaRN divides Q and K by 1 + 0.1 X ln(--rotary-scaling-factor).", at_least=0)
    no_rope_freq: str | None = flag(None, "No RoPE in every Nth layer, or where a list such as [0,0,0,1]*8 has 1.")
    window_size: str | None = flag(
        None, "Sliding-window attention, as LEFT,0: a token sees itself and LEFT tokens before it."
    )
    window_attn_skip_freq: str | None = flag(
        None, "Full attention in every Nth layer, or where a list such as [1,1,1,0]*8 has 0."
    )
    fp32_residual_connection: bool = flag(
        False, "Keep the residual stream and its gradient in FP32 under --bf16 or --fp16.", negatable=True
    )
    num_experts: int | None = flag(
        None,
        "Make each MLP a mixture of N experts (MoE); dense if unset or 0.",
        zero_is_off=True,
        at_most=limits.MAX_EXPERTS,
    )
    moe_layer_freq: str = flag(
        "1", "Experts in every Nth layer from the first, or where a list such as [0]+[1]*23 has 1.", may_be_empty=True
    )
    moe_ffn_hidden_size: int | None = flag(
        None, "An expert's width; the MLP's if unset.", at_least=1, at_most=limits.MAX_WIDTH
    )
    moe_router_topk: int = flag(2, "Experts that each token is routed to.", at_least=1, at_most=limits.MAX_TOPK)
    moe_router_score_function: str = flag(
        "softmax",
        "The function that turns the router's logits into scores.",
        choices=["softmax", "sigmoid", "sqrtsoftplus"],
    )
    moe_router_pre_softmax: bool = flag(
        False, "Take the softmax over all experts before the top-k, not over the chosen ones after it."
    )
    moe_router_topk_scaling_factor: float | None = flag(
        None, "Multiply the chosen experts' routing weights by this.", zero_is_off=True
    )
    moe_router_num_groups: int | None = flag(
        None, "Group-limited routing: divide the experts into N consecutive groups.", zero_is_off=True
    )
    moe_router_group_topk: int | None = flag(None, "Route a token only within its N best groups.", zero_is_off=True)
    moe_router_enable_expert_bias: bool = flag(
        False, "Balance loads without an auxiliary loss, by a bias on each expert's score."
    )
    moe_shared_expert_intermediate_size: int | None = flag(
        None,
        "Width of a shared expert, which takes every token; none if unset.",
        zero_is_off=True,
        at_most=limits.MAX_WIDTH,
    )
    moe_shared_expert_gate: bool = flag(False, "Weight the shared expert's output by a learned sigmoid gate.")
    vocabulary: int = 0  # Rows that take part in the softmax; from the tokenizer or the checkpoint.

    @property
    def head_size(self) -> int:
        return self.kv_channels or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_query_groups if self.group_query_attention else self.num_attention_heads

    @property
    def ffn_size(self) -> int:
        if self.ffn_hidden_size:
            return self.ffn_hidden_size
        return 8 * self.hidden_size // (3 * 64) * 64 if self.swiglu else 4 * self.hidden_size

    @property
    def activation(self) -> str:
        if self.swiglu or self.squared_relu:
            return "swiglu" if self.swiglu else "squared_relu"
        # Megatron's tanh form lives in its fused bias-and-GELU kernel, which needs a bias.
        return "gelu" if self.no_bias_gelu_fusion or self.disable_bias_linear else "gelu_tanh"

    @property
    def limits_expert_groups(self) -> bool:
        """Whether a token chooses among only some of the groups of experts."""
        return self.moe_router_group_topk not in (None, self.moe_router_num_groups)

    @property
    def rotary_size(self) -> int:
        """Channels of a head that RoPE rotates."""
        return int(self.head_size * self.rotary_percent) if self.position_embedding_type in ROTARY_TYPES else 0

    @property
    def rotary_layers(self) -> Marks:
        """Whether each layer has RoPE."""
        if not self.rotary_size:
            return (False,) * self.num_layers
        without = marks_of("--no-rope-freq", self.no_rope_freq or "0", self.num_layers, nth=True)
        return tuple(not mark for mark in without)

    @property
    def yarn_magnitude(self) -> float:
        """What YaRN multiplies its sines and cosines by. It sharpens attention, which more keys would blur."""
        growth = 0.1 * math.log(self.rotary_scaling_factor)
        return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)

    @property
    def window(self) -> int | None:
        """Earlier tokens that a token may see, in the layers that have a window; None for all of them."""
        left = int(self.window_size.strip("()[] ").split(",")[0]) if self.window_size else -1
        return left if left >= 0 else None

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's."""
        if (window := self.window) is None:
            return (None,) * self.num_layers
        marks = marks_of("--window-attn-skip-freq", self.window_attn_skip_freq or "0", self.num_layers, nth=False)
        return tuple(window if mark else None for mark in marks)

    @property
    def tied(self) -> bool:
        return not self.untie_embeddings_and_output_weights

    @property
    def expert_layers(self) -> Marks:
        """Whether each layer has experts in place of its MLP."""
        if not self.num_experts:
            return (False,) * self.num_layers
        return expert_marks(self.moe_layer_freq.strip() or "1", self.num_layers)

    @property
    def expert_ffn_size(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_size

    def without_idle_experts(self) -> "ModelConfig":
        """A dense model is the same whatever the settings of experts say, so there they get their defaults."""
        if self.num_experts:
            return self
        return dataclasses.replace(self, num_experts=None, **{name: getattr(ModelConfig, name) for name in EXPERTS})

    def routed_after_sinkhorn(self) -> "ModelConfig":
        """The settings that give Sinkhorn's weights, and its choices outside training."""
        return dataclasses.replace(
            self,
            moe_router_score_function="sigmoid" if self.moe_router_topk == 1 else "softmax",
            moe_router_pre_softmax=self.moe_router_topk > 1,
            moe_router_topk_scaling_factor=None,
            moe_router_num_groups=None,
            moe_router_group_topk=None,
        )


@dataclass(frozen=True)
class RandomConfig:
    """Initialisation and dropout."""

    seed: int = flag(1234, "Seeds the weights, dropout and the data order.", at_least=1, below=2**32)
    init_method_std: float = flag(0.02, "Standard deviation of the initial weights.", at_least=0)
    embedding_init_method_std: float | None = flag(
        None, "Standard deviation of the initial embeddings; --init-method-std if unset.", at_least=0
    )
    init_method_xavier_uniform: bool = flag(False, "Use Xavier uniform initialisation for the layers' matrices.")
    hidden_dropout: float = flag(0.1, "Dropout on the embedding and both residual branches.", at_least=0, below=1)
    attention_dropout: float = flag(0.1, "Dropout on attention probabilities.", at_least=0, below=1)


@dataclass(frozen=True)
class PrecisionConfig:
    """Precision and FP8."""

    bf16: bool = flag(False, "Compute in BF16, with FP32 master weights.")
    fp16: bool = flag(False, "Compute in FP16, with FP32 master weights and loss scaling.")
    loss_scale: float | None = flag(
        None, "Fixed loss scale for --fp16; dynamic if unset or 0.", at_least=1e-30, zero_is_off=True
    )
    initial_loss_scale: float = flag(2.0**32, "First dynamic loss scale.", at_least=1e-30)
    min_loss_scale: float = flag(1.0, "Minimum of the dynamic loss scale.", at_least=1e-30)
    loss_scale_window: float = flag(1000.0, "Steps without an overflow after which the loss scale doubles.", at_least=1)
    hysteresis: int = flag(2, "Overflows after which the loss scale starts to halve.", at_least=1)
    fp8_format: str | None = flag(
        None, "Run the transformer layers' GEMMs in FP8; hybrid uses E5M2 for gradients.", choices=["e4m3", "hybrid"]
    )
    fp8_recipe: str | None = flag(
        None,
        "How scales are chosen; tensorwise if unset, or delayed with --fp8-margin or an --fp8-amax-* flag.",
        choices=["tensorwise", "delayed", "blockwise"],
    )
    fp8_amax_history_len: int | None = flag(
        None, "Steps in the amax history of delayed scaling; 1 if unset.", at_least=1, at_most=limits.MAX_AMAX_HISTORY
    )
    fp8_amax_compute_algo: str | None = flag(
        None, "Which amax of that history delayed scaling uses; most_recent if unset.", choices=["most_recent", "max"]
    )
    fp8_margin: int = flag(0, "Delayed scaling leaves 2^N of headroom.", at_least=0, below=32)
    no_fp8_wgrad: bool = flag(False, "Keep the weight-gradient GEMM out of FP8.", also=["--disable-fp8-wgrad"])
    first_last_layers_bf16: bool = flag(False, "Keep the first and last layers' GEMMs out of FP8.")
    num_layers_at_start_in_bf16: int = flag(
        1, "Layers at the start that --first-last-layers-bf16 keeps out of FP8.", at_least=0
    )
    num_layers_at_end_in_bf16: int = flag(
        1, "Layers at the end that --first-last-layers-bf16 keeps out of FP8.", at_least=0
    )
    bf16_layers: tuple[str, ...] = flag((), "Regular expressions for the names of linear layers that stay out of FP8.")
    fp8_activations: bool | None = flag(
        None, "Save norm inputs and MLP activations for backward in FP8; on with --fp8-format.", negatable=True
    )
    fp8_param_gather: bool = flag(False, "Hold and all-gather the layers' weights in FP8, where that saves memory.")
    fp8_weight_cache: bool = flag(
        False, "Cast weights to FP8 once a step, in as many layers as fit. Faster, for 1 more byte a parameter."
    )
    fp8_weight_cache_layers: int | None = flag(
        None, "With --fp8-weight-cache, cache N layers on each pipeline rank, whether or not they fit.", at_least=0
    )
    fp8_stats_interval: int | None = flag(None, "As --layer-stats-interval, in a run with FP8.", at_least=1)
    fp8_audit_interval: int | None = flag(
        None, "Every N steps, run a microbatch again without FP8, and record each layer's gradient error.", at_least=1
    )

    @property
    def dtype_name(self) -> str:
        return "bf16" if self.bf16 else "fp16" if self.fp16 else "fp32"

    @property
    def recipe(self) -> str | None:
        if not self.fp8_format:
            return None
        delayed = self.fp8_amax_history_len or self.fp8_amax_compute_algo or self.fp8_margin
        return self.fp8_recipe or ("delayed" if delayed else "tensorwise")

    @property
    def audit_interval(self) -> int | None:
        return self.fp8_audit_interval if self.fp8_format else None

    @property
    def saves_fp8(self) -> bool:
        return bool(self.fp8_format) if self.fp8_activations is None else self.fp8_activations


@dataclass(frozen=True)
class ComputeConfig:
    """Device, kernels and recomputation."""

    device: str = flag("auto", "Where to run; auto takes a GPU if there is one.", choices=["auto", "cpu", "cuda"])
    kernels: str = flag(
        "auto",
        "auto uses each native kernel that passes its check, native requires them all, reference is plain PyTorch.",
        choices=["auto", "native", "reference"],
    )
    attention_backend: str = flag(
        "auto",
        "Attention on a GPU: flash-attn, cuDNN (fused), or plain PyTorch (unfused, local).",
        choices=["auto", "flash", "fused", "unfused", "local"],
    )
    norm_backend: str = flag(
        "native", "The norm kernels on a GPU: megafp8's own, or Apex's.", choices=["native", "apex"]
    )
    deterministic_mode: bool = flag(
        False, "Use only deterministic algorithms for attention, NCCL's sums and an extension's operations."
    )
    recompute_granularity: str | None = flag(
        None,
        "Activation checkpointing: recompute whole layers in backward, or parts of them.",
        choices=["full", "selective"],
    )
    recompute_method: str | None = flag(
        None,
        "Under full recomputation: all layers in groups (uniform, the default), or only a stage's first few (block).",
        choices=["uniform", "block"],
    )
    recompute_num_layers: int = flag(
        1, "Layers in a group under uniform, or layers to recompute under block.", at_least=1
    )
    recompute_modules: tuple[str, ...] = flag(
        (),
        "Under selective recomputation: what to recompute; core_attn if unset.",
        choices=["core_attn", "mlp", "moe", *IDLE_MODULES],
        may_be_empty=True,
    )
    moe_layer_recompute: bool = flag(False, "Recompute the MoE layers, as --recompute-modules moe does.")

    @property
    def recomputed(self) -> tuple[str, ...]:
        """The parts of a block that selective recomputation covers."""
        parts = (self.recompute_modules or ("core_attn",)) if self.recompute_granularity == "selective" else ()
        adds_experts = self.moe_layer_recompute and self.recompute_granularity != "full" and "moe" not in parts
        return (*parts, "moe") if adds_experts else parts
