"""CPU stand-ins for the GPU's attention libraries: their signatures, refusals and saved tensors, on dense scores.

The signatures are those of flash-attn 2.8.3, of its hopper folder, and of flash-attn-4 4.0.0b43, as far as the last
argument that a caller here could name.
"""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from megafp8.kernels.attention import libraries, selection


def dense(q, k, v, starts, dropout, seed, scale, causal, window):
    """`[batch, seq, heads, d]`, or `[tokens, heads, d]` with `starts`. A window is `(left, right)`; -1 is open."""
    if starts is not None:
        spans = zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)
        rest = scale, causal, window
        return torch.cat(
            [dense(*(x[None, a:b] for x in (q, k, v)), None, dropout, seed + a, *rest)[0] for a, b in spans]
        )
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * (scale or q.shape[3] ** -0.5)
    behind = torch.arange(q.shape[1]).unsqueeze(1) - torch.arange(q.shape[1])
    left, right = (q.shape[1] if side in (None, -1) else side for side in window)
    weights = scores.masked_fill((behind > left) | (-behind > (0 if causal else right)), -torch.inf).softmax(dim=-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout
    return torch.einsum("bhqk,bkhd->bqhd", weights * kept / (1 - dropout), v.double()).to(q.dtype).contiguous()


def dense_gradients(grad, inputs, *settings):
    return torch.func.vjp(lambda *inputs: dense(*inputs, *settings), *inputs)[1](grad)


def draw_seed(dropout):
    return int(torch.randint(2**31, ())) if dropout else 0


def require_flash_inputs(q, k, v, starts, longest):
    assert all(x.dtype in (torch.float16, torch.bfloat16) and x.stride(-1) == 1 for x in (q, k, v))
    assert q.shape[-1] % 8 == 0 and q.dim() == (4 if starts is None else 3)
    if starts is not None:
        assert starts.dtype == torch.int32 and starts[-1] == len(q) and longest >= starts.diff().max()


class Flash(torch.autograd.Function):
    deterministic = None  # What the last call asked for.

    @staticmethod
    def forward(ctx, q, k, v, starts, longest, dropout, scale, causal, window, deterministic):
        require_flash_inputs(q, k, v, starts, longest)
        Flash.deterministic, ctx.settings = deterministic, (starts, dropout, draw_seed(dropout), scale, causal, window)
        out = dense(q, k, v, *ctx.settings)
        ctx.save_for_backward(q, k, v, out, torch.empty(q.shape[:-1]))
        return out

    @staticmethod
    def backward(ctx, grad):
        return *dense_gradients(grad, ctx.saved_tensors[:3], *ctx.settings), *[None] * 7


# fmt: off
def func_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
           alibi_slopes=None, deterministic=False):
    return Flash.apply(q, k, v, None, None, dropout_p, softmax_scale, causal, window_size, deterministic)


def varlen_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
             causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False):
    packing = _same(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return Flash.apply(q, k, v, *packing, dropout_p, softmax_scale, causal, window_size, deterministic)


def func_3(q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
           window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False):
    return Flash.apply(q, k, v, None, None, 0.0, softmax_scale, causal, window_size, deterministic)


def varlen_3(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
             softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
             window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False):
    packing = _same(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return Flash.apply(q, k, v, *packing, 0.0, softmax_scale, causal, window_size, deterministic)


def func_4(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, window_size=(None, None),
           learnable_sink=None, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False):
    return Flash.apply(q, k, v, None, None, 0.0, softmax_scale, causal, window_size, deterministic), None


def varlen_4(q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
             min_seqlen_k=None, seqused_q=None, seqused_k=None, gather_kv_indices=None, page_table=None,
             softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
             num_splits=1, pack_gqa=None, deterministic=False):
    packing = _same(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return Flash.apply(q, k, v, *packing, 0.0, softmax_scale, causal, window_size, deterministic), None
# fmt: on


def _same(starts, key_starts, longest, key_longest):
    assert torch.equal(starts, key_starts) and longest == key_longest
    return starts, longest


def module(func, varlen):
    return SimpleNamespace(flash_attn_func=func, flash_attn_varlen_func=varlen)


MODULES = {
    "flash-attn 2": ("flash_attn.flash_attn_interface", module(func_2, varlen_2)),
    "flash-attn 3": ("flash_attn_3.flash_attn_interface", module(func_3, varlen_3)),
    "flash-attn 4": ("flash_attn.cute", module(func_4, varlen_4)),
}


def register_torch_flash(library):
    """Give PyTorch's flash operations CPU kernels, so that their real schemas and autograd formula run."""

    def settings(starts, dropout, seed, causal, scale=None, window_size_left=None, window_size_right=None):
        return starts, dropout, seed, scale, causal, (window_size_left, window_size_right)

    def forward(q, k, v, starts, key_starts, longest, key_longest, dropout, causal, debug, **options):
        require_flash_inputs(q, k, v, starts, longest)
        seed = draw_seed(dropout)
        out = dense(q, k, v, *settings(starts, dropout, seed, causal, **options))
        return out, torch.empty(q.shape[:-1]), torch.tensor([seed]), torch.empty(0), torch.empty(0)

    def backward(
        grad, q, k, v, out, lse, starts, key_starts, longest, key_longest, dropout, causal, seed, _, **options
    ):
        Flash.deterministic = torch.are_deterministic_algorithms_enabled()
        return dense_gradients(grad, (q, k, v), *settings(starts, dropout, int(seed), causal, **options))

    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")


def sdpa_stand_in(patch):
    """PyTorch's CPU kernels serve for every backend. cuDNN's also refuses the dropout rates that it would round."""
    real, asked = torch.nn.functional.scaled_dot_product_attention, []

    def choose(backend):
        asked[:] = [backend]
        return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])

    def attend(*inputs, dropout_p, **options):
        if asked == [SDPBackend.CUDNN_ATTENTION] and (16 * dropout_p) % 1:
            raise RuntimeError("No available kernel. Aborting execution.")
        return real(*inputs, dropout_p=dropout_p, **options)

    patch.setattr(libraries, "sdpa_kernel", choose)
    functional = SimpleNamespace(pad=torch.nn.functional.pad, scaled_dot_product_attention=attend)
    patch.setattr(libraries, "functional", functional)


@contextmanager
def hopper():
    """The CPU passes for an H100 that has every library. Yields a function that uninstalls some, or all."""
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as library:
        patch.setattr(selection, "generation", lambda device: 9)
        sdpa_stand_in(patch)
        patch.setitem(sys.modules, "flash_attn_interface", None)
        for name, stand_in in MODULES.values():
            patch.setitem(sys.modules, name, stand_in)

        def uninstall(*names):
            for name in names or MODULES:
                patch.setitem(sys.modules, MODULES[name][0], None)

        register_torch_flash(library)
        yield uninstall
