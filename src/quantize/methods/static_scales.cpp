#include "quantize/methods/static_scales.h"

#include <algorithm>
#include <span>

#include "core/check.h"
#include "formats/block_scales.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/scale_choice.h"

namespace narrowgauge {
namespace {

float symmetric_scale(float largest, DType codes) {
  return stored_scale(largest / largest_code(codes), DType::f32);
}

InputScale asymmetric_int8_scale(float least, float greatest) {
  const float scale = stored_scale((greatest - least) / 255, DType::f32);
  return {.scale = scale,
          .zero_point = static_cast<std::int32_t>(round_to(DType::i8, -128 - least / scale))};
}

}  // namespace

std::optional<InputScale> static_input_scale(const ColumnSummary& inputs,
                                             const Quantization& activations) {
  require(activations.outer_block || is_per_row_or_tensor(activations.block),
          "calibration: activations with a scale for each ", activations.block.columns,
          " inputs take no static scale");
  if (inputs.is_blank()) {
    return std::nullopt;
  }
  if (activations.zero_points != ZeroPoints::none) {
    return asymmetric_int8_scale(std::ranges::min(inputs.least), std::ranges::max(inputs.greatest));
  }
  const float largest = std::ranges::max(inputs.largest_magnitudes());
  return InputScale{.scale = activations.outer_block
                                 ? outer_scale_of(largest, activations.element)
                                 : symmetric_scale(largest, activations.element)};
}

std::vector<float> static_cache_scales(const ColumnSummary& stored, DType codes,
                                       std::int64_t heads) {
  const std::vector<float> largest = stored.largest_magnitudes();
  require(codes == DType::e4m3 || codes == DType::i8,
          "calibration: a cache's codes must be float8_e4m3fn or int8, got ", codes);
  require(heads >= 1 && std::ssize(largest) % heads == 0, "calibration: the heads must divide ",
          largest.size(), " columns, got ", heads);
  if (stored.is_blank()) {
    return {};
  }

  const std::int64_t size = std::ssize(largest) / heads;
  std::vector<float> scales;
  for (std::int64_t head = 0; head < heads; ++head) {
    const float own = std::ranges::max(std::span(largest).subspan(head * size, size));
    // A head that stayed at zero may not always.
    scales.push_back(symmetric_scale(own > 0 ? own : std::ranges::max(largest), codes));
  }
  return scales;
}

}  // namespace narrowgauge
