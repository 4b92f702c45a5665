#include "layers/packed_weights.h"

#include <algorithm>
#include <vector>

#include "formats/numbers.h"
#include "formats/selection.h"
#include "layers/context_impl.h"
#include "layers/parameters.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kExpertAlignment = 256;

/// Under `Math::fast`, MX activations become e4m3 per token, which FP8 tensor cores take.
Scheme scheme_under(Math math, Scheme scheme) {
  const auto is_mx = [](const std::optional<Quantization>& side) {
    return side && side->scale_type == DType::e8m0;
  };
  if (math == Math::fast && is_mx(scheme.weights) && is_mx(scheme.activations)) {
    scheme.activations = Quantization{.element = DType::e4m3};
  }
  return scheme;
}

/// The canonical form of a weight that runs under `scheme`. Restoring it gives its own back.
CanonicalWeight canonical_under(const QuantizedWeight& weight, const Scheme& scheme) {
  CanonicalWeight result =
      canonical(weight.scheme() == scheme ? weight : QuantizedWeight(scheme, weight.tensors()));
  result.remainder.spec.scheme = weight.scheme();
  return result;
}

void pack_in_bands(const Tensor& floats, const WeightLayout& layout, std::span<std::byte> packed,
                   const ReleaseRows& release) {
  constexpr std::int64_t kBandElements = std::int64_t{1} << 24;
  const std::int64_t rows = rows_of(floats);
  const std::int64_t step =
      round_up(ceil_div(kBandElements, columns_of(floats)), layout.panel_rows());
  for (std::int64_t first = 0; first < rows; first += step) {
    const QuantizedWeight band({}, {.codes = floats.slice(0, first, std::min(first + step, rows))});
    const std::int64_t bytes = layout.packed_bytes(spec_of(band));
    layout.pack(band, packed.first(bytes));
    packed = packed.subspan(bytes);
    release(band.codes());
  }
}

std::int64_t packed_bytes(const QuantizedWeight& weight, Device device) {
  return backend_of(device.kind).layout.packed_bytes(spec_of(weight));
}

/// Complete on return.
void copy_bytes(std::span<const std::byte> source, const Tensor& destination) {
  if (!source.empty()) {
    Runtime& runtime = runtime_of(destination.device());
    runtime.copy(source, static_cast<std::byte*>(destination.data()), nullptr);
    runtime.synchronize(nullptr);
  }
}

/// Fills the start of `place`, which is on any device.
void pack(const QuantizedWeight& weight, const Tensor& place, const ReleaseRows& release = {}) {
  const WeightLayout& layout = backend_of(place.device().kind).layout;
  const std::int64_t bytes = packed_bytes(weight, place.device());
  if (!place.device().is_host()) {
    const Tensor staged = Tensor::allocate(DType::u8, {bytes});
    layout.pack(weight, bytes_in(staged));
    copy_bytes(bytes_in(staged), place);
  } else if (release && !weight.scheme().weights && layout.panel_rows() > 0) {
    pack_in_bands(weight.codes(), layout, bytes_in(place).first(bytes), release);
  } else {
    layout.pack(weight, bytes_in(place).first(bytes));
  }
}

std::optional<Tensor> upload_any(const std::optional<Tensor>& tensor, Device device) {
  return tensor ? std::optional(upload(*tensor, device)) : std::nullopt;
}

/// In fp32, and in the order of the packed weight's columns.
std::optional<Tensor> ordered_multipliers(const WeightRemainder& remainder) {
  if (!remainder.input_multipliers) {
    return std::nullopt;
  }
  const Tensor original = convert(*remainder.input_multipliers, DType::f32);
  return remainder.column_order ? take_columns(original, indices_in(*remainder.column_order))
                                : original;
}

/// A dense host vector for each expert that has one.
class ExpertVectors {
 public:
  void add(const std::optional<Tensor>& vector) { vectors_.push_back(vector); }

