// The tensors of compressed-tensors, and what it cannot hold.

#include <algorithm>
#include <cmath>
#include <limits>

#include "checkpoint/writers/compressed_tensors_config.h"
#include "checkpoint/writers/transformers_limits.h"
#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/blocks.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

using compressed_tensors::is_packed_in_words;

std::string_view broken_weight_rule(const Scheme& scheme) {
  const Quantization& format = scheme.weights.value();
  const Block& block = format.block;
  if (format.scale_type == DType::e4m3) {
    const bool is_nvfp4 = block == Block{.columns = 16} && format.outer_block == kPerTensor;
    return is_nvfp4 ? "" : "its NVFP4 has groups of 16 and one outer scale";
  }
  if (format.outer_block) {
    return "only its NVFP4 has two levels of scales";
  }
  if (format.scale_type == DType::e8m0) {
    return block == Block{.columns = 32} ? "" : "its MX formats have groups of 32";
  }
  if (format.element == DType::e2m1) {
    return "its 4-bit floats are NVFP4 or MXFP4";
  }
  if (block.rows != 1 && block != kPerTensor && (block.rows == 0 || block.columns == 0)) {
    return "its blocks do not span a whole axis";
  }
  if (format.zero_points == ZeroPoints::offset) {
    return "it has no offsets";
  }
  const bool packs_zeros = format.zero_points != ZeroPoints::none && is_packed_in_words(scheme);
  return packs_zeros && block.rows != 1 ? "it packs zero points only by channel or group" : "";
}

std::string_view broken_input_rule(const ModuleFormat& format) {
  if (!format.scheme.activations) {
    return "";
  }
  const Quantization& inputs = *format.scheme.activations;
  if (inputs.element == DType::e5m2) {
    return "its 8-bit floats are e4m3";
  }
  if (inputs.scale_type == DType::e8m0 && inputs.scale_rule != ScaleRule::rounded) {
    return "its MX activations have the scale rule \"rounded\"";
  }
  if (inputs.outer_block) {
    return format.has_input_scale ? "" : "its NVFP4 activations need a calibrated scale";
  }
  const bool has_groups = !is_per_row_or_tensor(inputs.block);
  return has_groups && format.has_input_scale ? "it has no static scale over groups" : "";
}

Tensor floats_of(const std::vector<float>& values, const Shape& shape) {
  const Tensor vector = Tensor::view(values.data(), DType::f32, {std::ssize(values)});
  return reshaped(convert(vector, DType::f32), shape);
}

/// As safetensors holds a matrix: nibbles and exponents become bytes.
Tensor as_stored(const Tensor& matrix) {
  const DType type = matrix.dtype();
  if (bit_width(type) != 4 && type != DType::e8m0) {
    return matrix;
  }
  const Tensor dense = is_dense(matrix) ? matrix : convert(matrix, type);
  return reshaped(dense, {rows_of(dense), bytes_of(type, columns_of(dense))}, DType::u8);
}

/// i32 `[rows, words]`: each code plus half its range, lowest bits first.
Tensor packed_in_words(const Tensor& codes) {
  const DType type = codes.dtype();
  const std::int64_t bytes = bytes_of(type, columns_of(codes));
  const std::byte signs{static_cast<std::uint8_t>(type == DType::i4 ? 0x88 : 0x80)};
  const bool ends_in_nibble = type == DType::i4 && columns_of(codes) % 2 != 0;

  Tensor words = zero_filled(DType::i32, {rows_of(codes), ceil_div(bytes, 4)});
  const Matrix source = as_matrix(codes, "codes");
  const Matrix target = as_matrix(words, "words");
  parallel_for({.items = rows_of(codes), .item_cost = bytes}, [&](std::int64_t row) {
    const std::byte* from = source.row(row);
    std::byte* to = target.row(row);
    std::transform(from, from + bytes, to, [signs](std::byte byte) { return byte ^ signs; });
    if (ends_in_nibble) {
      to[bytes - 1] &= std::byte{0x0F};
    }
  });
  return words;
}

/// A divisor whose own reciprocal is the scale again, if there is one.
float reciprocal_of(float scale) {
  const float nearest = 1 / scale;
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (const float divisor :
       {nearest, std::nextafter(nearest, 0.0F), std::nextafter(nearest, kLargest)}) {
    if (1 / divisor == scale) {
      return divisor;
    }
  }
  return nearest;
}

