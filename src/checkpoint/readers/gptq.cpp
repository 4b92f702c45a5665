// AutoGPTQ and GPTQModel: unsigned codes in int32 words along K, and their zeros in words along N.

#include <algorithm>
#include <sstream>
#include <utility>

#include "checkpoint/packed_codes.h"
#include "checkpoint/readers/producers.h"
#include "core/matrix.h"
#include "formats/numbers.h"
#include "formats/selection.h"

namespace narrowgauge {
namespace {

/// The first format stores each zero less one.
enum class ZeroStorage : std::uint8_t {
  plain,
  less_one_by_field,
  /// One subtraction for a whole word, so that a zero of 0 borrows from its neighbour.
  less_one_by_word,
};

/// What `dynamic` can change from module to module.
struct Settings {
  int bits = 0;
  std::int64_t group_size = Block::kWhole;
  bool symmetric = true;
  bool act_order = false;

  [[nodiscard]] Quantization format() const {
    return {.element = BitFields{.bits = bits}.element(),
            .block = {.columns = group_size},
            .scale_type = DType::f16};
  }
};

Settings read_settings(const Json& json, const Settings& defaults) {
  const Json width = json["bits"];
  const std::int64_t bits = width.integer({1, 32}, defaults.bits);
  width.expect(bits == 2 || bits == 3 || bits == 4 || bits == 8, "be 2, 3, 4 or 8");
  return {.bits = static_cast<int>(bits),
          .group_size = read_group_size(json["group_size"], defaults.group_size),
          .symmetric = json["sym"].boolean(defaults.symmetric),
          .act_order = json["desc_act"].boolean(defaults.act_order)};
}

/// Whether `meta.quantizer` names GPTQModel 0.9 or later.
bool subtracts_by_word(const Json& quantizers) {
  constexpr std::string_view kPrefix = "gptqmodel:";
  const auto is_recent = [&](const Json& quantizer) {
    const std::string name = lower_case(quantizer.text());
    std::pair version(0, 0);
    char dot = 0;
    if (name.starts_with(kPrefix)) {
      std::istringstream(name.substr(kPrefix.size())) >> version.first >> dot >> version.second;
    }
    return version >= std::pair(0, 9);
  };
  return std::ranges::any_of(items_of(quantizers), is_recent);
}

/// Loaders differ in which of four places they believe, and zeros seldom tell, so all must agree.
bool is_second_format(const Json& settings, const Json& side_settings) {
  std::optional<std::string> format;
  for (const Json& place : {settings, side_settings}) {
    for (const Json& label : {place["checkpoint_format"], place["format"]}) {
      if (label.present()) {
        const std::string named = read_choice(label, {"gptq", "gptq_v2"});
        label.expect(named == format.value_or(named),
                     concat("agree with the other label of the format, ", format.value_or("")));
        format = named;
      }
    }
  }
  return format == "gptq_v2";
}

ZeroStorage read_zero_storage(const Declaration& declaration) {
  const Json& settings = declaration.settings;
  const Json marlin = settings["is_marlin_format"];
  marlin.expect(!marlin.boolean(false), "be false, as Marlin's layout is not read");
  read_choice(settings["pack_dtype"], {"int32", "torch.int32"}, "int32");

  const Json side_settings = declaration.side_settings();
  if (is_second_format(settings, side_settings)) {
    return ZeroStorage::plain;
  }
  const Json quantizers = settings["meta"]["quantizer"].or_else(side_settings["meta"]["quantizer"]);
  return subtracts_by_word(quantizers) ? ZeroStorage::less_one_by_word
                                       : ZeroStorage::less_one_by_field;
}

std::vector<std::string> sorted_keys(const Json& object) {
  std::vector<std::string> keys = object.keys();
  std::ranges::sort(keys);
  return keys;
}

/// transformers sorts the keys of config.json, which loses the rules' order. The side file keeps
/// it.
Json dynamic_rules(const Declaration& declaration) {
  const Json rules = declaration.settings["dynamic"];
  const Json ordered = declaration.side_settings()["dynamic"];
  const bool are_alike =
      rules.present() && ordered.present() && sorted_keys(ordered) == sorted_keys(rules);
  return are_alike ? ordered : rules;
}

std::span<std::int8_t> numbers_in(const Tensor& zeros) {
  return {static_cast<std::int8_t*>(zeros.data()), static_cast<std::size_t>(zeros.elements())};
}

/// i8 `[groups, N]`, in the codes' signed range.
Tensor unpack_zeros(const StoredTensor& stored, const Shape& shape, int bits, ZeroStorage storage) {
  const BitFields fields = {.bits = bits};
  Tensor words = reshaped(stored.load(), {shape[0], fields.words_for(shape[1])});
  // Fields of 3 bits straddle words, and are corrected one by one in any version.
  const bool by_word = storage == ZeroStorage::less_one_by_word && bits != 3;
  if (by_word) {
    words = convert(words, DType::i32);
    const std::uint32_t ones = ~0U / ((1U << bits) - 1);
    for (auto& word : std::span(static_cast<std::uint32_t*>(words.data()), words.elements())) {
      word += ones;
    }
  }
  Tensor zeros = unpack_columns(words, fields, shape[1], DType::i8);
  if (storage != ZeroStorage::plain && !by_word) {
    const int middle = 1 << (bits - 1);
    for (std::int8_t& zero : numbers_in(zeros)) {
      zero = static_cast<std::int8_t>(zero == middle - 1 ? -middle : zero + 1);
    }
  }
  return zeros;
}

/// The value of all the zeros, if they have but one.
std::optional<int> common_zero(const Tensor& zeros) {
  const std::span<std::int8_t> numbers = numbers_in(zeros);
  const bool same = std::equal(numbers.begin() + 1, numbers.end(), numbers.begin());
  return same ? std::optional<int>(numbers.front()) : std::nullopt;
}

class GptqReader final : public Reader {
 public:
  explicit GptqReader(const Declaration& declaration)
      : storage_(read_zero_storage(declaration)),
        settings_(read_settings(declaration.settings, {})),
        static_groups_(declaration.settings["static_groups"]
                           .or_else(declaration.settings["meta"]["static_groups"])
                           .boolean(false)),
        rules_(dynamic_rules(declaration)),
        chosen_(declaration.settings["modules_in_block_to_quantize"]) {
    add_rules(dynamic_rules(declaration));
    add_chosen(declaration.settings["modules_in_block_to_quantize"]);
  }

