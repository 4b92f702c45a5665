// AutoAWQ's GEMM layout: unsigned 4-bit codes and zeros in int32 words along N, in AWQ's order.

#include <algorithm>
#include <array>

#include "checkpoint/packed_codes.h"
#include "checkpoint/readers/producers.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kPerWord = 8;

Quantization read_format(const Json& settings) {
  // Other layouts give their tensors the same names.
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) {
    read_choice(settings[key], {"gemm"}, "gemm");
  }
  const Json backend = settings["backend"];
  backend.expect(lower_case(backend.text("")) != "llm-awq", "name one with AutoAWQ's layout");
  const Json bits = settings["bits"].or_else(settings["w_bit"]);
  bits.expect(bits.integer({1, 32}, 4) == 4, "be 4");
  const Json group_size = settings["group_size"].or_else(settings["q_group_size"]);
  return {.element = DType::i4,
          .block = {.columns = read_group_size(group_size, 128)},
          .scale_type = DType::f16,
          .zero_points = ZeroPoints::integer};
}

/// In an MLP without a gate, as in Falcon and StarCoder2, no weight can absorb the scaling of the
/// last module's inputs. So the activation before it divides by scales of its own.
void read_activation_scales(ModuleReading& module) {
  constexpr auto kLastModules =
      std::to_array<std::string_view>({"c_proj", "dense_4h_to_h", "down_proj", "fc_out"});
  const std::size_t leaf = module.name().rfind('.') + 1;
  if (std::ranges::count(kLastModules, module.name().substr(leaf)) == 0) {
    return;
  }
  for (const std::string_view scales : {"act.scales", "gelu_impl.scales"}) {
    const std::string name = concat(module.name().substr(0, leaf), scales);
    if (module.files().contains(name)) {
      module.take_multipliers(module.files().at(name), ScaleSense::divides);
    }
  }
}

class AwqReader final : public Reader {
 public:
  explicit AwqReader(const Json& settings)
      : format_(read_format(settings)),
        skipped_(settings["modules_to_not_convert"], NameSyntax::substring) {}

  [[nodiscard]] QuantizationSummary summary() const override {
    return {.method = "awq",
            .formats = {{.scheme = {.weights = format_}}},
            .skipped = skipped_.entries()};
  }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {".qweight", ".qzeros"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    return !skipped_.contains(module);
  }

  void read(ModuleReading& module) const override {
    const StoredTensor& words = module.take_any(".qweight", {DType::i32});
    const auto unpack = [](const Tensor& stored, const WeightPart& part) {
      return unpack_awq_rows(stored.transposed(), part);
    };
    module.set_codes(words, {words.shape[1] * kPerWord, words.shape[0]}, format_, unpack,
                     TableOrder::groups_first);
    module.take_scales(".scales", TableOrder::groups_first);

    const Shape shape = {module.blocks()[1], words.shape[1]};
    const StoredTensor& zeros = module.take(".qzeros", {DType::i32}, shape);
    module.note_channels(zeros, TableOrder::groups_first);
    module.set_zeros([&zeros, shape] {
      return convert(unpack_awq_rows(reshaped(zeros.load(), shape).transposed()), DType::i8);
    });
    read_activation_scales(module);
  }

 private:
  Quantization format_;
  ModuleList skipped_;
};

}  // namespace

std::unique_ptr<const Reader> awq_reader(const Declaration& declaration) {
  refuse_extra_steps(declaration);
  return std::make_unique<AwqReader>(declaration.settings);
}

}  // namespace narrowgauge
