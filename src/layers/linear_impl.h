#pragma once

#include <cstdint>
#include <span>

#include "layers/low_rank_update.h"
#include "narrowgauge/linear.h"

namespace narrowgauge {

struct Linear::Impl {
  Projection projection;
};

struct Adapter::Impl {
  /// The one that it was built for.
  Linear layer;
  LowRankUpdate update;
};

/// Throws unless the runs suit a call of `layer` on so many rows. A layer that is made of several
/// `Linear`s can so refuse a call before it has done any work.
void check_adapters(const Linear& layer, std::span<const AdapterRun> runs, std::int64_t rows,
                    DType output);

/// These follow the layer's own product, once `check_adapters` has passed.
void apply_adapters(Context& context, std::span<const AdapterRun> runs, CallShape shape,
                    const CallOperands& operands);
void apply_adapters(Context& context, std::span<const AdapterRun> runs, const QuantizedTensor& x,
                    DType output_type, const Matrix& output);

}  // namespace narrowgauge
