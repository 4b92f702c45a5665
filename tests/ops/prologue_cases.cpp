#include "core/check.h"
#include "ops/cases.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using Problem = Prologue::Problem;
using Values = PrologueCase::Values;
using Sum = PrologueVariation::Sum;

constexpr Norm kRms = {.kind = Norm::Kind::rms};
constexpr Norm kLayer = {.kind = Norm::Kind::layer, .epsilon = 1e-2F};
constexpr Norm kOnePassLayer = {.kind = Norm::Kind::layer, .one_pass = true};
constexpr Clamp kClamp = {.low = -1.5F, .high = 2.25F};

class Table {
 public:
  /// `base` gives the steps and the type. Every size of bf16 is tried, and a few of other types.
  void add(const std::string& steps, const Problem& base, const PrologueVariation& variation = {}) {
    const auto add = [&](const std::string& label, Rows rows,
                         std::int64_t columns) -> PrologueCase& {
      return add_one(case_name({steps, label}), sized(base, rows, columns), variation);
    };
    add("", {.count = 33}, 576);
    add("padded", {.count = 5}, 1003).input = Spacing::padded;
    if (!base.gate) {
      add("special", {.count = 9}, 300).values = Values::special_rows;
    }
    if (base.input == f32 && base.norm && !base.norm->one_pass && !base.quantization) {
      add("far_from_zero", {.count = 4}, 768).values = Values::far_from_zero;
    }
    if (base.input != bf16) {
      return;
    }
    add("", {.count = 0}, 64);
    add("", {.count = 1}, 1);
    add("", {.count = 300}, 7).output = Spacing::dense;
    add("", {.count = 3}, 4096);
    add("", {.count = 2}, 70001);
    // A GPU's threads hold several chunks each: of long rows, and of rows that fill the chip.
    add("", {.count = 2}, 12304);
    add("", {.count = 265}, base.block_columns() == 128 ? 4112 : 656);
    if (variation.residual_sum != Sum::over_input) {
      add("gathered", {.count = 9, .gathered = true}, 136);
    }
    add("reversed", {.count = 4}, 136).input = Spacing::reversed;
    PrologueCase& unaligned = add("unaligned", {.count = 7}, 256);
    unaligned.input = Spacing::unaligned;
    unaligned.output = Spacing::unaligned;
  }

  [[nodiscard]] std::vector<PrologueCase> cases() const { return cases_; }

 private:
  /// A reordering makes some columns padding, as uneven groups do.
  static Problem sized(Problem problem, Rows rows, std::int64_t columns) {
    rows.experts = problem.rows.experts;
    rows.sources = rows.experts != 0 && rows.gathered ? rows.count / 2 : 0;
    problem.rows = rows;
    problem.columns = columns;
    if (problem.column_map.reordered_from) {
      problem.column_map.reordered_from = columns - columns / 5;
    }
    return problem;
  }

  PrologueCase& add_one(const std::string& label, const Problem& problem,
                        PrologueVariation variation) {
    variation.norm_bias = problem.columns % 2 == 1;
    variation.given_on_device = problem.rows.count % 2 == 1;
    const std::string size = concat(problem.rows.count, "x", problem.columns);
    return cases_.emplace_back(PrologueCase{.name = case_name({label, size, concat(problem.input)}),
                                            .problem = problem,
                                            .variation = variation});
  }

  std::vector<PrologueCase> cases_;
};

/// A problem that quantizes and does nothing else.
Problem to(const Quantization& quantization, DType input, Scaling scaling = Scaling::computed) {
  return {.rows = {}, .input = input, .quantization = quantization, .scaling = scaling};
}

/// A copy in which one member is set.
template <class Member, class Value>
Problem with(Problem problem, Member Problem::*member, const Value& value) {
  problem.*member = value;
  return problem;
}

void add_per_token(Table& table, DType type) {
  table.add("copy", {.rows = {}, .input = type});
  table.add("rms", {.rows = {}, .input = type, .norm = kRms});
  table.add("layer", {.rows = {}, .input = type, .norm = kLayer});
  table.add("rms_then_residual",
            {.rows = {}, .input = type, .norm = kRms, .adds_after_norm = true});
  table.add("int8", to(kInt8Tokens, type));
  table.add("fp8", to(kFp8Tokens, type));
  table.add("rms_int8", with(to(kInt8Tokens, type), &Problem::norm, kRms));
  table.add("layer_fp8", with(to(kFp8Tokens, type), &Problem::norm, kLayer));
}

