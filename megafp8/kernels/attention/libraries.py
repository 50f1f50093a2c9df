"""Attention by flash-attn and by PyTorch's fused kernels, behind the one interface.

Each library is called as its own users call it, under autograd. The arguments of flash-attn's inner functions change
with every release, and PyTorch's skip its guards against faulty cuDNN versions.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from megafp8.kernels.attention.definition import AttentionBackward, Mask

HEAD_MULTIPLE = 8  # Every library wants heads of whole 16-byte vectors.


class Options(NamedTuple):
    mask: Mask
    dropout: float
    scale: float
    deterministic: bool


Attend = Callable[[Tensor, Tensor, Tensor, Options], Tensor]  # All `[batch, seq, heads, d]`, and differentiable.


class Library(NamedTuple):
    name: str
    choice: str  # The value of --attention-backend that asks for it.
    generations: range  # Major compute capabilities. On another, flash-attn 3 would end the process.
    load: Callable[[], Attend]
    masks: bool = True  # Windows and documents.
    dropout: bool = True
    dropout_steps: int = 0  # If it takes only rates that are multiples of one over this.
    deterministic: bool = True
    any_length: bool = True  # False if each new length costs a new plan.
    fp32: bool = False
    grouped: bool = True  # Takes fewer K and V heads than Q heads.

    def takes_rate(self, rate: float) -> bool:
        return not rate or (self.dropout and (rate * self.dropout_steps) % 1 == 0)


class LibraryAttention:
    def __init__(self, library: Library, deterministic: bool) -> None:
        self.name = f"{library.name}, deterministic" if deterministic else library.name
        self._library = library
        self._attend = library.load()
        self._deterministic = deterministic

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float, key: int, training: bool
    ) -> tuple[Tensor, AttentionBackward]:
        library, size = self._library, q.shape[3]
        masked = mask.window is not None or mask.starts is not None
        if (masked and not library.masks) or not library.takes_rate(dropout):
            raise ValueError(f"{library.name} was given a mask or a dropout that it cannot honour")
        options = Options(mask, dropout, size**-0.5, self._deterministic)
        padding = -size % HEAD_MULTIPLE
        repeats = 1 if library.grouped else q.shape[2] // k.shape[2]  # Of each K and V head.
        leaves = [x.detach() for x in (q, k, v)]

        def run(recorded: bool) -> Tensor:
            with torch.set_grad_enabled(recorded), _seeded(leaves[0].device, key if dropout else None):
                inputs = [x.requires_grad_(recorded) for x in leaves]
                if repeats > 1:
                    inputs[1:] = [x.unsqueeze(3).expand(-1, -1, -1, repeats, -1).flatten(2, 3) for x in inputs[1:]]
                if not padding:
                    return self._attend(inputs[0], inputs[1], inputs[2], options)
                padded = [functional.pad(x, (0, padding)) for x in inputs]
                return self._attend(padded[0], padded[1], padded[2], options)[..., :size]

        # Autograd would keep padded or repeated copies alive, so then the backward pass runs the forward again.
        replays = bool(padding) or repeats > 1
        held = [run(recorded=training and not replays)]  # In a list, so that the backward pass can let go of it.

        def backward(grad: Tensor) -> tuple[Tensor, ...]:
            out = held.pop()
            # On this thread, since handing over to autograd's costs more than the few launches here.
            with torch.autograd.set_multithreading_enabled(False), _in_fixed_order(self._deterministic):
                found = torch.autograd.grad(run(recorded=True) if replays else out, leaves, grad)
            leaves.clear()
            return found

        if replays:
            held[0] = held[0].contiguous()
        return held[0].detach().contiguous(), backward


@contextmanager
def _seeded(device: torch.device, key: int | None) -> Iterator[None]:
    """The libraries draw from the device's global generator. Its state lives on the host, so this waits for nothing."""
    if key is None:
        yield
        return
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    generator.manual_seed(key)
    try:
        yield
    finally:
        generator.set_state(state)


@contextmanager
def _in_fixed_order(wanted: bool) -> Iterator[None]:
    """PyTorch's kernels take no argument for it, and read this switch in their backward pass."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if wanted else before)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _flash_attn(*names: str) -> Attend:
    """From the first of these modules that is installed. The three versions share the keywords used here."""
    try:
        module = importlib.import_module(names[0])
    except ModuleNotFoundError:
        if len(names) == 1:
            raise
        return _flash_attn(*names[1:])

    def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        mask = options.mask
        keywords: dict[str, Any] = dict(softmax_scale=options.scale, causal=True, deterministic=options.deterministic)
        if options.dropout:
            keywords.update(dropout_p=options.dropout)
        if mask.window is not None:
            keywords.update(window_size=(mask.window, 0))
        if mask.starts is None:
            result = module.flash_attn_func(q, k, v, **keywords)
        else:
            keywords.update(cu_seqlens_q=mask.starts, cu_seqlens_k=mask.starts)
            keywords.update(max_seqlen_q=mask.longest, max_seqlen_k=mask.longest)
            result = module.flash_attn_varlen_func(*(x.flatten(0, 1) for x in (q, k, v)), **keywords)
        return (result[0] if isinstance(result, tuple) else result).view(q.shape)  # Some add the log-sum-exp.

    return attend


def _torch_flash(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """The operation under `varlen_attn`, which itself has no dropout, and a signature that changes."""
    mask = options.mask
    inputs = [x if mask.starts is None else x.flatten(0, 1) for x in (q, k, v)]
    longest = q.shape[1] if mask.starts is None else mask.longest
    window = {} if mask.window is None else dict(window_size_left=mask.window, window_size_right=0)
    causal, return_debug_mask = True, False
    out, *_ = torch.ops.aten._flash_attention_forward.default(
        *inputs,
        mask.starts,
        mask.starts,
        longest,
        longest,
        options.dropout,
        causal,
        return_debug_mask,
        scale=options.scale,
        **window,
    )
    return out.view(q.shape)


def _sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    grouped = q.shape[2] != k.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(backend):
        out = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=options.dropout, is_causal=True, scale=options.scale, enable_gqa=grouped
        )
    return out.transpose(1, 2)


_FROM_AMPERE = range(8, 100)
_FLASH_3 = partial(_flash_attn, "flash_attn_3.flash_attn_interface", "flash_attn_interface")
LIBRARIES = (  # In the order of preference.
    Library("flash-attn 3", "flash", range(9, 10), _FLASH_3, dropout=False),
    Library("flash-attn 4", "flash", range(9, 13), partial(_flash_attn, "flash_attn.cute"), dropout=False),
    Library(
        "cuDNN",
        "fused",
        _FROM_AMPERE,
        lambda: partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
        masks=False,
        dropout_steps=16,  # Some of its kernels round the rate. PyTorch refuses others, or in 2.11 may let them.
        deterministic=False,
        any_length=False,
    ),
    Library("flash-attn 2", "flash", _FROM_AMPERE, partial(_flash_attn, "flash_attn.flash_attn_interface")),
    Library("PyTorch flash", "flash", _FROM_AMPERE, lambda: _torch_flash),
    Library(
        "PyTorch efficient",
        "auto",
        range(5, 100),
        lambda: partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
        masks=False,
        fp32=True,
        grouped=False,
    ),
)
