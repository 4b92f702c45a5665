// gpt-oss's own layout, the only one in which transformers takes its experts quantized.

#include <algorithm>
#include <set>

#include "checkpoint/expert_names.h"
#include "checkpoint/writers/layout.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

class Mxfp4Layout final : public Layout {
 public:
  [[nodiscard]] std::string_view name() const override { return "mxfp4"; }

  [[nodiscard]] bool suits(const OutputContents& contents) const override {
    return contents.model_type == "gpt_oss" && contents.may_join_experts &&
           std::ranges::all_of(contents.quantized, is_expert, &WrittenModule::name) &&
           has_uniform_blocks(contents);
  }

  [[nodiscard]] std::string refusal(const WrittenModule& module) const override {
    const Scheme& scheme = module.format.scheme;
    const Quantization& weights = scheme.weights.value();
    const bool is_mxfp4 = weights.element == DType::e2m1 && weights.scale_type == DType::e8m0 &&
                          weights.block == Block{.columns = kGroup} && !weights.outer_block;
    if (!is_mxfp4 || scheme.activations) {
      return "it has only the weights of mxfp4";
    }
    return uneven_groups(weights, module.shape[1]);
  }

  [[nodiscard]] std::string refusal(const PlannedCache& /*cache*/) const override {
    return "it has none";
  }

  [[nodiscard]] std::optional<ExpertJoiner> joiner(const OutputContents& contents) const override {
    return ExpertJoiner(contents.model_type);
  }

  [[nodiscard]] NamedTensors encode(const QuantizedWeight& weight) const override {
    const Tensor codes = convert(weight.codes(), DType::e2m1);
    const Tensor scales = convert(weight.tensors().scales.value(), DType::e8m0);
    const Shape blocks = {rows_of(scales), columns_of(scales), bytes_of(DType::e2m1, kGroup)};
    return {{".blocks", reshaped(codes, blocks, DType::u8)},
            {".scales", reshaped(scales, scales.shape(), DType::u8)}};
  }

  [[nodiscard]] NamedTensors encode(const CacheScales& /*scales*/) const override { return {}; }

  [[nodiscard]] nlohmann::json settings(const OutputContents& contents) const override {
    std::set<std::string> floats = float_experts(contents);
    floats.insert(
        {"model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"});
    return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", floats}};
  }

 private:
  static constexpr std::int64_t kGroup = 32;
};

}  // namespace

std::unique_ptr<const Layout> mxfp4_layout() {
  return std::make_unique<Mxfp4Layout>();
}

}  // namespace narrowgauge
