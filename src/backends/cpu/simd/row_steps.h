#pragma once

#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/simd/functions.h"
#include "backends/cpu/simd/numbers.h"
#include "backends/cpu/simd/spans.h"
#include "ops/expert_input.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {

/// Takes one row through the steps of a prologue that come before quantization.
class RowSteps {
 public:
  /// The floats of each of the two buffers in which a row is worked on.
  [[nodiscard]] static std::int64_t buffer_floats(const Prologue::Problem& problem) {
    const std::int64_t widest = std::max(problem.columns, problem.input_columns());
    return round_up(widest + kSpanSlack, kCacheLine / std::int64_t{sizeof(float)});
  }

  RowSteps(const Prologue::Problem& problem, const Prologue::Operands& operands, std::int64_t row,
           float* buffers)
      : problem_(problem),
        input_(input_of_row(problem, operands.input, row)),
        values_(buffers, problem.input_columns()),
        spare_(buffers + buffer_floats(problem)) {
    const std::byte* source = input_.values.row(problem.rows.gathered ? input_.gather[row] : row);
    read_floats(problem.column_map.strided ? close_up(source) : source, problem.input, values_);
    if (problem.gate) {
      gate(*problem.gate, source + bytes_of(problem.input, problem.input_columns()));
    }
    if (problem.residual) {
      add(input_.residual.row(row));
      if (operands.residual_sum.data != nullptr && !problem.measures) {
        write_floats(values_, problem.input, operands.residual_sum.row(row));
      }
    }
    if (problem.norm) {
      normalise(*problem.norm);
    }
    if (problem.adds_after_norm) {
      add(input_.residual.row(row));
    }
    if (problem.column_map.reordered_from || problem.column_map.multiplied) {
      map_columns();
    }
    if (problem.clamp) {
      clamp(*problem.clamp);
    }
  }

  [[nodiscard]] std::span<float> values() const { return values_; }

  /// The number from which the row's scale follows.
  [[nodiscard]] const Given& given() const { return input_.given; }

  /// The buffer that does not hold the values.
  [[nodiscard]] std::byte* spare() const { return reinterpret_cast<std::byte*>(spare_); }

 private:
  /// `update_each`, rounded to the input's type.
  template <class Step>
  HWY_INLINE void update_rounded(const Step step) {
    update_each(values_, [step, type = problem_.input](Floats x, std::int64_t column) {
      return round_as(type, step(x, column));
    });
  }

  template <std::int64_t kBytes>
  void copy_elements(const std::byte* source, std::int64_t distance, std::byte* destination) const {
    const std::int64_t count = std::ssize(values_);
    for (std::int64_t column = 0; column < count; ++column) {
      std::memcpy(destination + column * kBytes, source + column * distance, kBytes);
    }
  }

  /// A contiguous copy of a strided row.
  const std::byte* close_up(const std::byte* source) const {
    if (problem_.input == DType::f32) {
      copy_elements<4>(source, input_.column_bytes, spare());
    } else {
      copy_elements<2>(source, input_.column_bytes, spare());
    }
    return spare();
  }

  const float* read_second(const std::byte* source) const {
    read_floats(source, problem_.input, {spare_, values_.size()});
    return spare_;
  }

  void gate(Activation activation, const std::byte* up_row) {
    const float* up = read_second(up_row);
    update_rounded([=, clamped = problem_.clamped_gate](Floats x, std::int64_t column) {
      return apply_gate(activation, clamped, x, load(up + column));
    });
  }

  void add(const std::byte* residual_row) {
    const float* residual = read_second(residual_row);
    update_rounded([=](Floats x, std::int64_t column) { return x + load(residual + column); });
  }

  void normalise(const Norm& norm) {
    const float centre = norm.kind == Norm::Kind::layer ? mean_of(values_) : 0;
    const float variance = norm.one_pass
                               ? std::max(mean_square_about(0, values_) - centre * centre, 0.0F)
                               : mean_square_about(centre, values_);
    const float inverse_deviation = 1 / std::sqrt(variance + norm.epsilon);

    const auto parameters = [&](const void* data) {
      return Numbers(static_cast<const std::byte*>(data), norm.parameters, std::ssize(values_));
    };
    const Numbers weight = parameters(input_.norm_weight);
    const Numbers bias = parameters(input_.norm_bias);
    const bool has_weight = input_.norm_weight != nullptr;
    const bool has_bias = input_.norm_bias != nullptr;
    update_rounded([=](Floats x, std::int64_t column) {
      Floats normed = (x - splat(centre)) * splat(inverse_deviation);
      if (has_weight) {
        normed *= weight.load(column);
      }
      return has_bias ? normed + bias.load(column) : normed;
    });
  }

  void map_columns() {
    const bool reordered = problem_.column_map.reordered_from.has_value();
    const bool multiplied = problem_.column_map.multiplied;
    const float* unmapped = values_.data();
    if (reordered) {
      values_ = std::span<float>(std::exchange(spare_, values_.data()), problem_.columns);
    }
    // Only the bits of the order count, and they are loaded unchanged.
    const Numbers order = floats(reinterpret_cast<const float*>(input_.order), problem_.columns);
    const Numbers multipliers = floats(input_.multipliers, problem_.columns);
    update_rounded([=](Floats x, std::int64_t column) {
      const Floats multiplier = multiplied ? multipliers.load(column) : splat(1.0F);
      if (!reordered) {
        return x * multiplier;
      }
      const Ints sources = hn::BitCast(kI32, order.load(column));
      const Floats picked = hn::GatherIndex(kF32, unmapped, hn::Max(sources, splat(0)));
      return hn::IfThenZeroElse(hn::RebindMask(kF32, sources < splat(0)), picked * multiplier);
    });
  }

  void clamp(Clamp bounds) {
    update_each(values_, [=](Floats x, std::int64_t) {
      return no_more_than(bounds.high, no_less_than(bounds.low, x));
    });
  }

  const Prologue::Problem& problem_;
  Input input_;
  std::span<float> values_;
  float* spare_;
};

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
