#include "backends/cpu/simd/epilogue.h"

#include <cstring>
#include <type_traits>

#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/numbers.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

HWY_INLINE void Finisher::write(const Strip<float>& values, std::int64_t row,
                                std::int64_t channel) const {
  const std::int64_t columns = problem_.output_columns();
  const std::int64_t output_row = share_.first_row + row;
  const auto put = [&](std::int64_t column, Floats result) {
    if (problem_.epilogue.softcap) {
      result = soft_capped(result, *problem_.epilogue.softcap);
    }
    if (operands_.residual.data != nullptr) {
      result += Numbers(operands_.residual.row(output_row), problem_.output, columns).load(column);
    }
    Numbers(operands_.output.row(output_row), problem_.output, columns).store(column, result);
  };

  const Activation activation = problem_.epilogue.activation;
  if (problem_.epilogue.gated) {
    const Floats gate = hn::ConcatEven(kF32, values[1], values[0]);
    const Floats up = hn::ConcatOdd(kF32, values[1], values[0]);
    put(channel / 2, apply_gate(activation, problem_.epilogue.clamped_gate, gate, up));
    return;
  }
  for (int half = 0; half < 2 && channel + half * kLanes < columns; ++half) {
    put(channel + half * kLanes, activate(activation, values[half]));
  }
}

HWY_INLINE Finisher::PanelFloats Finisher::channel_scales(std::int64_t panel) const {
  const Panels& panels = share_.panels;
  PanelFloats scales;
  scales.fill(1);
  if (panels.outer_scales_bytes > 0) {
    std::memcpy(scales.data(), share_.weight() + panels.outer_scales_at(panel), sizeof(scales));
  } else if (panels.scales_bytes > 0 && !panels.has_group_scales) {
    const std::byte* stored = share_.weight() + panels.scales_at(panel, 0);
    widen(Numbers(stored, panels.scale_type, kPanelChannels), scales.data(), kPanelChannels);
  }
  return scales;
}

HWY_INLINE Finisher::PanelFloats Finisher::part_of(const float* array, std::int64_t panel) const {
  PanelFloats part;
  if (array != nullptr) {
    widen(floats(array + share_.term(panel * kPanelChannels), channels(panel)), part.data(),
          kPanelChannels);
  } else {
    fill_panel(0.0F, part.data());
  }
  return part;
}

template <class Result>
PanelSums<Result> Finisher::centred(const PanelSums<std::int32_t>& sums, std::int64_t row,
                                    std::int64_t panel) const {
  const TokenScales& tokens = operands_.input_scales;
  const std::int64_t zero = tokens.zeros[share_.source(row) * tokens.token_stride];
  const std::int32_t* weight_sums = operands_.weight_sums + share_.term(panel * kPanelChannels);
  PanelSums<Result> result = {};
  for (std::int64_t lane = 0; lane < channels(panel); ++lane) {
    result.channels[lane] = static_cast<Result>(sums.channels[lane] - zero * weight_sums[lane]);
  }
  return result;
}

template <class Word>
HWY_INLINE PanelSums<float> Finisher::as_floats(const PanelSums<Word>& sums, std::int64_t row,
                                                std::int64_t panel) const {
  if constexpr (std::is_same_v<Word, float>) {
    return sums;
  } else {
    if (problem_.has_token_zeros()) {
      return centred<float>(sums, row, panel);
    }
    PanelSums<float> result;
    for (std::int64_t lane = 0; lane < kPanelChannels; lane += kLanes) {
      store(hn::ConvertTo(kF32, load(&sums.channels[lane])), &result.channels[lane]);
    }
    return result;
  }
}

template <class Word>
void Finisher::finish(std::span<const PanelSums<Word>> sums, std::int64_t first_row,
                      std::int64_t panel) const {
  const std::int64_t first_channel = panel * kPanelChannels;
  const std::int64_t count = channels(panel);
  if constexpr (std::is_same_v<Word, std::int32_t>) {
    if (problem_.output == DType::i32) {
      for (std::int64_t row = first_row; const PanelSums<Word>& row_sums : sums) {
        const auto raw =
            problem_.has_token_zeros() ? centred<Word>(row_sums, row, panel) : row_sums;
        std::copy_n(raw.channels.data(), count,
                    operands_.output.row<Word>(share_.first_row + row++) + first_channel);
      }
      return;
    }
  }

  const PanelFloats scales = channel_scales(panel);
  const PanelFloats offsets = part_of(operands_.channel_offsets, panel);
  const PanelFloats bias = part_of(operands_.bias, panel);
  const TokenScales& tokens = operands_.input_scales;
  const bool has_row_scales = problem_.has_token_scales() && problem_.token_group_columns() == 0;

  for (std::int64_t row = first_row; const PanelSums<Word>& row_sums : sums) {
    const PanelSums<float> values = as_floats(row_sums, row, panel);
    const std::int64_t token = share_.source(row);
    const Floats row_scale =
        splat(has_row_scales ? tokens.scales[token * tokens.token_stride] : 1.0F);
    const Floats row_sum = splat(problem_.weight.has_channel_offsets ? tokens.sums[token] : 0.0F);
    const auto scaled = [&](std::int64_t lane) {
      const Floats addend = load(&offsets[lane]) * row_sum + load(&bias[lane]);
      return load(&values.channels[lane]) * row_scale * load(&scales[lane]) + addend;
    };
    for (std::int64_t lane = 0; lane < count; lane += kStripLanes) {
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
