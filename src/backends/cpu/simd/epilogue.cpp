#include "backends/cpu/simd/epilogue.h"

#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

HWY_INLINE Floats as_floats(Floats sums) {
  return sums;
}
HWY_INLINE Floats as_floats(Ints sums) {
  return hn::ConvertTo(kF32, sums);
}

}  // namespace

HWY_INLINE void Finisher::write(const Strip<float>& values, std::int64_t row,
                                std::int64_t channel) const {
  const std::int64_t columns = problem_.output_columns();
  const auto put = [&](std::int64_t column, Floats result) {
    if (operands_.residual.data != nullptr) {
      result += Numbers(operands_.residual.row(row), problem_.output, columns).load(column);
    }
    Numbers(operands_.output.row(row), problem_.output, columns).store(column, result);
  };

  const Activation activation = problem_.epilogue.activation;
  if (problem_.epilogue.gated) {
    const Floats gate = hn::ConcatEven(kF32, values[1], values[0]);
    const Floats up = hn::ConcatOdd(kF32, values[1], values[0]);
    put(channel / 2, activate(activation, gate) * up);
    return;
  }
  for (int half = 0; half < 2 && channel + half * kLanes < columns; ++half) {
    put(channel + half * kLanes, activate(activation, values[half]));
  }
}

template <class Word>
void Finisher::finish(std::span<const PanelSums<Word>> sums, std::int64_t first_row,
                      std::int64_t panel) const {
  const WeightSpec& weight = problem_.weight;
  const std::int64_t first_channel = panel * kPanelChannels;
  const std::int64_t channels = std::min(kPanelChannels, weight.n - first_channel);

  std::array<float, kPanelChannels> scales;
  scales.fill(1);
  if (weight.scheme.weights && !weight.has_group_scales()) {
    const std::byte* stored = operands_.weight + panels_.scales_at(panel, 0);
    widen(Numbers(stored, panels_.scale_type, kPanelChannels), scales.data(), kPanelChannels);
  }
  std::array<float, kPanelChannels> bias = {};
  if (operands_.bias != nullptr) {
    widen(floats(operands_.bias + first_channel, channels), bias.data(), kPanelChannels);
  }

  const float unit = weight.element == DType::e4m3 ? kE4m3Unit * kE4m3Unit : 1;

  std::int64_t row = first_row;
  for (const PanelSums<Word>& row_sums : sums) {
    const Floats row_scale =
        splat(weight.scheme.activations ? operands_.input_scales.scales[row] : 1.0F);
    const auto scaled = [&](std::int64_t lane) {
      const Floats sum = as_floats(load(&row_sums.channels[lane])) * splat(unit);
      return sum * row_scale * load(&scales[lane]) + load(&bias[lane]);
    };
    for (std::int64_t lane = 0; lane < channels; lane += kStripLanes) {
      write({scaled(lane), scaled(lane + kLanes)}, row, first_channel + lane);
    }
    ++row;
  }
}

template void Finisher::finish(std::span<const PanelSums<float>>, std::int64_t, std::int64_t) const;
template void Finisher::finish(std::span<const PanelSums<std::int32_t>>, std::int64_t,
                               std::int64_t) const;

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