void add_row_scalings(Table& table) {
  const Problem half_scales = to(in_blocks(i8, Block::kWhole, f16), f16);
  table.add("int8_half_scales_and_sums", with(half_scales, &Problem::sums, f16));
  table.add("int8_clamp_sums",
            with(with(to(kInt8Tokens, bf16), &Problem::clamp, kClamp), &Problem::sums, f32));
  table.add("int8_zeros", to(with_zeros(kInt8Tokens), bf16));
  table.add("fp8_bounded", to(kFp8Tokens, bf16, Scaling::bounded));
  table.add("int8_measured", to(kInt8Tensor, f16, Scaling::measured));
  table.add("fp8_measured", to(kFp8Tensor, bf16, Scaling::measured));
  table.add("int8_multiplier", to(kInt8Tensor, bf16, Scaling::multiplier));
  table.add("int8_divisor_zeros", to(with_zeros(kInt8Tensor), f32, Scaling::divisor));
  table.add("fp8_divisor", to(kFp8Tensor, bf16, Scaling::divisor));
  table.add("fp8_multiplier_clamp",
            with(to(kFp8Tensor, f16, Scaling::multiplier), &Problem::clamp, kClamp));
  table.add("fp8_expanded", with(to(kFp8Tokens, bf16), &Problem::expands, true));
  table.add("int8_divisor_expanded",
            with(to(kInt8Tensor, f32, Scaling::divisor), &Problem::expands, true));
  table.add("measure", {.rows = {}, .input = bf16, .measures = true});
}

void add_blocks(Table& table) {
  using enum ScaleLayout;
  const auto swizzled = [](const Problem& problem, ScaleLayout layout) {
    return with(problem, &Problem::scale_layout, layout);
  };
  table.add("fp8_groups", to(kFp8Groups, bf16));
  table.add("fp8_groups_powers", with(to(kFp8Groups, f32), &Problem::power_of_two_scales, true));
  table.add("mxfp8", to(mx(e4m3), bf16));
  table.add("mxfp8_e5m2_floor", to(mx(e5m2, ScaleRule::floor), f32));
  table.add("mxfp8_rounded_8x4", swizzled(to(mx(e4m3, ScaleRule::rounded), f16), swizzled_8x4));
  table.add("mxfp4_128x4", swizzled(to(mx(e2m1), bf16), swizzled_128x4));
  table.add("mxfp4_ceil", to(mx(e2m1, ScaleRule::ceil), f32));
  table.add("nvfp4", to(nvfp4({}), bf16));
  table.add("nvfp4_measured", to(nvfp4(kPerTensor), f32, Scaling::measured));
  table.add("nvfp4_multiplier_8x4",
            swizzled(to(nvfp4(kPerTensor), bf16, Scaling::multiplier), swizzled_8x4));

  table.add("mxfp8_expanded", with(to(mx(e4m3), f32), &Problem::expands, true));
  table.add("mxfp4_expanded", with(to(mx(e2m1), bf16), &Problem::expands, true));
  table.add("nvfp4_expanded", with(to(nvfp4({}), bf16), &Problem::expands, true));
  table.add("nvfp4_divisor_expanded",
            with(to(nvfp4(kPerTensor), f16, Scaling::divisor), &Problem::expands, true));
}

void add_norms(Table& table) {
  Norm half_parameters = kRms;
  half_parameters.parameters = bf16;
  table.add("rms_own_parameters", {.rows = {}, .input = bf16, .norm = half_parameters});
  table.add("one_pass_unweighted", {.rows = {}, .input = f32, .norm = kOnePassLayer},
            {.norm_weight = false});
  table.add("one_pass_int8_multiplier",
            with(to(kInt8Tensor, f16, Scaling::multiplier), &Problem::norm, kOnePassLayer));
  table.add("rms_clamp_int8_sums", {.rows = {},
                                    .input = f16,
                                    .norm = kRms,
                                    .quantization = kInt8Tokens,
                                    .clamp = kClamp,
                                    .sums = f32});
  table.add("rms_fp8_groups", with(to(kFp8Groups, f16), &Problem::norm, kRms));

  const Problem residual = {.rows = {}, .input = bf16, .norm = kRms, .residual = true};
  table.add("residual_rms", residual);
  table.add("residual_in_place_rms", residual, {.residual_sum = Sum::over_input});
  table.add("residual_unsummed_rms", with(residual, &Problem::input, f32),
            {.residual_sum = Sum::unwanted});
  table.add("residual_rms_fp8", with(residual, &Problem::quantization, kFp8Tokens),
            {.residual_sum = Sum::over_residual});
  table.add("residual_rms_measure", residual.measurement(), {.residual_sum = Sum::over_residual});
  table.add("residual_rms_nvfp4_128x4", {.rows = {},
                                         .input = bf16,
                                         .norm = half_parameters,
                                         .quantization = nvfp4(kPerTensor),
                                         .residual = true,
                                         .scaling = Scaling::multiplier,
                                         .scale_layout = ScaleLayout::swizzled_128x4});
}

