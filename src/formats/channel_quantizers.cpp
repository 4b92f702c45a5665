// Quantizers that reproduce other engines' codes and scales.

#include <algorithm>
#include <string_view>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "core/parallel.h"
#include "formats/block_scales.h"
#include "formats/numbers.h"
#include "formats/scale_choice.h"
#include "formats/selection.h"
#include "narrowgauge/interchange.h"

namespace narrowgauge {
namespace {

struct ChannelRecipe {
  std::string_view name;
  DType element = DType::i8;
  DType scale_type = DType::f32;
  std::optional<Clamp> clamp = {};
};

/// `scale_of` maps a channel's largest magnitude to its scale, as that is stored.
template <class ScaleOf>
ChannelQuantized quantize_channels(const Tensor& weight, const ChannelRecipe& recipe,
                                   const ScaleOf& scale_of) {
  require_host_axes(weight, 2, recipe.name);
  require(is_float(weight.dtype()), recipe.name,
          ": the weight must be float32, float16 or bfloat16, got ", weight.dtype());
  const Tensor plain = with_plain_rows(weight);
  const Shape channels(weight.shape().begin(), weight.shape().end() - 1);
  ChannelQuantized result = {.codes = Tensor::allocate(recipe.element, weight.shape()),
                             .scales = Tensor::allocate(recipe.scale_type, channels)};
  parallel_for({.items = rows_of(weight), .item_cost = columns_of(weight)}, [&](std::int64_t row) {
    std::vector<float> values = load_row(plain, row);
    Reach reach = checked_reach(values, row, 0);
    if (recipe.clamp) {
      for (float& value : values) {
        value = std::clamp(value, recipe.clamp->low, recipe.clamp->high);
      }
      reach = checked_reach(values, row, 0);
    }
    const float scale = scale_of(reach.largest());
    for (float& value : values) {
      value /= scale;
    }
    store_row(result.codes, row, values);
    store_number(bytes_in(result.scales).data(), recipe.scale_type, row, scale);
  });
  return result;
}

}  // namespace

ChannelQuantized quantize_per_channel(const Tensor& weight, DType element) {
  require(element == DType::i8 || element == DType::i4,
          "quantize_per_channel: the codes must be int8 or int4, got ", element);
  const ChannelRecipe recipe = {
      .name = "quantize_per_channel", .element = element, .scale_type = weight.dtype()};
  return quantize_channels(weight, recipe, [&](float amax) {
    return amax == 0 ? 1 : stored_scale(amax / (largest_code(element) + 1), recipe.scale_type);
  });
}

ChannelQuantized quantize_fp8_rowwise(const Tensor& weight, std::optional<Clamp> clamp) {
  constexpr float kSmallestScale = 1 / (codecs::E4M3::kLargest * 512);
  if (clamp) {
    require(clamp->low <= clamp->high, "quantize_fp8_rowwise: a clamp needs low <= high, got ",
            clamp->low, " and ", clamp->high);
  }
  const ChannelRecipe recipe = {
      .name = "quantize_fp8_rowwise", .element = DType::e4m3, .clamp = clamp};
  return quantize_channels(weight, recipe, [&](float amax) {
    return std::max(amax / codecs::E4M3::kLargest, kSmallestScale);
  });
}

}  // namespace narrowgauge
