"""Watch one step, and measure each layer: its activations, its gradients, its weights and their update.

Nothing here is in a step's way unless it is observed. Then a probe follows each block, the recipes record their casts,
and the update rule is handed its weights a part at a time, so that each part can be compared with what it was before.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from megafp8.engine.observer import Observer
from megafp8.engine.step import Engine
from megafp8.fp8 import Amaxes
from megafp8.fp8.statistics import CastFigures
from megafp8.kernels import GROUP, Fp8Tensor
from megafp8.kernels.definitions.state import join_master
from megafp8.model import Gradient, Inputs, Parameter, Stage, Tape
from megafp8.model.gpt import Block
from megafp8.model.layer import Layer, Residual
from megafp8.model.outline import linear_layers
from megafp8.optim.bucket import Bucket, Flat
from megafp8.optim.offsets import cut, owned_spans, owns
from megafp8.optim.rule import Segment, SegmentUpdate
from megafp8.parallel import Piece, Totals
from megafp8.parallel.totals import Maxima

EMBEDDING, OUTPUT = "embedding", "output"  # The layers before and after the blocks.
MEASURED_AT_ONCE = 1 << 24  # Weights. Comparing so many takes 200 MB, at a time when the activations are gone.
_SQUARES = "activation", "activation gradient", "weight", "gradient", "update"


class StepFigures(NamedTuple):
    """They are the same on every rank."""

    layers: dict[str, dict[str, float]]  # By layer, the fields of its row of the metrics.
    casts: list[CastFigures]


class LayerStatistics(Observer):
    """Observes `compute_gradients` and, unless the step is skipped, `apply`. All ranks then call `collect`."""

    def __init__(self, engine: Engine) -> None:
        device = engine.runtime.device
        self._engine, self._kernels = engine, engine.runtime.kernels
        self._layers = [EMBEDDING, *(f"layers.{block}" for block in range(engine.config.model.num_layers)), OUTPUT]
        self._squares = Totals([f"{layer} {name}" for layer in self._layers for name in _SQUARES], device)
        self._amaxes = Maxima(self._layers, device)
        self._activations = dict.fromkeys(self._layers, 0)  # Their count. Copies on several ranks move no mean.
        self._grad_scale = math.nan
        self._casts = engine.model.fp8.statistics
        self._casts.begin(linear_layers(engine.config), self._kernels, device)

    def collect(self) -> StepFigures:
        """This reads the device."""
        world = self._engine.grid.world
        sums, amaxes = self._squares.read(world, self._activations), self._amaxes.read(world)
        layers: dict[str, dict[str, float]] = {}
        for layer in self._layers:
            norms = {name: math.sqrt(sums[f"{layer} {name}"]) for name in _SQUARES}
            layers[layer] = fields = {}
            if root_of_count := math.sqrt(sums[layer]):
                fields["activation_rms"] = norms["activation"] / root_of_count
                fields["activation_amax"] = amaxes[layer]
                fields["activation_grad_rms"] = norms["activation gradient"] * self._grad_scale / root_of_count
            fields["grad_norm"] = norms["gradient"] * self._grad_scale
            fields["weight_norm"] = norms["weight"]
            fields["update_norm"] = norms["update"]
        casts = self._casts.collect(world)
        for cast in casts:
            fields = layers[layer_of(cast.layer)]
            for name, share in ("underflow", cast.underflow), ("saturated", cast.saturated):
                fields[name] = float(np.maximum(share, fields.get(name, 0.0)))  # Python's would drop a NaN.
        return StepFigures(layers, casts)

    # The residual stream.

    def stage(self, stage: Stage) -> Stage:
        spans = [span._replace(blocks=[self._probed(block) for block in span.blocks]) for span in stage.spans]
        return replace(stage, spans=spans)

    def _probed(self, block: Block) -> Block:
        before: list[Layer] = [_Probe(self, EMBEDDING)] if block.number == 0 else []
        return block._replace(layers=[*before, *block.layers, _Probe(self, f"layers.{block.number}")])

    def add_activation(self, layer: str, x: Tensor) -> None:
        self._activations[layer] += x.numel()
        self._kernels.amax(x, self._amaxes[layer])
        self._add_squares(f"{layer} activation", x)

    def add_activation_gradient(self, layer: str, gradient: Gradient) -> Gradient:
        self._add_squares(f"{layer} activation gradient", gradient.x)
        return gradient

    # The parameters. Each rank counts the elements that it alone speaks for.

    def after_gradients(self, grad_scale: float) -> None:
        self._grad_scale = grad_scale
        self._engine.optimizer.drain()
        for bucket in self._engine.optimizer.buckets:
            if bucket.storage.stays_fp32:  # An expert bias is no weight.
                continue
            offsets = bucket.offsets
            for layer, stretch in offsets.stretches(_layer_if_owned, offsets.own):
                for span in cut(offsets.in_held(stretch), MEASURED_AT_ONCE):
                    self._add_squares(f"{layer} weight", self._on_device(bucket.held.weights[span]))
                    if bucket.gradients:
                        self._add_squares(f"{layer} gradient", self._on_device(bucket.held.grads[span]))
            if bucket.storage.fp8_weights:
                self._record_casts(bucket)

    def _record_casts(self, bucket: Bucket) -> None:
        """Of weights that are held in FP8. Their recipes never see the originals."""
        for parameter, offset, span in bucket.offsets.runs(bucket.offsets.own, MEASURED_AT_ONCE):
            at, unpadded = bucket.offsets.in_held(span), parameter.numel - offset
            assert parameter.scale is not None
            width = math.gcd(unpadded, GROUP)  # With one scale, any shape will do.
            original = self._on_device(bucket.weights.held[at][:unpadded]).view(-1, width)
            cast = Fp8Tensor(self._on_device(bucket.weights.shard[at][:unpadded]).view(-1, width), parameter.scale)
            self._casts.record(parameter.name.removesuffix(".weight"), "weight", original, cast)

    def update(self, update: SegmentUpdate) -> SegmentUpdate:
        return partial(self._measured_update, update)

    def _measured_update(self, update: SegmentUpdate, segment: Segment) -> None:
        """The change of the FP32 masters, whichever rule makes it. A rule gives the same bits however it is cut."""
        parameter = segment.parameter
        replicas = self._engine.optimizer.bucket_of[parameter].storage.sharing.replicas
        if replicas.rank:  # The first of them makes the same change, and measures it.
            update(segment)
            return
        flat = Flat(segment.weights, segment.extra, segment.grads, segment.state)
        for at in cut(slice(0, len(segment.weights)), MEASURED_AT_ONCE):
            part = Segment(parameter, segment.offset + at.start, *flat.part(at))
            change = -join_master(part.weights, part.extra)
            update(part)
            change += join_master(part.weights, part.extra)
            for span in owned_spans(parameter, part.offset, len(change)):
                self._add_squares(f"{layer_of(parameter.name)} update", change[span])

    def _add_squares(self, name: str, x: Tensor) -> None:
        self._kernels.sum_squares(x.reshape(-1), self._squares[name])

    def _on_device(self, home: Tensor) -> Tensor:
        return self._engine.runtime.link.borrow(home, "checks").wait()


class _Probe(NamedTuple):
    """A layer that only looks at the stream, and at its gradient."""

    statistics: LayerStatistics
    layer: str
    parameters: Sequence[Parameter] = ()

    def forward(self, stream: Residual, inputs: Inputs, amaxes: Amaxes, tape: Tape | None, replay: bool) -> Residual:
        if not replay:
            self.statistics.add_activation(self.layer, stream.x if stream.branch is None else stream.x + stream.branch)
        if tape is not None:
            tape.append(partial(self.statistics.add_activation_gradient, self.layer))
        return stream


def layer_of(name: str) -> str:
    """The layer that a parameter or a linear layer is part of. A tied output matrix is the embedding's."""
    first, *rest = name.split(".")
    if first == "layers":
        return f"layers.{rest[0]}"
    return EMBEDDING if first in ("embedding", "positions") else OUTPUT


def _layer_if_owned(parameter: Parameter, piece: Piece) -> str | None:
    return layer_of(parameter.name) if owns(parameter, piece) else None