void add_gates(Table& table) {
  using enum Activation;
  table.add("silu", {.rows = {}, .input = bf16, .gate = silu});
  table.add("gelu", {.rows = {}, .input = f32, .gate = gelu});
  table.add("silu_fp8", with(to(kFp8Tokens, bf16), &Problem::gate, silu));
  table.add("gelu_tanh_int8", with(to(kInt8Tokens, f16), &Problem::gate, gelu_tanh));
  table.add("relu_fp8_groups", with(to(kFp8Groups, f32), &Problem::gate, relu));
  table.add("identity_nvfp4", with(to(nvfp4({}), f16), &Problem::gate, identity));
}

void add_column_maps(Table& table) {
  const ColumnMap everything = {.strided = true, .reordered_from = 0, .multiplied = true};
  table.add("transposed", {.rows = {}, .input = bf16, .column_map = {.strided = true}});
  table.add("reordered", {.rows = {}, .input = bf16, .column_map = {.reordered_from = 0}});
  table.add("multiplied_fp8",
            with(to(kFp8Tokens, f16), &Problem::column_map, ColumnMap{.multiplied = true}));
  table.add("rms_mapped_int8", {.rows = {},
                                .input = bf16,
                                .norm = kRms,
                                .quantization = kInt8Tokens,
                                .column_map = everything});
}

void add_experts(Table& table) {
  const auto add = [&](const std::string& steps, Problem problem, std::int64_t experts) {
    problem.rows.experts = experts;
    table.add(concat("experts ", steps), problem);
  };
  const ColumnMap mapped = {.reordered_from = 0, .multiplied = true};
  const Problem fp8_divisor = to(kFp8Tensor, bf16, Scaling::divisor);
  add("mapped", {.rows = {}, .input = bf16, .column_map = mapped}, 5);
  add("rms_reordered",
      {.rows = {}, .input = f32, .norm = kRms, .column_map = {.reordered_from = 0}}, 1);
  add("multiplied_int8",
      with(to(kInt8Tokens, f16), &Problem::column_map, ColumnMap{.multiplied = true}), 7);
  add("fp8_divisor", fp8_divisor, kMaxExperts);
  add("mapped_fp8_divisor_expanded",
      with(with(fp8_divisor, &Problem::column_map, mapped), &Problem::expands, true), 3);
  add("int8_divisor_sums", with(to(kInt8Tensor, f32, Scaling::divisor), &Problem::sums, f32), 4);
  add("mapped_fp8_groups", with(to(kFp8Groups, f16), &Problem::column_map, mapped), 4);
  const Problem nvfp4_divisor = to(nvfp4(kPerTensor), f16, Scaling::divisor);
  add("nvfp4_divisor", nvfp4_divisor, 6);
  add("nvfp4_divisor_expanded", with(nvfp4_divisor, &Problem::expands, true), 6);

  const Problem clamped = {.rows = {},
                           .input = bf16,
                           .gate = Activation::silu,
                           .clamped_gate = ClampedGate{.limit = 1.25F, .alpha = 0.9F}};
  table.add("experts_clamped_gate", clamped);
  table.add("experts_clamped_gate",
            with(with(clamped, &Problem::input, f32), &Problem::clamped_gate, ClampedGate{}));
  table.add("experts_clamped_gate_fp8",
            with(with(clamped, &Problem::input, f16), &Problem::quantization, kFp8Tokens));
}

std::vector<PrologueCase> make_cases() {
  Table table;
  for (const DType type : {f32, f16, bf16}) {
    add_per_token(table, type);
  }
  add_row_scalings(table);
  add_blocks(table);
  add_norms(table);
  add_gates(table);
  add_column_maps(table);
  add_experts(table);
  return table.cases();
}

}  // namespace

const std::vector<PrologueCase>& prologue_cases() {
  static const std::vector<PrologueCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