void add_codes(const QuantizedWeight& weight, NamedTensors& stored) {
  const Tensor& codes = weight.codes();
  if (!is_packed_in_words(weight.scheme())) {
    stored.emplace(codes.dtype() == DType::e2m1 ? ".weight_packed" : ".weight", as_stored(codes));
    return;
  }
  const Tensor extents = Tensor::view(codes.shape().data(), DType::i64, {2});
  stored.emplace(".weight_packed", packed_in_words(codes));
  stored.emplace(".weight_shape", convert(extents, DType::i64));
}

void add_scales(const QuantizedWeight& weight, NamedTensors& stored) {
  const WeightTensors& tensors = weight.tensors();
  const bool is_per_tensor = weight.scheme().weights.value().block == kPerTensor;
  const auto shaped = [is_per_tensor](const Tensor& table) {
    return is_per_tensor ? reshaped(convert(table, table.dtype()), {1}) : as_stored(table);
  };
  stored.emplace(".weight_scale", shaped(tensors.scales.value()));
  if (tensors.outer_scales) {
    const float outer = load_row(*tensors.outer_scales, 0).front();
    stored.emplace(".weight_global_scale", floats_of({reciprocal_of(outer)}, {1}));
  }
  if (tensors.zeros && is_packed_in_words(weight.scheme())) {
    const Tensor along_n = convert(tensors.zeros->transposed(), weight.codes().dtype());
    stored.emplace(".weight_zero_point", packed_in_words(along_n).transposed());
  } else if (tensors.zeros) {
    stored.emplace(".weight_zero_point", shaped(*tensors.zeros));
  }
}

void add_input_scale(const QuantizedWeight& weight, NamedTensors& stored) {
  const WeightTensors& tensors = weight.tensors();
  const std::optional<Quantization>& inputs = weight.scheme().activations;
  if (!inputs || !tensors.input_scale) {
    return;
  }
  if (inputs->outer_block) {
    stored.emplace(".input_global_scale", floats_of({reciprocal_of(*tensors.input_scale)}, {1}));
    return;
  }
  stored.emplace(".input_scale", floats_of({*tensors.input_scale}, {1}));
  if (inputs->zero_points != ZeroPoints::none) {
    const Tensor zero = floats_of({static_cast<float>(tensors.input_zero_point)}, {1});
    stored.emplace(".input_zero_point", convert(zero, DType::i8));
  }
}

class CompressedTensorsLayout final : public Layout {
 public:
  [[nodiscard]] std::string_view name() const override { return "compressed-tensors"; }

  [[nodiscard]] std::string refusal(const WrittenModule& module) const override {
    const Scheme& scheme = module.format.scheme;
    const std::int64_t inputs = module.shape[1];
    for (const std::string& reason :
         {std::string(broken_weight_rule(scheme)), std::string(broken_input_rule(module.format)),
          uneven_groups(scheme.weights.value(), inputs),
          uneven_groups(scheme.activations.value_or(Quantization{}), inputs)}) {
      if (!reason.empty()) {
        return reason;
      }
    }
    return "";
  }

  [[nodiscard]] std::string refusal(const PlannedCache& /*cache*/) const override { return ""; }

  [[nodiscard]] std::optional<ExpertJoiner> joiner(const OutputContents& contents) const override {
    if (transformers_finds_float_experts(contents)) {
      return std::nullopt;
    }
    std::vector<std::string> quantized(contents.quantized.size());
    std::ranges::transform(contents.quantized, quantized.begin(), &WrittenModule::name);
    return ExpertJoiner(contents.model_type, quantized);
  }

  [[nodiscard]] NamedTensors encode(const QuantizedWeight& weight) const override {
    NamedTensors stored;
    add_codes(weight, stored);
    add_scales(weight, stored);
    add_input_scale(weight, stored);
    return stored;
  }

  [[nodiscard]] NamedTensors encode(const CacheScales& scales) const override {
    const std::int64_t heads = std::ssize(scales.keys);
    const Shape shape = heads == 1 ? Shape{1} : Shape{heads, 1, 1};
    return {{".k_scale", floats_of(scales.keys, shape)},
            {".v_scale", floats_of(scales.values, shape)}};
  }

  [[nodiscard]] nlohmann::json settings(const OutputContents& contents) const override {
    return compressed_tensors::settings_for(contents);
  }

  [[nodiscard]] std::vector<std::string> warnings(const OutputContents& contents) const override {
    return limits_of_transformers(contents);
  }
};

}  // namespace

std::unique_ptr<const Layout> compressed_tensors_layout() {
  return std::make_unique<CompressedTensorsLayout>();
}

}  // namespace narrowgauge
