#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/blocks.h"
#include "backends/cpu/simd/kernels.h"
#include "backends/cpu/simd/row_steps.h"
#include "formats/numbers.h"
#include "ops/encoding.h"

HWY_BEFORE_NAMESPACE();
namespace narrowgauge::cpu::NARROWGAUGE_ISA {
namespace {

/// `Encoding::operator()`, without the steps that change nothing.
void encode_row(std::span<float> values, const Encoding encoding) {
  if (encoding.multiplier != 1) {
    update_each(values, [=](Floats x, std::int64_t) { return x * splat(encoding.multiplier); });
  }
  if (encoding.divisor != 1) {
    update_each(values,
                [=](Floats x, std::int64_t) { return divide_or_zero(x, splat(encoding.divisor)); });
  }
  if (encoding.zero && encoding.divisor != 0) {
    const auto zero = static_cast<float>(*encoding.zero);
    update_each(values, [=](Floats x, std::int64_t) { return hn::Round(x) + splat(zero); });
  }
}

/// The last step of a prologue, for each kind of output.
class RowWriter {
 public:
  RowWriter(const Prologue::Problem& problem, const Prologue::Operands& operands)
      : problem_(problem), operands_(operands) {
    if (problem.block_columns() != 0 && !problem.expands) {
      clear_swizzled_scales(blocks(), operands.scales);
    }
  }

  void write(const RowSteps& steps, std::int64_t row) const {
    if (!problem_.quantization) {
      write_floats(steps.values(), problem_.input, operands_.output.row(row));
    } else if (problem_.block_columns() == 0) {
      quantize_row(steps, row);
    } else if (problem_.expands) {
      expand_blocks(steps, row);
    } else {
      quantize_block_row(block_problem(), block_input(steps, row), row);
    }
  }

 private:
  /// Without experts, the first row alone writes a scale that is one for the tensor.
  [[nodiscard]] bool has_own_scale(std::int64_t row) const {
    return row == 0 || is_per_row(problem_.scaling) || problem_.rows.experts != 0;
  }

  /// Measures only what the scale depends on.
  [[nodiscard]] RowRange range_of(std::span<const float> values) const {
    if (!is_per_row(problem_.scaling)) {
      return {};
    }
    RowRange range = {.largest = largest_magnitude(values)};
    if (problem_.quantization->zero_points != ZeroPoints::none) {
      range.least = -greatest_of(values, [&](Floats x) { return hn::Neg(x); });
      range.greatest = greatest_of(values, [&](Floats x) { return x; });
    }
    return range;
  }

  void quantize_row(const RowSteps& steps, std::int64_t row) const {
    const std::span<float> values = steps.values();
    const Quantization& format = *problem_.quantization;
    if (problem_.sums) {
      store_number(static_cast<std::byte*>(operands_.sums), *problem_.sums, row,
                   sum_over(values, [&](Floats x) { return x; }));
    }

    const Encoding encoding = row_encoding(problem_, steps.given(), range_of(values));
    if (problem_.expands) {
      operands_.outer_scales[row] = encoding.scale;
    } else if (has_own_scale(row)) {
      store_number(static_cast<std::byte*>(operands_.scales), format.scale_type, row,
                   encoding.scale);
      if (encoding.zero) {
        operands_.zeros[row] = *encoding.zero;
      }
    }
    encode_row(values, encoding);
    if (problem_.expands) {
      write_floats(values, format.element, steps.spare());
      read_floats(steps.spare(), format.element, values);
    }
    write_floats(values, problem_.output(), operands_.output.row(row));
  }

  [[nodiscard]] BlockView blocks() const {
    return {.outer = problem_.rows.count,
            .axis = problem_.columns,
            .values = DType::f32,
            .quantization = *problem_.quantization,
            .scale_layout = problem_.scale_layout};
  }

  /// Writes G, if it is wanted, and returns it.
  [[nodiscard]] float settle_outer_scale(const RowSteps& steps, std::int64_t row) const {
    const Quantization& format = *problem_.quantization;
    const float largest = format.outer_block ? range_of(steps.values()).largest : 0;
    const float outer = outer_scale(format, problem_.scaling, steps.given(), largest);
    if (problem_.expands || (format.outer_block && has_own_scale(row))) {
      operands_.outer_scales[row] = outer;
    }
    return outer;
  }

