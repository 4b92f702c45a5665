#include <array>

#include "core/check.h"
#include "ops/cases.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum Spacing;
using Residual = MatmulCase::Residual;
using Values = MatmulCase::Values;

struct Sizes {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
};

/// What sets a case apart. Types that are left out follow the input's.
struct Variation {
  DType type = bf16;
  std::optional<DType> output_type = {};
  std::optional<DType> weight_type = {};
  bool prequantized = false;
  Spacing input = dense;
  Spacing output = dense;
  bool gathered = false;
  std::optional<Norm::Kind> norm = {};
  bool bias = false;
  Epilogue epilogue = {};
  Residual residual = Residual::none;
  Values values = Values::ordinary;
};

class Table {
 public:
  void add(const std::string& label, const Scheme& scheme, Sizes sizes,
           const Variation& variation) {
    const DType element =
        scheme.weights ? scheme.weights->element : variation.weight_type.value_or(variation.type);
    const DType input = variation.prequantized ? element : variation.type;
    const bool dense_and_aligned = variation.input == dense && bytes_of(input, sizes.k) % 16 == 0;
    Matmul::Problem problem = {
        .rows = {.count = sizes.m, .gathered = variation.gathered},
        .weight = {.scheme = scheme, .element = element, .n = sizes.n, .k = sizes.k},
        .input = input,
        .input_aligned = variation.input == padded || dense_and_aligned,
        .epilogue = variation.epilogue,
        .output = variation.output_type.value_or(variation.type)};
    if (variation.norm) {
      problem.norm = Norm{.kind = *variation.norm};
    }
    cases_.push_back(
        {.name = case_name({label, scheme.name(), concat(sizes.m, "x", sizes.n, "x", sizes.k),
                            concat(variation.type)}),
         .problem = problem,
         .input = variation.input,
         .output = variation.output,
         .bias = variation.bias,
         .norm_bias = variation.norm == Norm::Kind::layer,
         .residual = variation.residual,
         .values = variation.values});
  }

  /// With few rows and with many, since different kernels serve them.
  void add_both(const std::string& label, const Scheme& scheme, const Variation& variation) {
    add(label, scheme, {3, 202, 576}, variation);
    add(label, scheme, {100, 202, 576}, variation);
  }

  [[nodiscard]] std::vector<MatmulCase> cases() const { return cases_; }

 private:
  std::vector<MatmulCase> cases_;
};

Scheme weight_only(DType element, std::int64_t group, DType scale_type) {
  return {.weights = Quantization{
              .element = element, .block = {.columns = group}, .scale_type = scale_type}};
}

void add_shapes(Table& table, const Scheme& scheme) {
  for (const std::int64_t m : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33, 64, 100, 129, 300}) {
    table.add("rows", scheme, {m, 150 + m % 7, 576}, {.bias = m % 2 == 1});
  }
  table.add("no_channels", scheme, {3, 0, 64}, {});
  for (const Sizes sizes : {Sizes{1, 1, 1},
                            {5, 1, 300},
                            {100, 1, 64},
                            {3, 70, 1},
                            {100, 70, 1},
                            {1, 33, 131},
                            {100, 257, 1001},
                            {8, 256, 1024},
                            {128, 256, 1024}}) {
    table.add("edges", scheme, sizes, {.bias = sizes.k > 1});
  }
  // Enough for a GPU to split K and to loop over tiles, and for a CPU to block every axis.
  for (const Sizes sizes : {Sizes{24, 1100, 4100},
                            {700, 4500, 320},
                            {3, 5000, 2200},
                            {130, 200, 8200},
                            {1, 40000, 136}}) {
    table.add("large", scheme, sizes,
              {.input = padded, .bias = true, .residual = Residual::in_place});
  }
}

void add_views(Table& table, const Scheme& scheme) {
  for (const std::int64_t m : {3, 100}) {
    table.add("padded", scheme, {m, 77, 203}, {.input = padded, .output = padded});
    table.add("unaligned", scheme, {m, 128, 256},
              {.input = unaligned, .output = unaligned, .residual = Residual::apart});
    table.add("reversed", scheme, {m, 77, 256}, {.input = reversed});
  }
  table.add_both("nan_row", scheme, {.values = Values::nan_row});
  table.add_both("huge_inputs", scheme, {.values = Values::huge_inputs});
}

void add_types(Table& table, const Scheme& scheme) {
  table.add_both("types", scheme, {.type = f32, .bias = true});
  table.add_both("types", scheme, {.type = f16, .bias = true});
  table.add_both("to_float32", scheme, {.output_type = f32});
  table.add("odd", scheme, {1, 67, 4099}, {.type = f32, .input = unaligned});
  table.add("odd", scheme, {33, 67, 1031}, {.type = f32, .input = padded});
}

