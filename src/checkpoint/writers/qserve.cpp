// QServe's layout, the only one with two levels of integer scales. No config declares it.

#include <algorithm>
#include <span>

#include "checkpoint/readers/producers.h"
#include "checkpoint/readers/qserve_order.h"
#include "checkpoint/writers/layout.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

using qserve::kTile;

/// Of int4 values, one to a byte.
Tensor to_unsigned(const Tensor& codes) {
  const Tensor bytes = reshaped(convert(codes, DType::i8), codes.shape(), DType::u8);
  for (auto& byte : std::span(static_cast<std::uint8_t*>(bytes.data()), bytes.elements())) {
    byte += qserve::kMiddle;
  }
  return bytes;
}

Tensor packed_codes(const Tensor& signed_codes) {
  const Tensor codes = to_unsigned(signed_codes);
  const std::int64_t k = columns_of(codes);
  Tensor packed = zero_filled(DType::i8, {rows_of(codes), k / 2});
  const Matrix source = as_matrix(codes, "codes");
  // Two channels of a tile share each byte.
  parallel_for({.items = rows_of(codes) / kTile, .item_cost = kTile * k}, [&](std::int64_t tile) {
    for (std::int64_t channel = tile * kTile; channel < (tile + 1) * kTile; ++channel) {
      std::byte* bytes = bytes_in(packed).data() + qserve::channel_offset(channel, k);
      const std::byte* row = source.row(channel);
      for (std::int64_t input = 0; input < k; ++input) {
        bytes[qserve::input_offset(input)] |= row[input] << qserve::nibble_shift(channel);
      }
    }
  });
  return packed;
}

/// i8 `[groups, N]` from u8 `[N, groups]`.
Tensor in_kernel_order(const Tensor& table) {
  Indices channels(rows_of(table));
  for (std::int64_t channel = 0; channel < std::ssize(channels); ++channel) {
    channels[qserve::table_column(channel)] = channel;
  }
  return reshaped(take_rows(table, channels), table.shape(), DType::i8).transposed();
}

/// -zero x scale, as a byte that wraps around.
Tensor scaled_zeros(const Tensor& zeros, const Tensor& scales) {
  Tensor products = to_unsigned(zeros);
  const Tensor steps = convert(scales, DType::u8);
  const std::span bytes(static_cast<std::uint8_t*>(products.data()), products.elements());
  std::transform(bytes.begin(), bytes.end(), static_cast<const std::uint8_t*>(steps.data()),
                 bytes.begin(), [](int zero, int step) { return -zero * step; });
  return products;
}

Tensor flat(const Tensor& column) {
  return reshaped(convert(column, column.dtype()), {column.elements()});
}

class QServeLayout final : public Layout {
 public:
  [[nodiscard]] std::string_view name() const override { return "qserve"; }

  [[nodiscard]] std::string refusal(const WrittenModule& module) const override {
    const ModuleFormat& format = module.format;
    const Quantization& weights = format.scheme.weights.value();
    const bool is_w8 = weights.element == DType::i8 && weights.block == kPerRow &&
                       weights.zero_points == ZeroPoints::none && !weights.outer_block;
    const bool is_w4 = weights.scale_type == DType::u8 && weights.block.rows == 1 &&
                       weights.outer_block == kPerRow;
    if (format.scheme.activations != kInt8PerToken || format.has_input_scale) {
      return "its activations are always int8 by token, with nothing calibrated";
    }
    if (!is_w4 && !is_w8) {
      return "its weights are those of w4a8-int8 in groups, or of w8a8-int8";
    }
    if (is_w4 && module.shape[0] % kTile != 0) {
      return concat("its channels come in tiles of ", kTile);
    }
    return uneven_groups(weights, module.shape[1]);
  }

  [[nodiscard]] std::string refusal(const PlannedCache& /*cache*/) const override {
    return "it has none";
  }

  [[nodiscard]] NamedTensors encode(const QuantizedWeight& weight) const override {
    const WeightTensors& tensors = weight.tensors();
    const Tensor& scales = tensors.scales.value();
    if (!tensors.outer_scales) {
      return {{".weight", tensors.codes}, {".dequant_scale", flat(scales)}};
    }
    return {{".qweight", packed_codes(tensors.codes)},
            {".s1_scales", flat(*tensors.outer_scales)},
            {".s2_scales", in_kernel_order(scales)},
            {".s2_zeros", in_kernel_order(scaled_zeros(tensors.zeros.value(), scales))}};
  }

  [[nodiscard]] NamedTensors encode(const CacheScales& /*scales*/) const override { return {}; }

  [[nodiscard]] nlohmann::json settings(const OutputContents& /*contents*/) const override {
    return nullptr;
  }

  [[nodiscard]] std::vector<std::string> warnings(
      const OutputContents& /*contents*/) const override {
    return {"only QServe's layout holds these formats, and transformers does not load that"};
  }
};

}  // namespace

std::unique_ptr<const Layout> qserve_layout() {
  return std::make_unique<QServeLayout>();
}

}  // namespace narrowgauge
