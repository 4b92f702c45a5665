#include "layers/adapter_weights.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "core/check.h"
#include "core/parallel.h"
#include "formats/numbers.h"
#include "formats/row_decoder.h"
#include "layers/parameters.h"
#include "layers/quantized_tensor.h"

namespace narrowgauge {
namespace {

/// With its tensors as dense fp32.
AdapterPart checked_part(const AdapterPart& part, const WeightSpec& weight,
                         const std::string& what) {
  const Shape& a = part.a.shape();
  const Shape& b = part.b.shape();
  require(a.size() == 2 && a[1] == weight.k, what, "a must have the shape [rank, ", weight.k,
          "], got ", a);
  require(b.size() == 2 && b[1] == a[0], what, "b must have the shape [outputs, ", a[0], "], got ",
          b);
  require(0 <= part.first_output && part.first_output <= weight.n - b[0], what,
          "the outputs must lie within the layer's ", weight.n, ", got ", b[0], " from ",
          part.first_output, " on");
  require(std::isfinite(part.scale), what, "the scale must be finite, got ", part.scale);

  AdapterPart checked = part;
  checked.a = host_floats(part.a, what + "a");
  checked.b = host_floats(part.b, what + "b");
  if (part.magnitudes) {
    checked.magnitudes = host_floats(*part.magnitudes, what + "the magnitudes", {b[0]});
  }
  return checked;
}

std::vector<AdapterPart> checked_parts(std::span<const AdapterPart> parts,
                                       const WeightSpec& weight) {
  require(!parts.empty(), "Adapter: needs at least one part, got none");
  std::vector<AdapterPart> checked;
  std::vector<bool> covered(weight.n);
  for (const AdapterPart& part : parts) {
    const std::string what = concat("Adapter: part ", checked.size(), ": ");
    checked.push_back(checked_part(part, weight, what));
    for (std::int64_t row = 0; row < rows_of(part.b); ++row) {
      const std::int64_t output = part.first_output + row;
      require(!covered[output], what, "parts must not overlap, got output ", output, " again");
      covered[output] = true;
    }
  }
  return checked;
}

/// Gives the rows of a packed weight as an input meets them, without dequantizing them all.
class BaseRows {
 public:
  explicit BaseRows(const Projection& base) : weight_(base.unpack()) {
    if (const std::optional<Quantization>& format = weight_.scheme().weights) {
      decoder_.emplace(*format, weight_.tensors());
    }
    if (const std::optional<Tensor>& multipliers = weight_.tensors().input_multipliers) {
      multipliers_ = load_row(*multipliers, 0);
    }
  }
  BaseRows(const BaseRows&) = delete;
  BaseRows& operator=(const BaseRows&) = delete;

  [[nodiscard]] std::vector<float> values(std::int64_t row) const {
    std::vector<float> values = decoder_ ? decoder_->values(row) : load_row(weight_.codes(), row);
    std::ranges::transform(multipliers_, values, values.begin(), std::multiplies());
    return values;
  }

