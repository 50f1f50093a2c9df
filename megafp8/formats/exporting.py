"""What the writers of other programs' checkpoints share."""

import dataclasses

import torch
from torch import Tensor

from megafp8.checkpoint.growth import require_rows_for
from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import Lazy
from megafp8.errors import UserError
from megafp8.optim.slots import is_expert_bias
from megafp8.parallel import Box
from megafp8.tokenizer.tokenizers import Tokenizer


def require_exportable(checkpoint: Checkpoint, tokenizer: Tokenizer | None, program: str) -> None:
    if (record := checkpoint.extension) and record.blocks:
        layers = dict.fromkeys(" + ".join(block) for block in record.blocks)
        raise UserError(
            f"{checkpoint.path} has blocks from the extension {record.name} ({'; '.join(layers)}), which no {program} "
            "architecture can express. Run it with megafp8.load_model(path, extension=...) instead."
        )
    if tokenizer:
        require_rows_for(checkpoint, tokenizer)


def shared_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The weights' type if they share one, or else FP32."""
    dtypes = {checkpoint.dtype(name) for name in checkpoint.shapes() if not is_expert_bias(name)}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def written_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Of a logical tensor among weights of `dtype`. The expert bias moves by steps that 16 bits would lose."""
    return torch.float32 if is_expert_bias(name) else dtype


def finite(key: str, tensor: Lazy) -> Lazy:
    """The same tensor, but reading a value that would not be finite in its type is an error."""

    def read(box: Box) -> Tensor:
        values = tensor.read(box)
        amax = torch.stack([values.amin(), values.amax()]).abs().max()
        if not amax.isfinite():
            raise UserError(f"{key} holds {float(amax)}. Export a checkpoint from before the run diverged.")
        if not amax.to(tensor.dtype).isfinite():
            raise UserError(f"{key} holds {float(amax):.6g}, which overflows {tensor.dtype}. Use --dtype bf16 or fp32.")
        return values

    return dataclasses.replace(tensor, read=read)