/// The four products of a decoder block, and its head.
void add_fusions(Table& table, const Scheme& scheme) {
  using enum Norm::Kind;
  table.add_both("rms_norm", scheme, {.norm = rms});
  table.add_both("gated_silu", scheme,
                 {.norm = rms, .epilogue = {.activation = Activation::silu, .gated = true}});
  table.add_both("layer_norm_gelu_tanh", scheme,
                 {.type = f32,
                  .norm = layer,
                  .bias = true,
                  .epilogue = {.activation = Activation::gelu_tanh}});
  table.add_both("residual", scheme, {.residual = Residual::apart});
  table.add_both("head", scheme, {.output_type = f32, .gathered = true, .norm = rms});
  table.add("gather", scheme, {5, 70, 203}, {.input = padded, .gathered = true});
  table.add("odd_norm", scheme, {1, 70, 4099}, {.input = padded, .norm = layer});
  table.add(
      "long_gated", scheme, {2, 600, 4100},
      {.input = padded, .norm = rms, .epilogue = {.activation = Activation::silu, .gated = true}});
}

void add_activations(Table& table) {
  const Scheme scheme = Scheme::named("w8a16");
  table.add_both("relu", scheme, {.bias = true, .epilogue = {.activation = Activation::relu}});
  table.add_both("silu", scheme, {.type = f32, .epilogue = {.activation = Activation::silu}});
  table.add_both("gelu", scheme, {.type = f32, .epilogue = {.activation = Activation::gelu}});
  table.add_both("gated_identity", scheme, {.output = unaligned, .epilogue = {.gated = true}});
  table.add_both("gated_gelu_residual", scheme,
                 {.type = f16,
                  .output = padded,
                  .bias = true,
                  .epilogue = {.activation = Activation::gelu, .gated = true},
                  .residual = Residual::in_place});
  // Sums far into both tails, where a careless exponential overflows.
  for (const Activation activation : {Activation::silu, Activation::gelu, Activation::gelu_tanh}) {
    table.add(concat("saturated", static_cast<int>(activation)), scheme, {3, 202, 576},
              {.type = f32, .epilogue = {.activation = activation}, .values = Values::huge_inputs});
  }
}

void add_groups_and_scales(Table& table) {
  for (const std::int64_t group : std::array<std::int64_t, 5>{32, 64, 96, 256, Block::kWhole}) {
    table.add_both("groups", weight_only(i4, group, bf16), {});
  }
  for (const std::int64_t group : {32, 96, 128}) {
    table.add_both("groups", weight_only(i8, group, bf16), {});
  }
  table.add("group_beyond_k", weight_only(i4, 256, bf16), {3, 70, 100}, {});
  table.add("groups_across_splits", weight_only(i4, 96, bf16), {3, 300, 4104}, {});
  table.add("groups_across_splits", weight_only(i4, 256, bf16), {100, 300, 4104}, {});
  for (const DType scale_type : {f32, f16, bf16}) {
    for (const DType type : {f32, f16, bf16}) {
      table.add_both("scales", weight_only(i4, 128, scale_type), {.type = type});
    }
  }
  table.add_both("scales", weight_only(i8, Block::kWhole, f16), {});
  table.add_both("scales", weight_only(i8, 64, f32), {.type = f16});
  const Variation tiny = {.type = f16, .output_type = f32, .values = Values::tiny_weights};
  table.add_both("tiny_scales", weight_only(i4, 128, bf16), tiny);
  table.add_both("tiny_scales", weight_only(i8, 128, bf16), tiny);
  table.add_both("tiny_scales", weight_only(i8, Block::kWhole, f32), tiny);
}

void add_float_weights(Table& table) {
  for (const DType weight_type : {f32, f16, bf16}) {
    for (const DType type : {f32, f16, bf16}) {
      if (weight_type != type) {
        table.add_both(concat(weight_type, " weights"), {},
                       {.type = type, .weight_type = weight_type});
      }
    }
  }
  table.add_both("to_float16", {}, {.type = f32, .output_type = f16});
}

void add_quantized_inputs(Table& table) {
  for (const std::string_view name : {"w8a8-int8", "w8a8-fp8"}) {
    Scheme scheme = Scheme::named(name);
    table.add_both("prequantized", scheme, {.prequantized = true});
    table.add("prequantized", scheme, {17, 70, 203},
              {.type = f32, .prequantized = true, .input = padded});
    scheme.weights->scale_type = bf16;
    table.add_both("scales", scheme, {});
  }
  for (const std::int64_t m : {1, 20}) {
    table.add("largest_sum", Scheme::named("w8a8-int8"), {m, 5, 131071},
              {.type = f32, .prequantized = true, .input = padded, .values = Values::lowest_codes});
  }
}

std::vector<MatmulCase> make_cases() {
  Table table;
  for (const std::string_view name : Scheme::names()) {
    const Scheme scheme = Scheme::named(name);
    add_shapes(table, scheme);
    add_views(table, scheme);
    add_types(table, scheme);
    add_fusions(table, scheme);
  }
  add_activations(table);
  add_groups_and_scales(table);
  add_float_weights(table);
  add_quantized_inputs(table);
  return table.cases();
}

}  // namespace

const std::vector<MatmulCase>& matmul_cases() {
  static const std::vector<MatmulCase> cases = make_cases();
  return cases;
}

}  // namespace narrowgauge::test