  /// The operands of a block quantizer whose every row is this one, under its G.
  [[nodiscard]] BlockQuantize::Operands block_input(const RowSteps& steps, std::int64_t row) const {
    return {.values = {.data = std::as_writable_bytes(steps.values()).data()},
            .given = {.value = settle_outer_scale(steps, row)},
            .codes = operands_.output,
            .scales = operands_.scales};
  }

  [[nodiscard]] BlockQuantize::Problem block_problem() const {
    return {.view = blocks(),
            .scaling = Scaling::divisor,
            .power_of_two_scales = problem_.power_of_two_scales};
  }

  /// Quantizes into the spare buffer, and decodes from there without G.
  void expand_blocks(const RowSteps& steps, std::int64_t row) const {
    BlockQuantize::Problem problem = block_problem();
    problem.view.scale_layout = ScaleLayout::row_major;
    BlockQuantize::Operands staged = block_input(steps, row);
    staged.codes = {.data = steps.spare()};
    staged.scales = steps.spare() + problem_.columns;
    quantize_block_row(problem, staged, 0);

    problem.view.values = problem_.output();
    problem.view.quantization.outer_block.reset();
    const Matrix output = {.data = operands_.output.row(row)};
    dequantize_block_row(problem.view,
                         {.codes = staged.codes, .scales = staged.scales, .values = output}, 0);
  }

  const Prologue::Problem& problem_;
  const Prologue::Operands& operands_;
};

/// The scratch of one row in progress: a cache line that holds the largest magnitude so far, then
/// the buffers of `RowSteps`.
class RowSlots {
 public:
  RowSlots(const Prologue::Problem& problem, std::byte* scratch)
      : floats_(reinterpret_cast<float*>(scratch)), slot_floats_(slot_floats(problem)) {}

  [[nodiscard]] static std::int64_t slot_floats(const Prologue::Problem& problem) {
    return kHeader + 2 * RowSteps::buffer_floats(problem);
  }

  [[nodiscard]] float& largest(std::int64_t slot) const { return floats_[slot * slot_floats_]; }
  [[nodiscard]] float* buffers(std::int64_t slot) const { return &largest(slot) + kHeader; }

 private:
  static constexpr std::int64_t kHeader = kCacheLine / sizeof(float);

  float* floats_;
  std::int64_t slot_floats_;
};

class RowPrologue final : public Kernel<Prologue> {
 public:
  [[nodiscard]] std::string_view name() const override { return "cpu.rows"; }

  [[nodiscard]] std::int64_t scratch_bytes(const Problem& problem,
                                           const Hardware& hardware) const override {
    return bytes_of(DType::f32,
                    batches(problem, hardware).slots() * RowSlots::slot_floats(problem));
  }

  void run(const Problem& problem, const Operands& operands,
           const Execution& execution) const override {
    const Batches rows = batches(problem, execution.hardware);
    const RowSlots slots(problem, execution.scratch);
    for (std::int64_t slot = 0; slot < rows.slots(); ++slot) {
      slots.largest(slot) = 0;
    }

    const RowWriter writer(problem, operands);
    rows.run([&](std::int64_t row, std::int64_t slot) {
      const RowSteps steps(problem, operands, row, slots.buffers(slot));
      if (problem.measures) {
        slots.largest(slot) = largest_magnitude(steps.values(), slots.largest(slot));
      } else {
        writer.write(steps, row);
      }
    });

    if (problem.measures) {
      *operands.largest = 0;
      for (std::int64_t slot = 0; slot < rows.slots(); ++slot) {
        *operands.largest = largest_magnitude({&slots.largest(slot), 1}, *operands.largest);
      }
    }
  }

 private:
  static Batches batches(const Problem& problem, const Hardware& hardware) {
    return {hardware.processors, problem.rows.count, RowSteps::buffer_floats(problem)};
  }
};

}  // namespace

const Kernel<Prologue>& prologue() {
  static const RowPrologue kernel;
  return kernel;
}

}  // namespace narrowgauge::cpu::NARROWGAUGE_ISA
HWY_AFTER_NAMESPACE();
