"""The place of one block in the model, and the layers that an extension can put there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from megafp8.errors import UserError

if TYPE_CHECKING:
    from torch import nn

# It builds a new module. A core's may take one argument: the number of channels or heads to build it for.
Make = Callable[..., "nn.Module"]


@dataclass(frozen=True)
class LayerSpec:
    """What a layer is to be. The model builds it."""

    kind: Literal["attention", "mlp", "per_token", "per_sequence"]
    name: str = ""
    make: Make | None = None  # The user's module, or in attention and the MLP their core.
    after: Make | None = None

    def __post_init__(self) -> None:
        is_users = self.kind in ("per_token", "per_sequence")
        if (is_users or self.name) and not (isinstance(self.name, str) and self.name.isidentifier()):
            raise UserError(f"site.{self.kind} got the name {self.name!r}. Use letters, digits and underscores.")
        if is_users and self.make is None:
            raise UserError(f"site.{self} needs a function that builds its module.")
        for make in self.make, self.after:
            # A module is callable too, but one instance cannot have weights of its own in every block.
            if make is not None and (not callable(make) or (hasattr(make, "forward") and not isinstance(make, type))):
                raise UserError(
                    f"site.{self} got a {type(make).__name__}, and needs a function that builds a module. "
                    f"Write it as in lambda: {type(make).__name__}(...)."
                )

    def __str__(self) -> str:
        """For messages, and for a checkpoint's record of its blocks."""
        words = [self.name] if self.name else []
        if self.make is not None and self.kind in ("attention", "mlp"):
            words.append("core")
        if self.after is not None:
            words.append("after")
        return f"{self.kind}({', '.join(words)})"


@dataclass(frozen=True)
class Site:
    """Each method describes one layer, which adds a branch to the residual stream. A block is a list of them."""

    layer: int  # The block's number, from 0.
    num_layers: int
    hidden_size: int
    head_size: int
    max_positions: int  # No sequence is longer.
    gated: bool  # Whether an MLP's core gets a gate half and an up half, as under --swiglu.

    def attention(self, core: Make | None = None, after: Make | None = None, name: str = "") -> LayerSpec:
        """A norm, the QKV projection, attention and the output projection.

        `core` maps Q, K and V, each `[batch, heads, seq, head_size]`, to the context. `after` maps the branch,
        `[tokens, hidden]`, before it is added. A second one in a block needs a `name`.
        """
        return LayerSpec("attention", name, core, after)

    def mlp(self, core: Make | None = None, after: Make | None = None, name: str = "") -> LayerSpec:
        """A norm and two linear layers. `core` is the activation between them, on `[tokens, channels]`."""
        return LayerSpec("mlp", name, core, after)

    def per_token(self, name: str, make: Make) -> LayerSpec:
        """A module from `[tokens, hidden]` to a branch of that shape. Each row must depend on its own input alone."""
        return LayerSpec("per_token", name, make)

    def per_sequence(self, name: str, make: Make) -> LayerSpec:
        """A module from `[batch, seq, hidden]` to a branch of that shape."""
        return LayerSpec("per_sequence", name, make)


def standard_block(site: Site) -> list[LayerSpec]:
    return [site.attention(), site.mlp()]


def layers_at(site: Site, block: Callable[[Site], list[LayerSpec]]) -> list[LayerSpec]:
    """What `block` returns, once that is checked."""
    specs = block(site)
    where = f"For layer {site.layer}, the extension's block"
    if not (isinstance(specs, list | tuple) and specs and all(isinstance(spec, LayerSpec) for spec in specs)):
        raise UserError(
            f"{where} returned {specs!r}. Return a list of the site's layers, such as [site.attention(), site.mlp()]. "
            "A module of your own goes in through site.per_token or site.per_sequence."
        )
    names = [spec.name or spec.kind for spec in specs]
    for name in names:
        if names.count(name) > 1:
            raise UserError(f"{where} has two layers called {name}. Give one of them another name.")
    return list(specs)
