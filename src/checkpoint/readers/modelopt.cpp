// NVIDIA's ModelOpt, whose `quant_algo` names a format, for the model or for each module.

#include <algorithm>
#include <charconv>

#include "checkpoint/expert_names.h"
#include "checkpoint/packed_codes.h"
#include "checkpoint/readers/producers.h"

namespace narrowgauge {
namespace {

struct Algorithm {
  std::string_view name;
  /// A group size in the config replaces this one.
  Quantization weights;
  std::optional<Quantization> activations = {};
  /// Whether activations have an `input_scale`.
  bool is_static = false;
};

const std::vector<Algorithm>& algorithms() {
  static const std::vector<Algorithm> kAlgorithms = [] {
    const Scheme nvfp4 = Scheme::named("nvfp4");
    const Quantization nvfp4_weights = nvfp4.weights.value();
    const Quantization mxfp4 = Scheme::named("mxfp4").weights.value();
    const Quantization mxfp8 = Scheme::named("mxfp8").weights.value();
    const Quantization int8 = {.element = DType::i8};
    const Quantization int4 = {.element = DType::i4, .block = {.columns = 128}};
    return std::vector<Algorithm>{
        {"FP8", kFp8PerTensor, kFp8PerTensor, true},
        {"FP8_PER_CHANNEL_PER_TOKEN", {.element = DType::e4m3}, kFp8PerToken},
        {"FP8_PB_WO", Scheme::named("w8a8-fp8-block").weights.value()},
        {"W8A16", int8},
        {"W8A8_SQ_PER_CHANNEL", int8, {{.element = DType::i8, .block = kPerTensor}}, true},
        {"W4A16_AWQ", int4},
        {"W4A8_AWQ", int4, kFp8PerTensor, true},
        {"NVFP4", nvfp4_weights, nvfp4.activations, true},
        {"NVFP4_AWQ", nvfp4_weights, nvfp4.activations, true},
        {"W4A16_NVFP4", nvfp4_weights},
        {"W4A8_NVFP4_FP8", nvfp4_weights, kFp8PerTensor, true},
        {"MXFP8", mxfp8, mxfp8},
        {"MXFP4", mxfp4, mxfp4},
        {"W4A16_MXFP4", mxfp4},
        {"W4A8_MXFP4_FP8", mxfp4, kFp8PerTensor, true},
    };
  }();
  return kAlgorithms;
}

Algorithm read_algorithm(const Json& settings) {
  const Json name = settings["quant_algo"];
  const auto found =
      std::ranges::find(algorithms(), lower_case(name.text()),
                        [](const Algorithm& each) { return lower_case(std::string(each.name)); });
  if (found == algorithms().end()) {
    name.reject(concat("be MIXED_PRECISION or one of ", names_in(algorithms(), &Algorithm::name)));
  }
  const Json zero_point = settings["has_zero_point"];
  zero_point.expect(!zero_point.boolean(false), "be false, as ModelOpt stores no zero points");

  Algorithm algorithm = *found;
  Block& block = algorithm.weights.block;
  if (block.columns != Block::kWhole) {
    const Json flat = settings["config_groups"]["group_0"]["weights"]["group_size"];
    block.columns = read_group_size(settings["group_size"].or_else(flat), block.columns);
    block.rows = block.rows == 1 ? 1 : block.columns;
  }
  return algorithm;
}

/// The side file says all that config.json's flat form does, and has done so for longer.
Json settings_of(const Declaration& declaration) {
  const std::filesystem::path side_file = declaration.folder / "hf_quant_config.json";
  const Json settings = is_listed(side_file) ? Json::read(side_file) : declaration.settings;
  return settings["quantization"].or_else(settings);
}

/// The same module in the blocks before and after. Experts have none, as each is calibrated apart.
std::vector<std::string> neighbours_of(const std::string& module) {
  const std::size_t begin = module.find_first_of("0123456789");
  if (begin == std::string::npos || is_expert(module)) {
    return {};
  }
  std::int32_t block = 0;
  const char* rest =
      std::from_chars(module.data() + begin, module.data() + module.size(), block).ptr;
  const auto in_block = [&](std::int64_t step) {
    return concat(module.substr(0, begin), block + step, rest);
  };
  return {in_block(-1), in_block(1)};
}

class ModelOptReader final : public Reader {
 public:
  explicit ModelOptReader(const Json& settings)
      : layers_(settings["quantized_layers"]),
        skipped_(settings["exclude_modules"].or_else(settings["ignore"]), NameSyntax::wildcard),
        kv_cache_(
            read_kv_cache(settings["kv_cache_quant_algo"].or_else(settings["kv_cache_scheme"]))) {
    const std::string name = lower_case(settings["quant_algo"].text(""));
    if (name == "mixed_precision") {
      add_layers(settings["quantized_layers"]);
    } else if (!name.empty() || kv_cache_.empty()) {
      algorithms_.push_back(read_algorithm(settings));
    }
  }

