#pragma once

#include <cstdint>

#include "narrowgauge/context.h"

namespace narrowgauge::bench {

/// The seconds that a residual add, an RMSNorm and FP8 quantization per token take, as one pass.
[[nodiscard]] double time_norm(Context& context, std::int64_t rows, std::int64_t columns,
                               DType dtype);

}  // namespace narrowgauge::bench
