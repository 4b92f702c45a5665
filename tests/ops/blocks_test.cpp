#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "ops/prologue_data.h"
#include "ops/scale_layouts.h"
#include "support/expect.h"
#include "support/quantizations.h"

namespace narrowgauge::test {
namespace {

using enum DType;
using enum ScaleLayout;

/// A format, and the type of its values.
struct Variant {
  std::string label;
  Quantization quantization;
  DType values = bf16;
  ScaleLayout layout = row_major;
  Scaling scaling = Scaling::computed;
  bool power_of_two_scales = false;
};

std::vector<Variant> quantized_variants() {
  using enum Scaling;
  const auto per = [](const Block& block, DType element) {
    return Quantization{.element = element, .block = block};
  };
  return {
      {.label = "int8_tensor", .quantization = kInt8Tensor, .scaling = multiplier},
      {.label = "e5m2_tensor", .quantization = per(kPerTensor, e5m2), .scaling = divisor},
      {.label = "int8_index",
       .quantization = per(kEachIndex, i8),
       .values = f32,
       .scaling = divisor},
      {.label = "int4_index",
       .quantization = per(kEachIndex, i4),
       .values = f16,
       .scaling = multiplier},
      {.label = "fp8_whole_axis", .quantization = kFp8Tokens},
      {.label = "fp8_128_powers", .quantization = kFp8Groups, .power_of_two_scales = true},
      {.label = "int4_64", .quantization = in_blocks(i4, 64, f16), .values = f32},
      {.label = "int8_5", .quantization = in_blocks(i8, 5, bf16), .values = f16},
      {.label = "e2m1_3", .quantization = in_blocks(e2m1, 3, e4m3)},
      {.label = "mxfp8", .quantization = mx(e4m3), .values = f32},
      {.label = "mxint8_floor", .quantization = mx(i8, ScaleRule::floor)},
      {.label = "mxfp8_8x4", .quantization = mx(e4m3), .layout = swizzled_8x4},
      {.label = "mxfp4_128x4",
       .quantization = mx(e2m1, ScaleRule::rounded),
       .layout = swizzled_128x4},
      {.label = "nvfp4_measured", .quantization = nvfp4(kPerTensor), .scaling = measured},
      {.label = "e5m2_two_levels",
       .quantization = under(kPerTensor, in_blocks(e5m2, 48, e8m0)),
       .values = f32,
       .scaling = divisor},
  };
}

std::vector<Variant> dequantized_variants() {
  std::vector<Variant> variants = quantized_variants();
  variants.push_back({.label = "int8_token_zeros", .quantization = with_zeros(kInt8Tokens)});
  variants.push_back({.label = "int8_tensor_zeros", .quantization = with_zeros(kInt8Tensor)});
  variants.push_back(
      {.label = "nvfp4_tokens", .quantization = nvfp4({}), .layout = swizzled_128x4});
  return variants;
}

/// Calls `add(name, view, spacing)` for each shape that a variant allows.
template <class Add>
void for_each_view(const Variant& variant, const Add& add) {
  const auto add_shape = [&](const Shape& shape, Spacing spacing) {
    const bool splits_bytes = bit_width(variant.quantization.element) == 4 && shape[2] % 2 == 1;
    if (shape[2] != 1 && (splits_bytes || variant.layout != row_major)) {
      return;
    }
    const BlockView view = {.outer = shape[0],
                            .axis = shape[1],
                            .inner = shape[2],
                            .values = variant.values,
                            .quantization = variant.quantization,
                            .scale_layout = variant.layout};
    add(case_name({variant.label, concat(shape)}), view, spacing);
  };
  for (const Shape& shape : {Shape{0, 64, 1},
                             {1, 1, 1},
                             {129, 576, 1},
                             {2, 70001, 1},
                             {1, 200, 1030},
                             {3, 37, 5},
                             {40, 3, 2}}) {
    add_shape(shape, Spacing::dense);
  }
  add_shape({17, 203, 1}, Spacing::padded);
  add_shape({7, 256, 1}, Spacing::unaligned);
  add_shape({7, 100, 6}, Spacing::unaligned);
}

std::vector<QuantizeCase> make_quantize_cases() {
  std::vector<QuantizeCase> cases;
  for (const Variant& variant : quantized_variants()) {
    for_each_view(variant, [&](const std::string& name, const BlockView& view, Spacing spacing) {
      cases.push_back({.name = name,
                       .problem = {.view = view,
                                   .scaling = variant.scaling,
                                   .power_of_two_scales = variant.power_of_two_scales},
                       .spacing = spacing});
    });
  }
  return cases;
}

std::vector<DequantizeCase> make_dequantize_cases() {
  std::vector<DequantizeCase> cases;
  for (const Variant& variant : dequantized_variants()) {
    for_each_view(variant, [&](const std::string& name, const BlockView& view, Spacing spacing) {
      const bool unscaled = view.shares_scales() && spacing == Spacing::padded;
      cases.push_back({.name = name, .problem = view, .spacing = spacing, .unscaled = unscaled});
    });
  }
  return cases;
}

Shape matrix_shape(const BlockView& view) {
  return {view.outer, view.axis * view.inner};
}

std::int64_t scale_count(const BlockView& view) {
  if (view.empty()) {
    return 0;
  }
  const ScaleMatrix blocks = {
      .layout = view.scale_layout, .rows = view.outer, .columns = view.blocks() * view.inner};
  return view.shares_scales() ? view.blocks() : blocks.size();
}

/// Both operations are defined to the bit.
template <class Data>
class ExactTrial : public Trial {
 public:
  explicit ExactTrial(const typename Data::Case& entry) : data_(entry) {
    Rig rig(Device::reference());
    expected_ = data_.run(rig);
  }

