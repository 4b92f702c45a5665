// DeepSeek's layout, the only one in which transformers takes experts in blocks of FP8.

#include <algorithm>
#include <set>

#include "checkpoint/expert_names.h"
#include "checkpoint/writers/layout.h"
#include "checkpoint/writers/remainder.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

class Fp8Layout final : public Layout {
 public:
  [[nodiscard]] std::string_view name() const override { return "fp8"; }

  [[nodiscard]] bool suits(const OutputContents& contents) const override {
    return is_loaded_by_expert(contents.model_type) &&
           std::ranges::any_of(contents.quantized, is_expert, &WrittenModule::name) &&
           has_uniform_blocks(contents) && std::ranges::all_of(contents.quantized, is_in_blocks);
  }

  [[nodiscard]] std::string refusal(const WrittenModule& module) const override {
    if (is_router(module.name) || is_head(module.name)) {
      return "its routers and its head are floats";
    }
    // transformers infers the size of blocks from their number.
    const bool is_whole = module.shape[0] % kBlock == 0 && module.shape[1] % kBlock == 0;
    return is_whole ? "" : "transformers takes only whole blocks";
  }

  [[nodiscard]] std::string refusal(const PlannedCache& /*cache*/) const override {
    return "it has none";
  }

  [[nodiscard]] NamedTensors encode(const QuantizedWeight& weight) const override {
    return {{".weight", weight.codes()},
            {".weight_scale_inv", convert(weight.tensors().scales.value(), DType::f32)}};
  }

  [[nodiscard]] NamedTensors encode(const CacheScales& /*scales*/) const override { return {}; }

  [[nodiscard]] nlohmann::json settings(const OutputContents& contents) const override {
    std::set<std::string> floats = float_experts(contents);
    for (const std::string& module : contents.floats) {
      if (!is_expert(module)) {
        floats.insert(module);
      }
    }
    return {{"quant_method", "fp8"},
            {"fmt", "e4m3"},
            {"activation_scheme", "dynamic"},
            {"weight_block_size", {kBlock, kBlock}},
            {"modules_to_not_convert", floats}};
  }

 private:
  static constexpr std::int64_t kBlock = 128;

  /// Whether it is w8a8-fp8-block, under scales of any float type.
  static bool is_in_blocks(const WrittenModule& module) {
    const DType scale_type = module.format.scheme.weights.value().scale_type;
    Scheme blocks = Scheme::named("w8a8-fp8-block");
    blocks.weights.value().scale_type = scale_type;
    return is_float(scale_type) && module.format == ModuleFormat{.scheme = blocks};
  }
};

}  // namespace

std::unique_ptr<const Layout> fp8_layout() {
  return std::make_unique<Fp8Layout>();
}

}  // namespace narrowgauge