  [[nodiscard]] QuantizationSummary summary() const override {
    QuantizationSummary summary = {.method = "gptq",
                                   .formats = {declared(settings_, chosen_.entries())}};
    for (std::size_t rule = 0; rule < overrides_.size(); ++rule) {
      if (const std::optional<Settings>& settings = overrides_[rule]) {
        summary.formats.push_back(declared(*settings, {rules_.entries()[rule]}));
      } else {
        summary.skipped.push_back(rules_.entries()[rule]);
      }
    }
    return summary;
  }

  [[nodiscard]] std::vector<std::string_view> marks() const override {
    return {".qweight", ".qzeros", ".g_idx"};
  }

  [[nodiscard]] bool covers(const std::string& module) const override {
    return settings_for(module) && (chosen_.entries().empty() || chosen_.contains(module));
  }

  void read(ModuleReading& module) const override {
    const Settings settings = settings_for(module.name()).value_or(settings_);
    const BitFields fields = {.bits = settings.bits};
    const StoredTensor& words = module.take_any(".qweight", {DType::i32});
    const std::int64_t k = words.shape[0] * 32 / fields.bits;
    const auto unpack = [fields](const Tensor& stored, const WeightPart& part) {
      return unpack_columns(stored.transposed(), fields, part);
    };
    module.set_codes(words, {words.shape[1], k}, settings.format(), unpack,
                     TableOrder::groups_first);
    module.take_scales(".scales", TableOrder::groups_first);
    read_zeros(module, settings);
    if (module.has(".g_idx") || (scrambles(settings) && module.blocks()[1] > 1)) {
      module.take_groups(".g_idx");
    }
  }

 private:
  void add_rules(const Json& rules) {
    for (const std::string& rule : rules.present() ? rules.keys() : std::vector<std::string>()) {
      const bool skips = rule.starts_with("-:");
      rules_.add(rule.substr(skips || rule.starts_with("+:") ? 2 : 0), NameSyntax::regex);
      overrides_.push_back(skips ? std::nullopt
                                 : std::optional(read_settings(rules[rule], settings_)));
    }
  }

  /// A list of lists, each of the modules that were quantized together.
  void add_chosen(const Json& steps) {
    for (const Json& step : items_of(steps)) {
      for (const Json& name : items_of(step)) {
        chosen_.add(name.text(), NameSyntax::substring);
      }
    }
  }

  /// None for a module that a rule leaves unquantized.
  [[nodiscard]] std::optional<Settings> settings_for(const std::string& module) const {
    const std::optional<std::size_t> rule = rules_.find(module);
    return rule ? overrides_[*rule] : settings_;
  }

  [[nodiscard]] bool scrambles(const Settings& settings) const {
    return settings.act_order && !static_groups_ && settings.group_size != Block::kWhole;
  }

  [[nodiscard]] DeclaredFormat declared(const Settings& settings,
                                        std::vector<std::string> modules) const {
    Quantization weights = settings.format();
    weights.zero_points = settings.symmetric ? ZeroPoints::none : ZeroPoints::integer;
    DeclaredFormat format = {.scheme = {.weights = weights},
                             .traits = width_traits(settings.bits),
                             .modules = std::move(modules)};
    if (scrambles(settings)) {
      format.traits.emplace_back("act-order");
    }
    return format;
  }

  void read_zeros(ModuleReading& module, const Settings& settings) const {
    const Shape shape = {module.blocks()[1], module.n()};
    const std::int64_t words = BitFields{.bits = settings.bits}.words_for(module.n());
    const StoredTensor& stored = module.take(".qzeros", {DType::i32}, {shape[0], words});
    module.note_channels(stored, TableOrder::groups_first);
    const auto zeros = [&stored, shape, bits = settings.bits, storage = storage_] {
      return unpack_zeros(stored, shape, bits, storage);
    };

    // Symmetric weights need no zeros, and give away a file that is labelled as the other format.
    const std::optional<int> zero = settings.symmetric ? common_zero(zeros()) : std::nullopt;
    const bool is_v2 = storage_ == ZeroStorage::plain;
    if (zero == (is_v2 ? -1 : 1)) {
      module.warn(concat("the config says format ", is_v2 ? "gptq_v2" : "gptq",
                         ", but symmetric zeros are stored as in ", is_v2 ? "gptq" : "gptq_v2",
                         ", and were read so"));
    } else if (zero != 0) {
      module.set_zeros([zeros] { return zeros().transposed(); });
    }
  }

  ZeroStorage storage_;
  Settings settings_;
  bool static_groups_;
  ModuleList rules_;
  /// For each rule.
  std::vector<std::optional<Settings>> overrides_;
  ModuleList chosen_;
};

}  // namespace

std::unique_ptr<const Reader> gptq_reader(const Declaration& declaration) {
  refuse_extra_steps(declaration);
  return std::make_unique<GptqReader>(declaration);
}

}  // namespace narrowgauge