  [[nodiscard]] Outputs run(Rig& rig) const override { return data_.run(rig); }

  void check(const Outputs& outputs, Device /*device*/) const override {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(all_equal(outputs[i], expected_[i])) << "output " << i;
    }
  }

 private:
  Data data_;
  Outputs expected_;
};

/// With enough rows, the first are zeros, tiny, huge, and ordinary but for a NaN and an infinity.
Tensor values_for(const BlockView& view) {
  const std::int64_t width = view.axis * view.inner;
  std::vector<float> values = Random(1).activations(view.outer, width);
  if (view.outer >= 7) {
    const float extreme = view.values == f16 ? 0x1p11F : 0x1p110F;
    for (std::int64_t column = 0; column < width; ++column) {
      values[column] = 0;
      values[width + column] /= extreme * 0x1p11F;
      values[2 * width + column] *= extreme;
    }
    values[3 * width] = std::numeric_limits<float>::quiet_NaN();
    values[5 * width - 1] = std::numeric_limits<float>::infinity();
  }
  return tensor_of(view.values, matrix_shape(view), values);
}

class QuantizeData {
 public:
  using Case = QuantizeCase;

  explicit QuantizeData(const Case& entry) : case_(entry), values_(values_for(entry.problem.view)) {
    const BlockView& view = entry.problem.view;
    Random random(2);
    given_.resize(view.shares_scales() ? view.blocks() : 1);
    std::ranges::generate(given_, [&] {
      return given_for(view.quantization, entry.problem.scaling) * random.uniform(0.5F, 2);
    });
  }

  [[nodiscard]] Outputs run(Rig& rig) const {
    const BlockView& view = case_.problem.view;
    const Quantization& format = view.quantization;
    const Placed codes = rig.output(format.element, matrix_shape(view), case_.spacing);
    const Placed scales = rig.output(format.scale_type, {scale_count(view), 1});
    const Placed outer = rig.output(f32, {format.outer_block && !view.empty() ? 1 : 0, 1});
    const Given given = case_.spacing == Spacing::padded ? Given{.value = given_[0]}
                                                         : Given{.pointer = rig.input(given_)};
    rig.run<BlockQuantize>(case_.problem, {.values = rig.input(values_, case_.spacing),
                                           .given = given,
                                           .codes = codes.matrix,
                                           .scales = scales.matrix.data,
                                           .outer_scale = outer.matrix.row<float>(0)});
    return {Rig::read(codes), Rig::read(scales), Rig::read(outer)};
  }

 private:
  const Case& case_;
  Tensor values_;
  std::vector<float> given_;
};

/// One-byte scales take every value that they can.
Tensor random_scales(const BlockView& view) {
  const DType type = view.quantization.scale_type;
  const Shape shape = {1, scale_count(view)};
  return is_float(type) ? Random(3).tensor(type, shape, 0.1F) : Random(3).codes(type, shape);
}

class DequantizeData {
 public:
  using Case = DequantizeCase;

  explicit DequantizeData(const Case& entry)
      : case_(entry),
        codes_(Random(1).codes(entry.problem.quantization.element, matrix_shape(entry.problem))),
        scales_(random_scales(entry.problem)),
        zeros_(Random(4).indices(scales_.elements(), 200)),
        outer_scales_(Random(5).bells(entry.problem.outer, 0.01F)) {}

  [[nodiscard]] Outputs run(Rig& rig) const {
    const BlockView& view = case_.problem;
    const Quantization& format = view.quantization;
    const Placed values = rig.output(view.values, matrix_shape(view), case_.spacing);
    rig.run<BlockDequantize>(
        view, {.codes = rig.input(codes_, case_.spacing),
               .scales = case_.unscaled ? nullptr : rig.input(scales_).data,
               .zeros = format.zero_points != ZeroPoints::none ? rig.input(zeros_) : nullptr,
               .outer_scales = format.outer_block ? rig.input(outer_scales_) : nullptr,
               .values = values.matrix});
    return {Rig::read(values)};
  }

 private:
  const Case& case_;
  Tensor codes_;
  Tensor scales_;
  std::vector<std::int32_t> zeros_;
  std::vector<float> outer_scales_;
};

[[maybe_unused]] const bool kQuantizeRegistered =
    register_table<ExactTrial<QuantizeData>>("QuantizeCases", quantize_cases());
[[maybe_unused]] const bool kDequantizeRegistered =
    register_table<ExactTrial<DequantizeData>>("DequantizeCases", dequantize_cases());

}  // namespace

const std::vector<QuantizeCase>& quantize_cases() {
  static const std::vector<QuantizeCase> cases = make_quantize_cases();
  return cases;
}

const std::vector<DequantizeCase>& dequantize_cases() {
  static const std::vector<DequantizeCase> cases = make_dequantize_cases();
  return cases;
}

}  // namespace narrowgauge::test
