#include "backends/cuda/scaling.h"

#include <array>

#include "formats/block_scales.h"

namespace narrowgauge::cuda {

std::vector<Program::Constant> scaling_constants(const std::optional<Quantization>& quantization,
                                                 Scaling scaling) {
  // In the order of `Scaling`.
  constexpr std::array kTags = {"Computed", "Bounded", "Measured", "GivenDivisor",
                                "GivenMultiplier"};
  const Quantization format = quantization.value_or(Quantization{});
  return {
      type_or_absent("Element", quantization ? std::optional(format.element) : std::nullopt),
      {"ElementScale", format.scale_type},
      {"Scaling", kTags.at(static_cast<std::size_t>(scaling))},
      flag("kZeroPoint", format.zero_points != ZeroPoints::none),
      flag("kOuterScale", format.outer_block.has_value()),
  };
}

Program::Constant layout_constant(ScaleLayout layout) {
  // In the order of `ScaleLayout`.
  constexpr std::array kTileRows = {0, 128, 8};
  return {"kScaleTileRows", kTileRows.at(static_cast<std::size_t>(layout))};
}

device::ScalingParams scaling_params(const Quantization& quantization, const Given& given,
                                     bool powers_of_two) {
  const std::int32_t carry = mx_carry_mantissa(quantization.element, quantization.scale_rule);
  return {
      .given = given.pointer,
      .given_value = given.value,
      .zero_point = given.zero_point,
      .carry_mantissa = static_cast<device::u32>(carry),
      .powers_of_two = powers_of_two,
  };
}

}  // namespace narrowgauge::cuda
