#include "checkpoint/json_document.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

#include "checkpoint/json.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

/// JSON has no such numbers. Python writes the bare word, and transformers 5 `{"__float__": WORD}`.
struct NonFinite {
  std::string_view word;
  double value;
};

constexpr std::string_view kNonFiniteTag = "__float__";
constexpr auto kNonFinite = std::to_array<NonFinite>({
    {"Infinity", std::numeric_limits<double>::infinity()},
    {"-Infinity", -std::numeric_limits<double>::infinity()},
    {"NaN", std::numeric_limits<double>::quiet_NaN()},
});

/// The length of the string literal that `text` starts with, or of all of it if that never ends.
std::size_t literal_length(std::string_view text) {
  std::size_t last = 1;
  while (last < text.size() && text[last] != '"') {
    last += text[last] == '\\' ? 2 : 1;
  }
  return std::min(last + 1, text.size());
}

/// Rewrites the bare words, which the parser would refuse, in the tagged form.
std::string tag_non_finite(std::string_view text) {
  std::string tagged;
  tagged.reserve(text.size());
  while (!text.empty()) {
    const auto* number = std::ranges::find_if(
        kNonFinite, [text](const NonFinite& known) { return text.starts_with(known.word); });
    if (number != kNonFinite.end()) {
      tagged += concat("{\"", kNonFiniteTag, "\":\"", number->word, "\"}");
      text.remove_prefix(number->word.size());
    } else {
      const std::size_t length = text.front() == '"' ? literal_length(text) : 1;
      tagged += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return tagged;
}

std::optional<double> tagged_number(const nlohmann::json& object) {
  if (object.size() == 1 && object.contains(kNonFiniteTag)) {
    for (const auto& [word, number] : kNonFinite) {
      if (object.front() == word) {
        return number;
      }
    }
  }
  return std::nullopt;
}

/// The parser's own builder would nest to any depth, let a repeated key win and forget the order.
class TreeBuilder final : public nlohmann::json::json_sax_t {
 public:
  explicit TreeBuilder(JsonDocument& document) : document_(document) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(value); }
  bool binary(binary_t& value) override { return add(value); }

  bool start_array(std::size_t /*elements*/) override { return enter(nlohmann::json::array()); }
  bool end_array() override { return add(leave().value); }

  bool start_object(std::size_t /*elements*/) override { return enter(nlohmann::json::object()); }

  bool key(std::string& name) override {
    if (open_.back().value.contains(name)) {
      throw CheckpointError(
          concat(document_.file, ": the key \"", quotable(name), "\" appears twice"));
    }
    open_.back().keys.push_back(name);
    return true;
  }

  bool end_object() override {
    Container object = leave();
    if (const std::optional<double> number = tagged_number(object.value)) {
      return add(*number);
    }
    // The members are on the heap, where they stay when the object moves.
    document_.key_orders[object.value.get_ptr<nlohmann::json::object_t*>()] =
        std::move(object.keys);
    return add(std::move(object.value));
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // Drops the parser's error code, and its quotation, which may be binary and of any length.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    cause = cause.substr(cause.find(' ') + 1);
    throw CheckpointError(concat(document_.file, ": invalid JSON: ", quotable(cause)));
  }

 private:
  struct Container {
    nlohmann::json value;
    std::vector<std::string> keys = {};
  };

  bool enter(nlohmann::json empty) {
    require<CheckpointError>(open_.size() < Json::kMaxDepth, document_.file,
                             ": JSON is nested more than ", Json::kMaxDepth, " levels deep");
    open_.push_back({.value = std::move(empty)});
    return true;
  }

  Container leave() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  bool add(nlohmann::json value) {
    if (open_.empty()) {
      document_.root = std::move(value);
    } else if (Container& parent = open_.back(); parent.value.is_array()) {
      parent.value.push_back(std::move(value));
    } else {
      parent.value[parent.keys.back()] = std::move(value);
    }
    return true;
  }

  JsonDocument& document_;
  std::vector<Container> open_;
};

}  // namespace

JsonDocument parse_document(std::string_view text, std::string file) {
  require<CheckpointError>(text.size() <= Json::kMaxBytes, file, ": ", text.size(),
                           " bytes of JSON exceed the limit of ", Json::kMaxBytes);
  require<CheckpointError>(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), file,
                           ": must be saved as UTF-8, but is UTF-16");
  JsonDocument document = {.file = std::move(file)};
  TreeBuilder builder(document);
  nlohmann::json::sax_parse(tag_non_finite(text), &builder);
  return document;
}

std::string shortened(std::string_view text, std::size_t most) {
  return std::string(text.substr(0, most)).append(text.size() > most ? "..." : "");
}

std::string quotable(std::string_view text) {
  constexpr std::size_t kMaxLength = 200;
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  std::string line = shortened(text, kMaxLength);
  std::ranges::replace_if(line, is_control, '?');
  return line;
}

}  // namespace narrowgauge
