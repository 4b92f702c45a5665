// The methods "fp8" and "fbgemm_fp8": e4m3 codes as they are, under float scales.

#include <utility>

#include "checkpoint/readers/producers.h"

namespace narrowgauge {
namespace {

/// The first of two names for a tensor, unless only the other is there.
std::string_view either(const ModuleReading& module, std::string_view usual,
                        std::string_view other) {
  if (!module.has(other)) {
    return usual;
  }
  require<CheckpointError>(!module.has(usual), locate(module.peek(other)), " and \"", module.name(),
                           usual, "\" are two scales for the same values");
  return other;
}

class Fp8Reader final : public Reader {
 public:
  struct Format {
    Quantization weights;
    Quantization activations;
    bool is_static = false;
    ScaleLimits limits = {};
  };

  Fp8Reader(std::string method, const Format& format, const Json& settings)
      : method_(std::move(method)),
        format_(format),
        skipped_(settings["modules_to_not_convert"].or_else(settings["ignored_layers"]),
                 NameSyntax::wildcard),
        also_skipped_(settings["ignored_layers"], NameSyntax::wildcard) {}

  [[nodiscard]] QuantizationSummary summary() const override {
    DeclaredFormat format = {
        .scheme = {.weights = format_.weights, .activations = format_.activations}};
    if (format_.is_static) {
      format.traits.emplace_back(kStaticActivations);
    }
    if (format_.limits.power_of_two) {
      format.traits.emplace_back("scales are powers of two (ue8m0)");
    }
    if (format_.limits.upper_bound) {
      format.traits.push_back(concat("activations bounded by ", *format_.limits.upper_bound));
    }
    return {.method = method_, .formats = {format}, .skipped = skipped_.entries()};
  }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {".weight_scale", ".weight_scale_inv"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    return !skipped_.contains(module) && !also_skipped_.contains(module);
  }

  void read(ModuleReading& module) const override {
    // Both names multiply.
    const bool has_blocks = format_.weights.block.columns != Block::kWhole;
    const std::string_view scales = has_blocks
                                        ? either(module, ".weight_scale_inv", ".weight_scale")
                                        : either(module, ".weight_scale", ".weight_scale_inv");
    module.take_plain_codes(".weight", weight_format(module.peek(scales)));
    module.take_scales(scales);
    module.set_activations(format_.activations, format_.limits);
    if (format_.is_static) {
      module.take_input_scale(either(module, ".input_scale", ".activation_scale"));
    }
  }

 private:
  /// The config does not tell one scale from one for each channel, nor the scales' type.
  [[nodiscard]] Quantization weight_format(const StoredTensor& scales) const {
    Quantization format = format_.weights;
    if (format.block == kPerTensor && !scales.shape.empty() && scales.shape[0] > 1) {
      format.block = kPerRow;
    }
    if (scales.dtype == DType::e8m0 || scales.dtype == DType::u8) {
      format.scale_type = DType::e8m0;
    }
    return format;
  }

  std::string method_;
  Format format_;
  ModuleList skipped_;
  ModuleList also_skipped_;
};

}  // namespace

std::unique_ptr<const Reader> fp8_reader(const Declaration& declaration) {
  const Json& settings = declaration.settings;
  read_choice(settings["fmt"], {"e4m3", "float8_e4m3fn"}, "e4m3");
  read_choice(declaration.config["expert_dtype"], {"fp8"}, "fp8");

  Fp8Reader::Format format = {.weights = kFp8PerTensor, .activations = kFp8PerToken};
  const Json scheme = settings["activation_scheme"];
  if (const Json block = settings["weight_block_size"]; block.present()) {
    read_choice(scheme, {"dynamic"}, "dynamic");
    format.weights.block = read_block(block);
    format.activations.block.columns = format.weights.block.columns;
    format.limits.power_of_two =
        read_choice(settings["scale_fmt"], {"float", "ue8m0"}, "float") == "ue8m0";
  } else if (read_choice(scheme, {"dynamic", "static"}, "dynamic") == "static") {
    format.activations = kFp8PerTensor;
    format.is_static = true;
  }
  return std::make_unique<Fp8Reader>("fp8", format, settings);
}

std::unique_ptr<const Reader> fbgemm_fp8_reader(const Declaration& declaration) {
  const Fp8Reader::Format format = {
      .weights = {.element = DType::e4m3},
      .activations = kFp8PerToken,
      .limits = {.upper_bound = declaration.settings["activation_scale_ub"].positive_number(1200)}};
  return std::make_unique<Fp8Reader>("fbgemm_fp8", format, declaration.settings);
}

}  // namespace narrowgauge
