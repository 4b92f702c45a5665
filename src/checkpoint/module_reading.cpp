#include "checkpoint/module_reading.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "core/check.h"
#include "core/matrix.h"
#include "formats/blocks.h"
#include "formats/limits.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

/// Kernels take groups of multiples of this many inputs.
constexpr std::int64_t kGroupStep = 32;

Shape squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

Indices neighbouring_groups(std::int64_t inputs, std::int64_t group_size) {
  Indices groups(inputs);
  for (std::int64_t input = 0; input < inputs; ++input) {
    groups[input] = block_index(input, group_size);
  }
  return groups;
}

/// A row of fp32 multipliers.
std::vector<float> load_factors(const StoredTensor& stored, std::int64_t count, ScaleSense sense) {
  std::vector<float> factors = load_row(load_finite(stored, {1, count}), 0);
  if (sense == ScaleSense::divides) {
    for (float& factor : factors) {
      require<CheckpointError>(std::isfinite(1 / factor), locate(stored),
                               " is a divisor, but holds ", factor);
      factor = 1 / factor;
    }
  }
  return factors;
}

}  // namespace

ModuleReading::ModuleReading(const TensorFiles& files, WeightRequest request)
    : files_(files), request_(std::move(request)) {
  if (request_.place) {
    weight_.stack_parts = stack_parts_ = std::make_shared<std::map<std::string, StoredTensor>>();
  }
}

bool ModuleReading::has(std::string_view suffix) const {
  return files_.contains(request_.tensor(suffix));
}

const StoredTensor& ModuleReading::peek(std::string_view suffix) const {
  const StoredTensor& stored = files_.at(request_.tensor(suffix));
  if (!request_.place) {
    return stored;
  }
  return stack_parts_->emplace(stored.name, part_of(stored, *request_.place)).first->second;
}

const StoredTensor& ModuleReading::take_typed(const StoredTensor& stored, Types types) {
  if (std::ranges::count(types, stored.dtype) == 0) {
    throw CheckpointError(concat(locate(stored), " is ", stored.type_name,
                                 ", but the quantization config implies ",
                                 types.size() > 1 ? "one of " : "", comma_separated(types)));
  }
  weight_.tensors.push_back(stored.name);
  return stored;
}

const StoredTensor& ModuleReading::take(std::string_view suffix, Types types, const Shape& shape) {
  return take(peek(suffix), types, shape);
}

const StoredTensor& ModuleReading::take(const StoredTensor& stored, Types types,
                                        const Shape& shape) {
  take_typed(stored, types);
  if (squeezed(stored.shape) != squeezed(shape)) {
    const std::string codes =
        codes_ ? concat(" for \"", codes_->name, "\" of shape ", codes_->shape) : "";
    throw CheckpointError(concat(locate(stored), " has shape ", stored.shape,
                                 ", but the quantization config implies ", shape, codes));
  }
  return stored;
}

const StoredTensor& ModuleReading::take_any(std::string_view suffix, Types types,
                                            std::size_t axes) {
  const StoredTensor& stored = take_typed(peek(suffix), types);
  const auto is_sane = [](std::int64_t extent) { return 1 <= extent && extent <= kMaxExtent; };
  if (stored.shape.size() != axes || !std::ranges::all_of(stored.shape, is_sane)) {
    throw CheckpointError(concat(locate(stored), " must have ", axes,
                                 " axes of 1 to 2^30 elements, but has shape ", stored.shape));
  }
  return stored;
}

void ModuleReading::skip(std::string_view suffix) {
  if (has(suffix)) {
    weight_.tensors.push_back(peek(suffix).name);
  }
}

