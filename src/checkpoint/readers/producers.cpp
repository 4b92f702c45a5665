#include "checkpoint/readers/producers.h"

#include <algorithm>
#include <cctype>
#include <sstream>

#include "checkpoint/packed_codes.h"
#include "formats/limits.h"

namespace narrowgauge {

Json Declaration::side_settings() const {
  const std::filesystem::path path = folder / "quantize_config.json";
  return is_listed(path) ? Json::read(path) : Json::parse("{}", path);
}

void refuse_extra_steps(const Declaration& declaration) {
  for (const Json& settings : {declaration.settings, declaration.side_settings()}) {
    const Json rotation = settings["rotation"];
    rotation.expect(!rotation.present(), "be absent, as activations are not rotated");
    const Json adapter = settings["adapter"];
    adapter.expect(is_empty(adapter), "be absent, as adapters are not applied");
  }
}

bool is_empty(const Json& object) {
  return !object.present() || object.keys().empty();
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char byte) { return std::tolower(byte); });
  return text;
}

std::vector<Json> items_of(const Json& value) {
  if (value.is_list()) {
    return value.items(ModuleList::kMaxEntries);
  }
  return std::vector<Json>(value.present() ? 1 : 0, value);
}

std::string read_choice(const Json& value, std::initializer_list<std::string_view> choices,
                        std::optional<std::string_view> fallback) {
  std::string choice = lower_case(value.text(fallback));
  if (std::ranges::count(choices, choice) == 0) {
    value.reject(concat(choices.size() > 1 ? "be one of " : "be ", comma_separated(choices)));
  }
  return choice;
}

std::int64_t read_group_size(const Json& value, std::optional<std::int64_t> fallback) {
  if (!value.present() && fallback) {
    return *fallback;
  }
  const std::int64_t size = value.integer({-1, kMaxExtent});
  value.expect(size != 0, "be positive, or -1 for a whole row");
  return size == -1 ? Block::kWhole : size;
}

Block read_block(const Json& value) {
  constexpr Json::Range kExtent = {1, kMaxExtent};
  constexpr std::string_view kRule = "give a block's rows and columns";
  if (value.is_list()) {
    const std::vector<Json> extents = value.items(2);
    value.expect(extents.size() == 2, kRule);
    return {.rows = extents[0].integer(kExtent), .columns = extents[1].integer(kExtent)};
  }
  value.expect(value.is_text(), kRule);
  Block block;
  char cross = 0;
  std::istringstream text(value.text());
  text >> block.rows >> cross >> block.columns;
  value.expect(!text.fail() && text.eof() && cross == 'x' &&
                   std::min(block.rows, block.columns) >= kExtent.least &&
                   std::max(block.rows, block.columns) <= kExtent.most,
               kRule);
  return block;
}

DType read_model_type(const Json& config) {
  const std::string name = config["dtype"].or_else(config["torch_dtype"]).text("");
  return name == "float16" || name == "float32" ? dtype_named(name) : DType::bf16;
}

std::string read_kv_cache(const Json& scheme) {
  if (!scheme.present() || scheme.is_text()) {
    return lower_case(scheme.text(""));
  }
  return concat(scheme["symmetric"].boolean(true) ? "" : "asymmetric ",
                scheme["type"].text("int") == "int" ? "int" : "fp",
                scheme["num_bits"].integer({1, 32}, 8));
}

std::vector<std::string> width_traits(int bits) {
  const DType element = BitFields{.bits = bits}.element();
  if (bits == bit_width(element)) {
    return {};
  }
  return {concat(bits, " bits, widened to ", element)};
}

}  // namespace narrowgauge