  [[nodiscard]] bool differ() const {
    const std::optional<Tensor>& first = vectors_.front();
    return std::ranges::any_of(vectors_, [&first](const std::optional<Tensor>& other) {
      return first && other ? !std::ranges::equal(bytes_in(*first), bytes_in(*other))
                            : first.has_value() != other.has_value();
    });
  }

  /// `[experts, stride]` on a device, unless no expert has a vector. `neutral` stands in for those
  /// that are missing.
  [[nodiscard]] std::optional<Tensor> stacked(const Tensor& neutral, std::int64_t stride,
                                              Device device) const {
    if (!vectors_.front() && !differ()) {
      return std::nullopt;
    }
    const Tensor table = zero_filled(neutral.dtype(), {std::ssize(vectors_), stride});
    const Matrix rows = as_matrix(table, "experts");
    for (std::int64_t expert = 0; expert < std::ssize(vectors_); ++expert) {
      std::ranges::copy(bytes_in(vectors_[expert].value_or(neutral)), rows.row(expert));
    }
    return upload(table, device);
  }

  /// With copies of the first expert's vector on both sides.
  [[nodiscard]] ExpertVectors padded(std::int64_t before, std::int64_t after) const {
    ExpertVectors all = *this;
    all.vectors_.insert(all.vectors_.begin(), before, vectors_.front());
    all.vectors_.insert(all.vectors_.end(), after, vectors_.front());
    return all;
  }

  [[nodiscard]] std::optional<Tensor> first(Device device) const {
    return upload_any(vectors_.front(), device);
  }

 private:
  std::vector<std::optional<Tensor>> vectors_;
};

/// Packs experts into their places as they come, and keeps their small tensors until the end.
class Stacker {
 public:
  Stacker(const CanonicalWeight& first, const PackedWeights::Stack& stack, Device device)
      : weights_{.remainder = first.remainder,
                 .spec = first.spec(),
                 .packed = allocate_on(device, DType::u8,
                                       {stack.experts, round_up(packed_bytes(first.weight, device),
                                                                kExpertAlignment)},
                                       stack.allocator)} {}

  /// Whether the expert is enough like the others.
  [[nodiscard]] bool add(const CanonicalWeight& expert, const std::optional<Tensor>& bias) {
    // Wide scales are a property of the values, on which no layout depends.
    WeightSpec spec = expert.spec();
    spec.has_wide_scales = spec.has_wide_scales && weights_.spec.has_wide_scales;
    weights_.spec.has_wide_scales = spec.has_wide_scales;
    if (spec != weights_.spec || !is_calibrated_alike(expert.remainder)) {
      return false;
    }
    pack(expert.weight, place(count_));
    add_vectors(expert.remainder, bias);
    return true;
  }

  void repeat_first(const std::optional<Tensor>& bias) {
    copy_bytes(bytes_in(place(0)), place(count_));
    add_vectors(weights_.remainder, bias);
  }

  /// Empty if the experts need prologues of their own, and those cannot be told apart by row.
  [[nodiscard]] std::optional<PackedWeights> finish(const PackedWeights::Stack& stack) const {
    PackedWeights weights = weights_;
    const Device device = weights.packed.device();
    const std::int64_t n = weights.spec.n;
    const std::int64_t k = weights.spec.k;
    weights.bias = biases_.stacked(zero_filled(DType::f32, {n}), n, device);
    weights.weight_sums = sums_.stacked(zero_filled(DType::i32, {n}), n, device);
    weights.channel_offsets = offsets_.stacked(zero_filled(DType::f32, {n}), n, device);

    weights.prologue_by_expert = orders_.differ() || multipliers_.differ() || scales_.differ();
    if (!weights.prologue_by_expert) {
      weights.column_order = orders_.first(device);
      weights.multipliers = multipliers_.first(device);
      return weights;
    }
    if (has_static_scale(weights.remainder) && has_token_zeros()) {
      return std::nullopt;
    }
    const std::int64_t stride = stacked_columns(k);
    const auto of_all = [&stack](const ExpertVectors& own) {
      return own.padded(stack.foreign_before, stack.foreign_after);
    };
    weights.column_order =
        of_all(orders_).stacked(index_tensor(index_range(0, k, k)), stride, device);
    weights.multipliers = of_all(multipliers_).stacked(filled(k, 1), stride, device);
    weights.input_scales = of_all(scales_).stacked(filled(1, 1), 1, device);
    return weights;
  }