  [[nodiscard]] QuantizationSummary summary() const override {
    QuantizationSummary summary = {
        .method = "modelopt", .skipped = skipped_.entries(), .kv_cache = kv_cache_};
    for (std::size_t index = algorithms_.size(); index-- > 0;) {
      const DeclaredFormat format = declared(algorithms_[index]);
      auto alike = std::ranges::find_if(summary.formats, [&](const DeclaredFormat& other) {
        return other.scheme == format.scheme && other.traits == format.traits;
      });
      if (alike == summary.formats.end()) {
        alike = summary.formats.insert(alike, format);
      }
      if (is_mixed()) {
        alike->modules.push_back(layers_.entries()[index]);
      }
    }
    return summary;
  }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {".weight_scale", ".weight_scale_2", ".pre_quant_scale"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    return algorithm_for(module) != nullptr && !skipped_.contains(module);
  }

  void read(ModuleReading& module) const override {
    const Algorithm* algorithm = algorithm_for(module.name());
    require<CheckpointError>(algorithm != nullptr, locate(module.peek(".weight")),
                             " is quantized, but the config gives its module no quant_algo");
    read_codes(module, algorithm->weights);
    module.take_scales(".weight_scale");
    if (algorithm->weights.outer_block) {
      module.take_outer_scales(".weight_scale_2");
    } else if (algorithm->name == "W4A8_AWQ") {
      module.skip(".weight_scale_2");  // only a kernel that rounds weights to e4m3 needs it
    }
    read_pre_quant_scale(module, *algorithm);
    module.set_activations(algorithm->activations);
    if (algorithm->is_static) {
      module.take_input_scale(".input_scale");
    } else if (!algorithm->activations) {
      module.skip(".input_scale");
    }
  }

 private:
  /// From z to a, so that a module's own entry is found before its parent's.
  void add_layers(const Json& layers) {
    std::vector<std::string> names = layers.keys();
    std::ranges::sort(names, std::greater());
    for (const std::string& name : names) {
      layers_.add(name, NameSyntax::parent);
      algorithms_.push_back(read_algorithm(layers[name]));
    }
  }

  [[nodiscard]] bool is_mixed() const { return !layers_.entries().empty(); }

  [[nodiscard]] const Algorithm* algorithm_for(const std::string& module) const {
    const std::size_t index = is_mixed() ? layers_.find(module).value_or(algorithms_.size()) : 0;
    return index < algorithms_.size() ? &algorithms_[index] : nullptr;
  }

  /// It is absent where it was folded into the layer before, which no config records. But that is
  /// done alike in all blocks.
  void read_pre_quant_scale(ModuleReading& module, const Algorithm& algorithm) const {
    constexpr std::string_view kScale = ".pre_quant_scale";
    if (module.has(kScale)) {
      module.take_multipliers(module.peek(kScale));
      return;
    }
    const auto has_one = [&](const std::string& neighbour) {
      const Algorithm* other = algorithm_for(neighbour);
      return module.files().contains(concat(neighbour, kScale)) && other != nullptr &&
             other->name == algorithm.name;
    };
    if (std::ranges::any_of(neighbours_of(module.name()), has_one)) {
      module.warn(concat(module.files().locate(concat(module.name(), kScale)),
                         " is missing, though a neighbouring block has it; unless calibration "
                         "passed over this module, the results are wrong"));
    }
  }

  static DeclaredFormat declared(const Algorithm& algorithm) {
    DeclaredFormat format = {
        .scheme = {.weights = algorithm.weights, .activations = algorithm.activations},
        .traits = {std::string(algorithm.name)}};
    if (algorithm.is_static) {
      format.traits.emplace_back(kStaticActivations);
    }
    return format;
  }

  static void read_codes(ModuleReading& module, const Quantization& format) {
    if (format.element != DType::i4) {
      module.take_plain_codes(".weight", format);
      return;
    }
    const StoredTensor& bytes = module.take_any(".weight", {DType::u8});
    module.set_codes(bytes, {2 * bytes.shape[0], bytes.shape[1]}, format, unpack_row_pairs);
  }

  ModuleList layers_;
  /// One for each of the layers, or one for all, or none if only the cache is quantized.
  std::vector<Algorithm> algorithms_;
  ModuleList skipped_;
  std::string kv_cache_;
};

}  // namespace

std::unique_ptr<const Reader> modelopt_reader(const Declaration& declaration) {
  return std::make_unique<ModelOptReader>(settings_of(declaration));
}

}  // namespace narrowgauge