void ModuleReading::set_codes(const StoredTensor& stored, const Shape& extents,
                              const Quantization& format, Unpack unpack, TableOrder order) {
  weight_.location = locate(stored);
  if (request_.shape && extents != *request_.shape) {
    throw CheckpointError(concat(weight_.location, " of shape ", stored.shape, " holds a weight ",
                                 extents, ", but config.json implies ", *request_.shape));
  }
  require<CheckpointError>(
      std::ranges::min(extents) >= 1 && std::ranges::max(extents) <= kMaxExtent, weight_.location,
      " holds a weight ", extents, ", but each extent must be 1 to 2^30");
  codes_ = &stored;
  note_channels(stored, order);
  weight_.spec = {
      .scheme = {.weights = format}, .element = format.element, .n = extents[0], .k = extents[1]};
  weight_.codes = [&stored] { return stored.load(); };
  weight_.unpack = std::move(unpack);
  weight_.file = stored.file;
}

void ModuleReading::take_plain_codes(std::string_view suffix, const Quantization& format) {
  const DType element = format.element;
  const std::int64_t per_byte = 8 / bit_width(element);
  const StoredTensor& stored = take_any(suffix, {per_byte == 1 ? element : DType::u8});
  const Shape extents = {stored.shape[0], stored.shape[1] * per_byte};
  set_codes(stored, extents, format, [=](const Tensor& bytes, const WeightPart& part) {
    return part_of(reshaped(bytes, extents, element), part);
  });
}

void ModuleReading::take_scales(std::string_view suffix, TableOrder order) {
  const bool transposed = order == TableOrder::groups_first;
  Shape shape = blocks();
  if (transposed) {
    std::swap(shape[0], shape[1]);
  }
  // ModelOpt may store a table flat.
  const Shape flat = {shape[0] * shape[1]};
  const Shape& expected = peek(suffix).shape == flat ? flat : shape;

  DType& type = format().scale_type;
  const StoredTensor* stored = nullptr;
  if (is_float(type)) {
    stored = &take(suffix, kFloatTypes, expected);
    type = stored->dtype.value();
  } else {
    stored = type == DType::e8m0 ? &take(suffix, {DType::u8, DType::e8m0}, expected)
                                 : &take(suffix, {type}, expected);
  }
  note_channels(*stored, order);
  set_scales([=] {
    const Tensor scales = load_finite(*stored, shape, type);
    return transposed ? scales.transposed() : scales;
  });
}

void ModuleReading::set_scales(LazyTensor scales) {
  weight_.scales = std::move(scales);
}

void ModuleReading::set_zeros(LazyTensor zeros, ZeroPoints kind) {
  format().zero_points = kind;
  weight_.zeros = std::move(zeros);
}

void ModuleReading::take_outer_scales(std::string_view suffix, ScaleSense sense) {
  const Shape shape = blocks_of(format().outer_block.value(), n(), k());
  const StoredTensor& stored = take(suffix, kFloatTypes, shape);
  note_channels(stored);
  if (sense == ScaleSense::divides) {
    weight_.outer_divisor = load_factors(stored, shape[0], ScaleSense::multiplies).front();
  }
  weight_.outer_scales = [&stored, shape, sense] {
    const std::vector<float> factors = load_factors(stored, shape[0], sense);
    return convert(Tensor::view(factors.data(), DType::f32, shape), DType::f32);
  };
}

void ModuleReading::take_groups(std::string_view suffix) {
  const StoredTensor& stored = take(suffix, {DType::i32, DType::i64}, {k()});
  Indices groups = load_integers(stored);

  const std::int64_t count = blocks()[1];
  const auto bad = std::ranges::find_if(
      groups, [count](std::int64_t group) { return group < 0 || group >= count; });
  if (bad != groups.end()) {
    throw CheckpointError(concat(locate(stored), " must hold groups from 0 to ", count - 1,
                                 ", but holds ", *bad, " at element ", bad - groups.begin()));
  }
  if (groups != neighbouring_groups(k(), format().block.columns)) {
    weight_.input.groups = std::move(groups);
  }
}

void ModuleReading::take_multipliers(const StoredTensor& stored, ScaleSense sense) {
  weight_.input.multipliers = load_factors(take(stored, kFloatTypes, {k()}), k(), sense);
}