 private:
  [[nodiscard]] Tensor place(std::int64_t expert) const {
    return weights_.packed.slice(0, expert, expert + 1);
  }

  [[nodiscard]] bool has_static_scale(const WeightRemainder& expert) const {
    return weights_.spec.scheme.activations && expert.input_scale;
  }

  [[nodiscard]] bool has_token_zeros() const {
    return weights_.spec.scheme.activations.value().zero_points != ZeroPoints::none;
  }

  [[nodiscard]] bool is_calibrated_alike(const WeightRemainder& expert) const {
    const WeightRemainder& first = weights_.remainder;
    return has_static_scale(expert) == has_static_scale(first) &&
           (!has_static_scale(first) || expert.input_zero_point == first.input_zero_point);
  }

  void add_vectors(const WeightRemainder& expert, const std::optional<Tensor>& bias) {
    biases_.add(bias ? std::optional(convert(*bias, DType::f32)) : std::nullopt);
    sums_.add(expert.weight_sums);
    offsets_.add(expert.channel_offsets);
    orders_.add(expert.column_order);
    multipliers_.add(ordered_multipliers(expert));
    scales_.add(has_static_scale(expert) ? std::optional(filled(1, expert.input_scale.value()))
                                         : std::nullopt);
    ++count_;
  }

  PackedWeights weights_;
  std::int64_t count_ = 0;
  ExpertVectors biases_;
  ExpertVectors sums_;
  ExpertVectors offsets_;
  ExpertVectors orders_;
  ExpertVectors multipliers_;
  ExpertVectors scales_;
};

}  // namespace

WeightSpec packed_spec(const WeightSpec& spec, Math math) {
  WeightSpec changed = spec;
  changed.scheme = scheme_under(math, spec.scheme);
  return canonical(changed);
}

PackedWeights PackedWeights::single(const Single& single, Device device) {
  const ExpertWeight& given = single.given;
  const CanonicalWeight weight =
      canonical_under(given.weight, scheme_under(single.math, given.weight.scheme()));
  const WeightRemainder& remainder = weight.remainder;
  const Tensor packed =
      allocate_on(device, DType::u8, {1, packed_bytes(weight.weight, device)}, single.allocator);
  pack(weight.weight, packed, single.release);
  return {.remainder = remainder,
          .spec = weight.spec(),
          .packed = packed,
          .bias = upload_vector(given.bias, "Linear: the bias", remainder.spec.n, device),
          .weight_sums = upload_any(remainder.weight_sums, device),
          .channel_offsets = upload_any(remainder.channel_offsets, device),
          .column_order = upload_any(remainder.column_order, device),
          .multipliers = upload_any(ordered_multipliers(remainder), device)};
}

std::optional<PackedWeights> PackedWeights::stack(const Stack& stack, Device device) {
  std::optional<Stacker> stacker;
  std::optional<Tensor> bias;
  for (std::int64_t expert = 0; expert < stack.experts; ++expert) {
    if (stacker && stack.repeats_first) {
      stacker->repeat_first(bias);
      continue;
    }
    const std::optional<ExpertWeight> given = stack.read(expert);
    if (!given) {
      return std::nullopt;
    }
    const Scheme scheme = expert_scheme(scheme_under(stack.math, given->weight.scheme()));
    const CanonicalWeight weight = canonical_under(given->weight, scheme);
    if (!stacker) {
      stacker.emplace(weight, stack, device);
    }
    bias = given->bias;
    if (!stacker->add(weight, bias)) {
      return std::nullopt;
    }
  }
  return stacker.value().finish(stack);
}

}  // namespace narrowgauge
