#include "layers/staging.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kAlignment = 256;

/// Where a prologue's results lie in scratch: its rows, their scales, zeros and sums, a
/// measurement.
class Staging {
 public:
  explicit Staging(const Prologue::Problem& problem)
      : row_bytes_(staged_row_bytes(problem.output(), problem.columns)),
        scales_per_row_(problem.expands ? 1 : problem.scales_per_row()),
        scales_offset_(round_up(problem.rows.count * row_bytes_, kAlignment)),
        zeros_offset_(after(scales_offset_, problem.rows.count * scales_per_row_)),
        sums_offset_(after(zeros_offset_, problem.rows.count)),
        largest_offset_(after(sums_offset_, problem.rows.count)),
        one_scale_(problem.scaling != Scaling::computed && !problem.expands &&
                   problem.rows.experts == 0) {}

  [[nodiscard]] std::int64_t bytes() const { return after(largest_offset_, 1); }

  [[nodiscard]] Prologue::Operands operands(const Input& input, std::byte* scratch) const {
    // Expanded rows have only outer scales, and other rows have none.
    auto* scales = reinterpret_cast<float*>(scratch + scales_offset_);
    return {.input = input,
            .output = {.data = scratch, .row_bytes = row_bytes_},
            .scales = scales,
            .zeros = reinterpret_cast<std::int32_t*>(scratch + zeros_offset_),
            .outer_scales = scales,
            .sums = scratch + sums_offset_,
            .largest = reinterpret_cast<float*>(scratch + largest_offset_)};
  }

  [[nodiscard]] std::int64_t token_stride() const { return one_scale_ ? 0 : scales_per_row_; }

 private:
  [[nodiscard]] static std::int64_t after(std::int64_t offset, std::int64_t words) {
    return offset + round_up(bytes_of(DType::f32, words), kAlignment);
  }

  std::int64_t row_bytes_;
  std::int64_t scales_per_row_;
  std::int64_t scales_offset_;
  std::int64_t zeros_offset_;
  std::int64_t sums_offset_;
  std::int64_t largest_offset_;
  bool one_scale_;
};

std::int64_t expanded_bytes(const BlockView& view) {
  return round_up(view.outer * staged_row_bytes(view.values, view.axis), kAlignment);
}

/// No kernel copies codes, but bf16 holds each of them: they are widened and cast back.
struct RoundTrip {
  BlockView widen;
  Prologue::Problem narrow;

  explicit RoundTrip(const CodeRows& rows) {
    const Quantization unscaled = {.element = rows.element, .block = {.rows = Block::kWhole}};
    widen = {
        .outer = rows.count, .axis = rows.columns, .values = DType::bf16, .quantization = unscaled};
    narrow = {.rows = {.count = rows.count},
              .columns = rows.columns,
              .input = DType::bf16,
              .quantization = unscaled,
              .scaling = Scaling::multiplier};
  }

  [[nodiscard]] std::int64_t bytes() const {
    return expanded_bytes(widen) + Staging(narrow).bytes();
  }
};

/// No kernel converts floats, but a code of 1 dequantizes to its scale.
BlockView widening_of(DType type, std::int64_t count) {
  return {.outer = count, .axis = 1, .quantization = {.scale_type = type}};
}

}  // namespace

void measure_and_run(Context& context, const Prologue::Problem& problem,
                     Prologue::Operands operands) {
  if (problem.scaling == Scaling::measured) {
    run<Prologue>(context, problem.measurement(), operands);
    operands.input.given = {.pointer = operands.largest};
  }
  run<Prologue>(context, problem, operands);
}

Matmul::Operands stage(Context& context, const Matmul::Problem& problem,
                       Matmul::Operands operands) {
  const Prologue::Problem prologue = problem.prologue();
  const Staging staging(prologue);
  const Prologue::Operands staged =
      staging.operands(operands.input, context.impl().scratch(Scratch::prologue, staging.bytes()));
  measure_and_run(context, prologue, staged);

  operands.input = {.values = staged.output,
                    .gather = problem.product_gathers() ? operands.input.gather : nullptr};
  if (problem.has_token_scales()) {
    operands.input_scales = {
        .scales = static_cast<const float*>(staged.scales),
        .zeros = problem.has_token_zeros() ? staged.zeros : nullptr,
        .token_stride = staging.token_stride(),
        .sums = prologue.sums ? static_cast<const float*>(staged.sums) : nullptr};
  }
  return operands;
}

void prepare_stage(Preparation& preparation, const Matmul::Problem& problem) {
  const Prologue::Problem prologue = problem.prologue();
  if (prologue.scaling == Scaling::measured) {
    preparation.add<Prologue>(prologue.measurement());
  }
  preparation.add<Prologue>(prologue);
  preparation.reserve(Scratch::prologue, Staging(prologue).bytes());
}

Matrix expand(Context& context, const BlockView& view, const Matrix& codes, const void* scales) {
  const Matrix values = {.data = context.impl().scratch(Scratch::prologue, expanded_bytes(view)),
                         .row_bytes = staged_row_bytes(view.values, view.axis)};
  run<BlockDequantize>(context, view, {.codes = codes, .scales = scales, .values = values});
  return values;
}

void prepare_expand(Preparation& preparation, const BlockView& view) {
  preparation.add<BlockDequantize>(view);
  preparation.reserve(Scratch::prologue, expanded_bytes(view));
}

Matrix align(Context& context, const CodeRows& rows, const Matrix& codes) {
  const RoundTrip trip(rows);
  std::byte* scratch = context.impl().scratch(Scratch::prologue, trip.bytes());
  const Input widened = {.values = expand(context, trip.widen, codes, nullptr)};
  const Prologue::Operands narrowed =
      Staging(trip.narrow).operands(widened, scratch + expanded_bytes(trip.widen));
  run<Prologue>(context, trip.narrow, narrowed);
  return narrowed.output;
}

void prepare_align(Preparation& preparation, const CodeRows& rows) {
  const RoundTrip trip(rows);
  prepare_expand(preparation, trip.widen);
  preparation.add<Prologue>(trip.narrow);
  preparation.reserve(Scratch::prologue, trip.bytes());
}

const float* TermWidener::operator()(const Tensor& terms) {
  if (terms.dtype() == DType::f32 || capacity_ == 0) {
    return static_cast<const float*>(terms.data());
  }
  std::byte* widened =
      context_.impl().scratch(Scratch::layer, bytes_of(DType::f32, capacity_)) + used_bytes_;
  used_bytes_ += bytes_of(DType::f32, terms.elements());
  run<BlockDequantize>(context_, widening_of(terms.dtype(), terms.elements()),
                       {.codes = {.data = static_cast<std::byte*>(one_.data()), .row_bytes = 0},
                        .scales = terms.data(),
                        .values = {.data = widened, .row_bytes = sizeof(float)}});
  return reinterpret_cast<const float*>(widened);
}

void TermWidener::prepare(Preparation& preparation, std::int64_t capacity) {
  for (const DType type : {DType::f16, DType::bf16}) {
    preparation.add<BlockDequantize>(widening_of(type, capacity));
  }
  preparation.reserve(Scratch::layer, bytes_of(DType::f32, capacity));
}

}  // namespace narrowgauge
