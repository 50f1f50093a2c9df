"""A format's table gives the same layout in both directions."""

import pytest
import torch

from megafp8.checkpoint.lazy import Lazy
from megafp8.formats.tensor_map import Stored, TensorMap
from megafp8.parallel import Box


def lazy(tensor):
    return Lazy(tuple(tensor.shape), tensor.dtype, lambda box: tensor[box.slices()])


def whole(tensor):
    return tensor.read(Box.whole(tensor.shape))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("kind", "width"), [("weight", (5,)), ("bias", ())])
def test_a_fused_tensor_is_written_by_groups_and_read_back(kind, width, transposed):
    table = TensorMap([Stored("h.{layer}.qkv_{kind}", {"q": 4, "k": 2, "v": 2}, transposed)])
    q, k, v = (torch.randn(rows, *width) for rows in (12, 6, 6))
    logical = {f"layers.7.{part}.{kind}": tensor for part, tensor in {"v": v, "q": q, "k": k}.items()}
    wanted = torch.cat([part.chunk(3)[group] for group in range(3) for part in (q, k, v)])
    wanted = wanted.t() if transposed else wanted

    ((key, fused),) = table.stored({name: lazy(tensor) for name, tensor in logical.items()}).items()
    assert key == f"h.7.qkv_{kind}"
    assert torch.equal(whole(fused), wanted)
    inner = Box(tuple(length // 3 for length in fused.shape), tuple(length // 2 for length in fused.shape))
    assert torch.equal(fused.read(inner), wanted[inner.slices()])

    def take(key, shape):
        assert (key, shape) == (f"h.7.qkv_{kind}", wanted.shape)
        return lazy(wanted)

    for name, tensor in logical.items():
        assert torch.equal(whole(table.find(name, tuple(tensor.shape), take)), tensor)


def test_each_expert_has_its_own_tensor():
    routed = Stored("h.{layer}.e{expert}.{kind}", {"experts.gate": 2, "experts.up": 2})
    table = TensorMap([routed, Stored("h.{layer}.mlp.{kind}", "up")], kinds={"weight": "w"})
    names = [f"layers.3.experts.{expert}.{part}.weight" for expert in (1, 17) for part in ("gate", "up")]
    logical = {name: torch.randn(2, 5) for name in [*names, "layers.3.up.weight"]}
    stored = table.stored({name: lazy(tensor) for name, tensor in logical.items()})
    assert list(stored) == ["h.3.e1.w", "h.3.e17.w", "h.3.mlp.w"]
    assert torch.equal(whole(stored["h.3.e17.w"]), torch.cat([logical[name] for name in names[2:]]))
    for name, tensor in logical.items():
        assert torch.equal(whole(table.find(name, (2, 5), lambda key, shape: stored[key])), tensor)
