#include "checkpoint/plain_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors_writer.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kPieceElements = std::int64_t{1} << 22;

std::string_view stored_name_of(DType type) {
  if (type == DType::f32) {
    return "F32";
  }
  return type == DType::f16 ? "F16" : "BF16";
}

/// GPT-2 and its kin keep the weights of these modules as `[K, N]`.
bool is_stored_transposed(const std::string& model_type, const std::string& module) {
  constexpr auto kModels = std::to_array<std::string_view>({"gpt2", "openai-gpt", "imagegpt"});
  constexpr auto kModules = std::to_array({".c_attn", ".q_attn", ".c_proj", ".c_fc"});
  return std::ranges::count(kModels, model_type) > 0 &&
         std::ranges::any_of(kModules, [&](const char* end) { return module.ends_with(end); });
}

/// Rounds fp32 values, none of which may turn infinite on the way.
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

/// As transformers keeps it: a stack of experts is `[experts, K, N]`, and has no ".weight".
OutgoingTensor dequantized(const std::string& module, const StoredWeight& weight, bool transposed,
                           DType type) {
  const std::int64_t rows = weight.spec.n / weight.experts.value_or(1);
  transposed = transposed || weight.experts;
  Shape shape = transposed ? Shape{weight.spec.k, rows} : Shape{rows, weight.spec.k};
  if (weight.experts) {
    shape.insert(shape.begin(), *weight.experts);
  }
  const auto produce = [=](const ByteSink& sink) {
    weight.for_each_band(transposed ? rows : weight.band_rows(), [&](const QuantizedWeight& band) {
      const Tensor values = weight.plain_values(band);
      sink(bytes_in(narrowed(transposed ? values.transposed() : values, type, weight.location)));
    });
  };
  return {.name = weight.experts ? module : module + ".weight",
          .type_name = stored_name_of(type),
          .shape = shape,
          .bytes = dense_bytes(type, shape),
          .produce = produce};
}

/// Floats change their type, and all else is copied.
OutgoingTensor carried_over(const StoredTensor& stored, DType type) {
  const bool converts = stored.holds_floats() && stored.type_name != stored_name_of(type);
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

/// Without floats, a matrix of a plain checkpoint is a mask, positions, or unused zero points.
void refuse_unread_codes(const StoredTensor& stored) {
  constexpr auto kOtherTypes =
      std::to_array<std::string_view>({"F16", "BF16", "F32", "F64", "C64", "I64", "BOOL"});
  const bool could_be_codes =
      stored.shape.size() >= 2 && std::ranges::count(kOtherTypes, stored.type_name) == 0;
  const bool is_buffer = stored.name.ends_with("bias") || stored.name.ends_with("mask") ||
                         stored.name.ends_with("_ids") || stored.name.ends_with("_zero_point");
  require<CheckpointError>(!could_be_codes || is_buffer, locate(stored), " is ", stored.type_name,
                           ' ', stored.shape,
                           ", so it seems quantized, but not in a way that the config declares");
}

/// Whether a tensor that no reader took has no place in a plain checkpoint.
bool is_stray(const std::string& name, const std::set<std::string>& quantized_modules) {
  constexpr auto kScales = std::to_array({".scales", ".weight_scale", ".pre_quant_scale"});
  const bool is_in_module = quantized_modules.contains(name.substr(0, name.rfind('.')));
  return (is_in_module && !name.ends_with(".bias")) ||
         std::ranges::any_of(kScales, [&](const char* end) { return name.ends_with(end); });
}

void report_progress(std::vector<OutgoingTensor>& tensors, const PlainOptions& options,
                     std::int64_t& done) {
  std::int64_t total = 0;
  for (const OutgoingTensor& tensor : tensors) {
    total += tensor.bytes;
  }
  for (OutgoingTensor& tensor : tensors) {
    tensor.produce = [&, total, produce = std::move(tensor.produce)](const ByteSink& sink) {
      produce([&](std::span<const std::byte> bytes) {
        sink(bytes);
        options.progress(done += std::ssize(bytes), total);
      });
    };
  }
}

}  // namespace

std::vector<std::string> write_plain_tensors(const std::filesystem::path& source,
                                             const std::filesystem::path& destination,
                                             const PlainOptions& options) {
  require(is_float(options.dtype),
          "dequantize: dtype must be float32, float16 or bfloat16, but is ", options.dtype);
  const std::string model_type = read_config(source)["model_type"].text("");
  const Checkpoint checkpoint(source);

  std::vector<OutgoingTensor> tensors;
  std::set<std::string> used;
  std::set<std::string> warnings;
  const std::set<std::string> modules = checkpoint.quantized_modules();
  for (const std::string& module : modules) {
    const StoredWeight weight = checkpoint.weight({.module = module, .weight_only = true});
    tensors.push_back(
        dequantized(module, weight, is_stored_transposed(model_type, module), options.dtype));
    require<CheckpointError>(!checkpoint.contains(tensors.back().name) ||
                                 std::ranges::count(weight.tensors, tensors.back().name) > 0,
                             checkpoint.locate(tensors.back().name),
                             " is a second weight for a module that is quantized");
    used.insert(weight.tensors.begin(), weight.tensors.end());
    warnings.insert(weight.warnings.begin(), weight.warnings.end());
  }
  if (tensors.empty()) {
    warnings.insert(source.native() + ": no module is quantized");
  }

  std::vector<std::string> strays;
  for (const auto& [name, stored] : checkpoint.files().all()) {
    if (!used.contains(name) && !is_cache_scale(name)) {
      refuse_unread_codes(stored);
      tensors.push_back(carried_over(stored, options.dtype));
      if (is_stray(name, modules)) {
        strays.push_back(name);
      }
    }
  }
  if (!strays.empty()) {
    warnings.insert(concat(checkpoint.locate(strays.front()),
                           " is copied but not applied, as the config has no use for it",
                           strays.size() > 1 ? concat(", with ", strays.size() - 1, " more") : ""));
  }
  std::int64_t done = 0;
  if (options.progress) {
    report_progress(tensors, options, done);
  }
  write_tensors(destination, std::move(tensors));
  return {warnings.begin(), warnings.end()};
}

}  // namespace narrowgauge
