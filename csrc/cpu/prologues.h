// Norms and activations. A row stays in the cache between the passes over it.
#pragma once

#include "sinks.h"
#include "../math/layers.h"

namespace megafp8::BACKEND {

INLINE NormRow measured(const Input& x, Type type, Index row, bool centred, float eps) {
  const Index columns = x.values.columns;
  NormRow norm;
  if (centred) norm.mean = sum_over(0, columns, [&](Span span) { return load(x, type, row, span); }) / columns;
  const auto square = [&](Span span) {
    const Real deviation = load(x, type, row, span) - norm.mean;
    return deviation * deviation;
  };
  norm.set_deviation(sum_over(0, columns, square) / columns, eps);
  return norm;
}

void norm_forward(const Context& context, Input x, Tensor branch, Tensor gain, Tensor bias, float gain_offset,
                  float eps, Sink sink, Fp8Tensor saved) {
  const Input source = branch ? Input{branch, {}} : x;
  const Bands bands(x.values.rows, x.values.columns, bool(sink.transposed));
  bands.in_parallel(context, [=, open = OpenSink(sink, gain.type)](Index begin, Index end) {
    Emitter emitter(open);
    NormRow norms[GROUP];
    bands.each_tile(begin, end, [&](Tile tile) {
      for (Index row = tile.top; tile.left == 0 && row < tile.top + tile.rows; ++row) {
        const Row sum = branch.row(row), added = x.values.row(row);
        if (branch) each_span(0, bands.columns, [&](Span at) { store(sum, at, load(sum, at) + load(added, at)); });
        if (saved) quantize_row(source.values, saved, row);
        norms[row - tile.top] = measured(source, gain.type, row, bool(bias), eps);
      }
      tile.each([&](Index row, Span span) {
        const Real unit = norms[row - tile.top].unit(load(source, gain.type, row, span));
        const Real y = unit * (load(gain.row(), span) + gain_offset);
        emitter.put(tile, row, span, bias ? y + load(bias.row(), span) : y);
      });
      emitter.flush(tile);
    });
  });
}

void norm_backward(const Context& context, Tensor grad, Input x, Tensor gain, float gain_offset, float eps,
                   Tensor residual_grad, Tensor x_grad, Tensor gain_grad, Tensor bias_grad, Tensor amax_out) {
  const Index columns = grad.columns;
  sum_rows(context, grad.rows, gain_grad, bias_grad, [=](Index row, Row gain_sums, Row bias_sums) {
    NormRow norm = measured(x, grad.type, row, bool(bias_grad), eps);
    const auto unit = [&](Span span) { return norm.unit(load(x, grad.type, row, span)); };
    const auto scaled = [&](Span span) { return load(grad.row(row), span) * (load(gain.row(), span) + gain_offset); };
    norm.mean_aligned = sum_over(0, columns, [&](Span span) { return scaled(span) * unit(span); }) / columns;
    if (bias_grad) norm.mean_scaled = sum_over(0, columns, scaled) / columns;
    RunningAmax found;
    each_span(0, columns, [&](Span span) {
      const Real upstream = load(grad.row(row), span), standard = unit(span);
      Real result = norm.gradient(standard, upstream * (load(gain.row(), span) + gain_offset));
      add_to(gain_sums, span, upstream * standard);
      if (bias_grad) add_to(bias_sums, span, upstream);
      if (residual_grad) result += load(residual_grad.row(row), span);
      store(x_grad.row(row), span, result);
      found.add(span.padded(result));
    });
    RunningAmax{magnitude(rounded_to(grad.type, as_real(found.seen)))}.raise(amax_out);  // Rounding keeps the order.
  });
}

void activation_forward(const Context& context, Tensor x, Activation which, Sink sink, Fp8Tensor saved) {
  const OpenSink open(sink, x.type);
  for_activation(which, [&](auto constant) {
    constexpr Activation kind = constant;
    const Bands bands(x.rows, kind == Activation::swiglu ? x.columns / 2 : x.columns, bool(sink.transposed));
    bands.in_parallel(context, [=](Index begin, Index end) {
      Emitter emitter(open);
      bands.each_tile(begin, end, [&](Tile tile) {
        for (Index row = tile.top; saved && tile.left == 0 && row < tile.top + tile.rows; ++row)
          quantize_row(x, saved, row);
        tile.each([&](Index row, Span span) {
          Real value = activated<kind>(load(x.row(row), span)).value;
          if constexpr (kind == Activation::swiglu) value *= load(x.row(row), span + bands.columns);
          emitter.put(tile, row, span, value);
        });
        emitter.flush(tile);
      });
    });
  });
}

void activation_backward(const Context& context, Tensor grad, Input x, Activation which, Sink sink, Sink again) {
  const Type type = grad.type;
  const bool gated = which == Activation::swiglu;
  const OpenSink gate_sink(sink, type), up_sink(gated ? sink.from(grad.columns) : Sink{}, type),
      value_sink(again, type);
  const Bands bands(grad.rows, grad.columns, sink.transposed || again.transposed);
  for_activation(which, [&](auto constant) {
    constexpr Activation kind = constant;
    bands.in_parallel(context, [=](Index begin, Index end) {
      Emitter gate_grads(gate_sink), up_grads(up_sink), values(value_sink);
      bands.each_tile(begin, end, [&](Tile tile) {
        tile.each([&](Index row, Span span) {
          Real upstream = load(grad.row(row), span);
          Curve curve = activated<kind>(load(x, type, row, span));
          if constexpr (kind == Activation::swiglu) {
            const Real up = load(x, type, row, span + bands.columns);
            up_grads.put(tile, row, span, upstream * curve.value);
            upstream *= up;
            curve.value *= up;
          }
          gate_grads.put(tile, row, span, upstream * curve.slope);
          if (again) values.put(tile, row, span, curve.value);
        });
        for (Emitter* emitter : {&gate_grads, &up_grads, &values}) emitter->flush(tile);
      });
    });
  });
}

}  // namespace megafp8::BACKEND
