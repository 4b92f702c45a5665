#include "checkpoint/writers/plain_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "checkpoint/inventory.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kPieceElements = std::int64_t{1} << 22;

void write_values(const StoredWeight& weight, bool transposed, DType type, const ByteSink& sink) {
  const std::int64_t rows = transposed ? weight.spec.n : weight.band_rows();
  weight.for_each_band(rows, [&](const QuantizedWeight& band) {
    const Tensor values = weight.plain_values(band);
    sink(bytes_in(narrowed(transposed ? values.transposed() : values, type, weight.location)));
  });
}

OutgoingTensor dequantized(const QuantizedModule& module, const std::string& model_type,
                           DType type) {
  const bool transposed =
      module.is_stack ? module.is_transposed_stack : is_stored_transposed(model_type, module.name);
  const WeightSpec& spec = module.weights.front().spec;
  Shape shape = transposed ? Shape{spec.k, spec.n} : Shape{spec.n, spec.k};
  if (module.is_stack) {
    shape.insert(shape.begin(), std::ssize(module.weights));
  }
  const auto produce = [=](const ByteSink& sink) {
    for (const StoredWeight& weight : module.weights) {
      write_values(weight, transposed, type, sink);
    }
  };
  return {.name = module.float_name(),
          .type_name = stored_name_of(type),
          .shape = shape,
          .bytes = dense_bytes(type, shape),
          .produce = produce};
}

/// Floats change to a type that is given, and all else is copied.
OutgoingTensor carried_over(const StoredTensor& stored, std::optional<DType> floats) {
  const DType type = floats.value_or(DType::f32);
  const bool converts = floats && stored.holds_floats() && stored.type_name != stored_name_of(type);
  const auto produce = [&stored, type, converts](const ByteSink& sink) {
    for (const StoredTensor& piece : stored.pieces(kPieceElements)) {
      if (converts) {
        sink(bytes_in(narrowed(convert(piece.load(), DType::f32), type, locate(stored))));
      } else {
        sink(std::as_bytes(std::span(piece.bytes)));
        stored.file->evict(piece.bytes);
      }
    }
  };
  return {.name = stored.name,
          .type_name = converts ? stored_name_of(type) : stored.type_name,
          .shape = stored.shape,
          .bytes = converts ? dense_bytes(type, stored.shape) : std::ssize(stored.bytes),
          .produce = produce};
}

/// Whether a tensor that no reader took has no place in a plain checkpoint.
bool is_stray(const std::string& name, const std::set<std::string>& quantized_modules) {
  constexpr auto kScales = std::to_array({".scales", ".weight_scale", ".pre_quant_scale"});
  const bool is_in_module = quantized_modules.contains(name.substr(0, name.rfind('.')));
  return (is_in_module && !name.ends_with("bias")) ||
         std::ranges::any_of(kScales, [&](const char* end) { return name.ends_with(end); });
}

}  // namespace

bool is_stored_transposed(const std::string& model_type, const std::string& module) {
  constexpr auto kModels = std::to_array<std::string_view>({"gpt2", "openai-gpt", "imagegpt"});
  constexpr auto kModules = std::to_array({".c_attn", ".q_attn", ".c_proj", ".c_fc"});
  return std::ranges::count(kModels, model_type) > 0 &&
         std::ranges::any_of(kModules, [&](const char* end) { return module.ends_with(end); });
}

Tensor narrowed(const Tensor& values, DType type, const std::string& location) {
  if (type == DType::f32 && is_dense(values)) {
    return values;
  }
  float largest = 0;
  for (const float value : std::span(static_cast<const float*>(values.data()), values.elements())) {
    largest = std::max(largest, std::isinf(value) ? 0 : std::abs(value));
  }
  require<CheckpointError>(std::isfinite(round_to(type, largest)), location,
                           " holds the magnitude ", largest, ", which is too large for ", type);
  return convert(values, type);
}

PlainTensors plain_tensors(const Checkpoint& checkpoint, const std::string& model_type,
                           const PlainTypes& types) {
  Inventory inventory = take_inventory(checkpoint, /*weight_only=*/true);
  std::vector<OutgoingTensor> tensors;
  std::set<std::string> modules;
  for (const QuantizedModule& module : inventory.modules) {
    tensors.push_back(dequantized(module, model_type, types.decoded));
    modules.insert(module.name);
  }

  std::vector<std::string> strays;
  for (const StoredTensor* stored : inventory.others) {
    tensors.push_back(carried_over(*stored, types.floats));
    if (is_stray(stored->name, modules)) {
      strays.push_back(stored->name);
    }
  }
  std::set<std::string> warnings = std::move(inventory.warnings);
  if (!strays.empty()) {
    warnings.insert(concat(checkpoint.locate(strays.front()),
                           " is copied but not applied, as the config has no use for it",
                           strays.size() > 1 ? concat(", with ", strays.size() - 1, " more") : ""));
  }
  return {.tensors = std::move(tensors), .warnings = std::move(warnings)};
}

}  // namespace narrowgauge