void ModuleReading::note_channels(const StoredTensor& stored, TableOrder order) {
  const int axes = static_cast<int>(stored.shape.size());
  const int axis = order == TableOrder::channels_first ? 0 : axes - 1;
  if (axes > 0 && stored.shape[axis] > 1) {
    channel_axes_[stored.name] = axis;
  }
}

std::optional<int> ModuleReading::channel_axis(const StoredTensor& stored) const {
  const auto found = channel_axes_.find(stored.name);
  return found == channel_axes_.end() ? std::nullopt : std::optional(found->second);
}

void ModuleReading::set_activations(const std::optional<Quantization>& format,
                                    const ScaleLimits& limits) {
  if (!request_.weight_only) {
    weight_.spec.scheme.activations = format;
    weight_.input.limits = limits;
  }
}

void ModuleReading::take_input_scale(std::string_view suffix, ScaleSense sense) {
  if (request_.weight_only) {
    skip(suffix);
    return;
  }
  require<CheckpointError>(has(suffix), files_.locate(request_.tensor(suffix)),
                           " is missing; only a weight-only load can do without it");
  const StoredTensor& stored = take(suffix, kFloatTypes, {});
  const float scale = load_factors(stored, 1, sense).front();
  require<CheckpointError>(scale > 0, locate(stored), " must be positive, but stands for ", scale);
  weight_.input.scale = scale;
}

void ModuleReading::take_input_zero_point(std::string_view suffix) {
  if (request_.weight_only) {
    skip(suffix);
    return;
  }
  const Tensor zero = take(suffix, {DType::i8}, {}).load();
  weight_.input.zero_point = static_cast<std::int32_t>(load_row(reshaped(zero, {1}), 0).front());
}

void ModuleReading::warn(std::string warning) {
  weight_.warnings.push_back(std::move(warning));
}

void ModuleReading::leave_activations(std::string_view reason) {
  if (!request_.weight_only) {
    warn(concat("activations that the checkpoint quantizes stay unquantized: ", reason));
  }
  weight_.spec.scheme.activations.reset();
  weight_.input.scale.reset();
  weight_.input.zero_point = 0;
  weight_.input.limits = {};
}

/// Groups of a size that kernels lack are listed input by input, as under act-order, and padded.
void ModuleReading::settle_groups() {
  Block& block = format().block;
  if (block.rows == 1 && block.columns >= k() && is_float(format().scale_type)) {
    block.columns = Block::kWhole;
  }
  const bool is_nvfp4 = block.columns == 16 && format().scale_type == DType::e4m3;
  if (block.columns % kGroupStep == 0 || is_nvfp4) {
    return;
  }
  if (weight_.input.groups.empty()) {
    weight_.input.groups = neighbouring_groups(k(), block.columns);
  }
  const std::int64_t padded = round_up(block.columns, kGroupStep);
  warn(concat("groups of ", block.columns, " inputs are padded to ", padded,
              ", which is exact but costs memory and time"));
  block.columns = padded;
}

void ModuleReading::settle_activations() {
  const std::optional<Quantization>& activations = weight_.spec.scheme.activations;
  if (activations && activations->block.columns != Block::kWhole && !weight_.input.groups.empty()) {
    leave_activations("their groups differ from those of the weights");
  }
  try {
    validate(weight_.spec);
  } catch (const InvalidArgument& refusal) {
    leave_activations(refusal.what());
  }
}

StoredWeight ModuleReading::finish() {
  settle_groups();
  WeightSpec weight_only = weight_.spec;
  weight_only.scheme.activations.reset();
  try {
    validate(weight_only);
  } catch (const InvalidArgument& refusal) {
    throw CheckpointError(concat(weight_.location, ": ", refusal.what()));
  }
  settle_activations();
  return std::move(weight_);
}

}  // namespace narrowgauge
