#include <bit>
#include <numeric>

#include "checkpoint/writers/checkpoint_writer.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kLeastGroup = 32;

/// Other engines' kernels take only powers of two.
std::int64_t dividing_group(std::int64_t wanted, std::int64_t inputs) {
  const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(wanted)));
  const std::int64_t group = std::gcd(power, inputs);
  return group >= kLeastGroup ? group : Block::kWhole;
}

Scheme with_even_groups(Scheme scheme, std::int64_t inputs) {
  Quantization& weights = scheme.weights.value();
  const auto is_uneven = [inputs](const Quantization& format) {
    const bool is_free = is_float(format.scale_type) || format.scale_type == DType::u8;
    return is_free && format.block.columns != Block::kWhole && inputs % format.block.columns != 0;
  };
  if (scheme.activations && is_uneven(*scheme.activations)) {
    scheme.activations->block = kPerRow;
    weights.block = kPerRow;
  }
  if (is_uneven(weights) && weights.block.rows != 1) {
    weights.block = kPerRow;
  }
  if (is_uneven(weights)) {
    return scheme.with_group_size(dividing_group(weights.block.columns, inputs));
  }
  return scheme;
}

}  // namespace

StorableScheme storable_scheme(const Scheme& wanted, const Widths& inputs, DType model_type) {
  if (!wanted.weights) {
    return {.scheme = wanted};
  }
  require(inputs.size() == 1 || inputs.size() == 2,
          "storable_scheme: modules must have one or two widths, got ", inputs.size());
  const std::int64_t least = *inputs.begin();
  const std::int64_t most = *inputs.rbegin();
  Scheme scheme = with_even_groups(wanted, std::gcd(least, most));
  if (Quantization& weights = scheme.weights.value(); is_float(weights.scale_type)) {
    // transformers rounds wider scales to that, and may decode weights to the type of narrower
    // ones.
    weights.scale_type = model_type;
    weights.outer_block.reset();
  }
  if (scheme.activations && scheme.activations->scale_type == DType::e8m0) {
    scheme.activations->scale_rule = ScaleRule::rounded;
  }
  if (scheme.weights.value().block == wanted.weights->block) {
    return {.scheme = scheme};
  }
  return {.scheme = scheme,
          .warning = concat("other engines need whole groups, so modules of ", least,
                            least == most ? "" : concat(" and ", most), " inputs get ",
                            scheme.name(), " in place of ", wanted.name())};
}

}  // namespace narrowgauge