 private:
  QuantizedWeight weight_;
  std::optional<RowDecoder> decoder_;
  /// Empty if there are none.
  std::vector<float> multipliers_;
};

/// The length of `row` + scale x (a row of B) x A.
double adapted_length(std::vector<float> row, const AdapterPart& part, std::int64_t b_row) {
  const std::int64_t rank = rows_of(part.a);
  const std::int64_t k = std::ssize(row);
  float* sums = row.data();
  for (std::int64_t index = 0; index < rank; ++index) {
    const float factor = part.scale * floats_in(part.b)[b_row * rank + index];
    const float* a_row = floats_in(part.a).subspan(index * k).data();
    for (std::int64_t column = 0; column < k; ++column) {
      sums[column] += factor * a_row[column];
    }
  }
  double squares = 0;
  for (const double value : row) {
    squares += value * value;
  }
  return std::sqrt(squares);
}

Tensor dora_gains(const Projection& base, std::span<const AdapterPart> parts) {
  const BaseRows base_rows(base);
  Tensor gains = filled(base.spec().n, 1);
  for (const AdapterPart& part : parts) {
    if (!part.magnitudes) {
      continue;
    }
    const Workload outputs = {.items = rows_of(part.b),
                              .item_cost = base.spec().k + part.a.elements()};
    parallel_for(outputs, [&](std::int64_t index) {
      const std::int64_t row = part.first_output + index;
      const double length = adapted_length(base_rows.values(row), part, index);
      // A row of zeros, such as padding, has no direction to lengthen.
      const double gain = length == 0 ? 0 : floats_in(*part.magnitudes)[index] / length;
      floats_in(gains)[row] = static_cast<float>(gain);
    });
  }
  return gains;
}

/// (1 - gains) ⊙ bias.
Tensor bias_correction(const Tensor& bias, const Tensor& gains) {
  Tensor correction = Tensor::allocate(DType::f32, bias.shape());
  std::ranges::transform(floats_in(gains), floats_in(bias), floats_in(correction).begin(),
                         [](float gain, float value) { return (1 - gain) * value; });
  return correction;
}

/// Gives a part the ranks from `first_rank` on. The gains must be known.
void place(const AdapterPart& part, std::int64_t first_rank, const AdapterWeights& weights) {
  std::ranges::copy(floats_in(part.a),
                    floats_in(weights.down).subspan(first_rank * columns_of(part.a)).begin());
  const std::int64_t rank = rows_of(part.a);
  for (std::int64_t index = 0; index < rows_of(part.b); ++index) {
    const std::int64_t row = part.first_output + index;
    const float factor = part.scale * (weights.gains ? floats_in(*weights.gains)[row] : 1);
    const std::span target =
        floats_in(weights.up).subspan(row * columns_of(weights.up) + first_rank);
    std::ranges::transform(floats_in(part.b).subspan(index * rank, rank), target.begin(),
                           [factor](float value) { return factor * value; });
  }
}

/// The parts have been checked.
AdapterWeights stacked(const WeightSpec& base, std::span<const AdapterPart> parts,
                       const std::optional<Tensor>& gains) {
  std::int64_t ranks = 0;
  for (const AdapterPart& part : parts) {
    ranks += rows_of(part.a);
  }
  AdapterWeights weights = {.down = zero_filled(DType::f32, {stacked_rank(ranks), base.k}),
                            .up = zero_filled(DType::f32, {base.n, stacked_rank(ranks)}),
                            .gains = gains};
  std::int64_t first_rank = 0;
  for (const AdapterPart& part : parts) {
    place(part, first_rank, weights);
    first_rank += rows_of(part.a);
  }
  return weights;
}

}  // namespace

AdapterWeights stack_parts(const Projection& base, std::span<const AdapterPart> parts) {
  if (std::ranges::none_of(parts,
                           [](const AdapterPart& part) { return part.magnitudes.has_value(); })) {
    return stack_lora(base.spec(), parts);
  }
  const std::vector<AdapterPart> checked = checked_parts(parts, base.spec());
  const Tensor gains = dora_gains(base, checked);
  check_finite(gains, "Adapter: each magnitude over the length of its row");
  AdapterWeights weights = stacked(base.spec(), checked, gains);
  if (const std::optional<Tensor> bias = base.host_bias()) {
    weights.bias = bias_correction(*bias, gains);
  }
  return weights;
}

AdapterWeights stack_lora(const WeightSpec& base, std::span<const AdapterPart> parts) {
  return stacked(base, checked_parts(parts, base), std::nullopt);
}

DType kept_type(std::span<const AdapterPart> parts, Device device) {
  // The host widens every weight to fp32 anyway, but tensor cores want both operands alike.
  const DType first = parts.front().a.dtype();
  const bool all_alike = std::ranges::all_of(parts, [first](const AdapterPart& part) {
    return part.a.dtype() == first && part.b.dtype() == first;
  });
  return all_alike && !device.is_host() ? first : DType::f32;
}

QuantizedWeight kept_matrix(const Tensor& values, DType dtype) {
  const Tensor rounded = convert(values, dtype);
  check_finite(rounded, concat("Adapter: as ", dtype, ", a and the scaled b"));
  return {Scheme{}, {.codes = rounded}};
}

}  // namespace narrowgauge
