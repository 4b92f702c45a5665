// gpt-oss: the experts of a layer in one stack of MXFP4 blocks, `[experts, N, K / 32, 16]`.

#include "checkpoint/expert_names.h"
#include "checkpoint/readers/producers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

class Mxfp4Reader final : public Reader {
 public:
  explicit Mxfp4Reader(const Json& settings)
      : skipped_(settings["modules_to_not_convert"], NameSyntax::wildcard) {}

  [[nodiscard]] QuantizationSummary summary() const override {
    return {.method = "mxfp4",
            .formats = {{.scheme = {.weights = format_},
                         .traits = {"stacked experts"},
                         .modules = {"*.experts"}}},
            .skipped = skipped_.entries()};
  }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {"_blocks", "_scales"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    return is_expert(module) && !skipped_.contains(module);
  }

  void read(ModuleReading& module) const override {
    const std::int64_t group = format_.block.columns;
    const StoredTensor& blocks = module.take_any("_blocks", {DType::u8}, 3);
    require<CheckpointError>(2 * blocks.shape.back() == group, locate(blocks), " must hold ",
                             group / 2, " bytes for each block, but has shape ", blocks.shape);

    const Shape extents = {blocks.shape[0], blocks.shape[1] * group};
    module.set_codes(blocks, extents, format_,
                     [extents](const Tensor& bytes, const WeightPart& part) {
                       return part_of(reshaped(bytes, extents, DType::e2m1), part);
                     });
    module.take_scales("_scales");
  }

 private:
  Quantization format_ = Scheme::named("mxfp4").weights.value();
  ModuleList skipped_;
};

}  // namespace

std::unique_ptr<const Reader> mxfp4_reader(const Declaration& declaration) {
  return std::make_unique<Mxfp4Reader>(declaration.settings);
}

}  // namespace narrowgauge
