#include "checkpoint/json.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "checkpoint/mapped_file.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

constexpr std::size_t kMaxQuotedKey = 200;
constexpr std::size_t kMaxQuotedValue = 80;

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

void untag_non_finite(nlohmann::json& root) {
  std::vector<nlohmann::json*> pending = {&root};
  while (!pending.empty()) {
    nlohmann::json& value = *pending.back();
    pending.pop_back();
    if (value.size() == 1 && value.contains(kNonFiniteTag) && value.front().is_string()) {
      const auto* number =
          std::ranges::find(kNonFinite, value.front().get<std::string>(), &NonFinite::word);
      if (number != kNonFinite.end()) {
        value = number->value;
        continue;
      }
    }
    for (nlohmann::json& member : value) {
      if (member.is_structured()) {
        pending.push_back(&member);
      }
    }
  }
}

std::string shortened(std::string_view text, std::size_t most) {
  return std::string(text.substr(0, most)).append(text.size() > most ? "..." : "");
}

/// Every value keeps the keys that lead to it, so they must be short. They also must not break a
/// message's line.
std::string excerpt_of_key(std::string_view key) {
  std::string text = shortened(key, kMaxQuotedKey);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' '; }, '?');
  return text;
}

std::string excerpt(const nlohmann::json& value) {
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return concat(value.get<double>());
  }
  return shortened(value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true), kMaxQuotedValue);
}

/// A size that was computed in Python may have been saved as 8192.0.
std::optional<std::int64_t> whole_number(const nlohmann::json& value) {
  constexpr double kExactBelow = 0x1p53;
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    const bool whole = std::abs(number) < kExactBelow && std::trunc(number) == number;
    return whole ? std::optional(static_cast<std::int64_t>(number)) : std::nullopt;
  }
  const bool wraps = value.is_number_unsigned() && value.get<std::int64_t>() < 0;
  return value.is_number() && !wraps ? std::optional(value.get<std::int64_t>()) : std::nullopt;
}

/// A first pass that builds no tree. It finds what the parser would miss (repeated keys), what
/// would cost it too much (depth), and syntax errors.
class Screening final : public nlohmann::json::json_sax_t {
 public:
  explicit Screening(std::string_view file) : file_(file) {}

  bool start_object(std::size_t /*elements*/) override { return enter(); }
  bool start_array(std::size_t /*elements*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    if (!keys_by_depth_.back().insert(name).second) {
      throw CheckpointError(
          concat(file_, ": the key \"", excerpt_of_key(name), "\" appears twice"));
    }
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // Drops the parser's error code, and its quotation, which may be binary and of any length.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    cause = cause.substr(cause.find(' ') + 1);
    throw CheckpointError(concat(file_, ": invalid JSON: ", shortened(cause, kMaxQuotedKey)));
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(number_integer_t /*value*/) override { return true; }
  bool number_unsigned(number_unsigned_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(binary_t& /*value*/) override { return true; }

 private:
  bool enter() {
    require<CheckpointError>(keys_by_depth_.size() < Json::kMaxDepth, file_,
                             ": JSON is nested more than ", Json::kMaxDepth, " levels deep");
    keys_by_depth_.emplace_back();
    return true;
  }

  bool leave() {
    keys_by_depth_.pop_back();
    return true;
  }

  std::string_view file_;
  std::vector<std::set<std::string>> keys_by_depth_;
};

}  // namespace

struct Json::Document {
  std::string file;
  nlohmann::json root;
};

Json::Json(std::shared_ptr<const Document> document, const nlohmann::json* value, std::string key)
    : document_(std::move(document)),
      value_(value != nullptr && value->is_null() ? nullptr : value),
      key_(std::move(key)) {}

Json Json::parse(std::string_view text, std::string file) {
  require<CheckpointError>(text.size() <= kMaxBytes, file, ": ", text.size(),
                           " bytes of JSON exceed the limit of ", kMaxBytes);
  require<CheckpointError>(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), file,
                           ": must be saved as UTF-8, but is UTF-16");
  const std::string strict = tag_non_finite(text);
  Screening screening(file);
  nlohmann::json::sax_parse(strict, &screening);

  nlohmann::json root = nlohmann::json::parse(strict);
  untag_non_finite(root);
  const auto document =
      std::make_shared<const Document>(Document{std::move(file), std::move(root)});
  require<CheckpointError>(document->root.is_object(), document->file,
                           ": must hold a JSON object, but holds ", document->root.type_name());
  return {document, &document->root, ""};
}

Json Json::read(const std::filesystem::path& path) {
  return parse(MappedFile(path).contents(), path.string());
}

bool Json::is_list() const {
  return present() && value_->is_array();
}

Json Json::operator[](std::string_view key) const {
  expect(!present() || value_->is_object(), "be an object");
  const nlohmann::json* member = present() && value_->contains(key) ? &value_->at(key) : nullptr;
  return {document_, member, (key_.empty() ? "" : key_ + '.') + excerpt_of_key(key)};
}

std::vector<std::string> Json::keys() const {
  expect(present() && value_->is_object(), "be an object");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) {
    keys.push_back(member.key());
  }
  return keys;
}

std::vector<Json> Json::items(std::size_t most) const {
  if (!is_list() || value_->size() > most) {
    reject(concat("be a list of at most ", most, " items"));
  }
  std::vector<Json> items;
  for (const nlohmann::json& item : *value_) {
    items.push_back({document_, &item, key_ + '[' + std::to_string(items.size()) + ']'});
  }
  return items;
}

std::int64_t Json::integer(Range range, std::optional<std::int64_t> fallback) const {
  if (!present() && fallback) {
    return *fallback;
  }
  const std::optional<std::int64_t> value = present() ? whole_number(*value_) : std::nullopt;
  if (value && *value >= range.least && *value <= range.most) {
    return *value;
  }
  reject(concat("be an integer from ", range.least, " to ", range.most));
}

float Json::positive_number(std::optional<float> fallback) const {
  if (!present() && fallback) {
    return *fallback;
  }
  const double value = present() && value_->is_number() ? value_->get<double>() : 0;
  expect(value >= std::numeric_limits<float>::min() && value <= std::numeric_limits<float>::max(),
         "be a positive number within the range of float32");
  return static_cast<float>(value);
}

bool Json::boolean(bool fallback) const {
  expect(!present() || value_->is_boolean(), "be true or false");
  return present() ? value_->get<bool>() : fallback;
}

std::string Json::text(std::optional<std::string_view> fallback) const {
  if (!present() && fallback) {
    return std::string(*fallback);
  }
  expect(present() && value_->is_string(), "be a string");
  return value_->get<std::string>();
}

void Json::expect(bool condition, std::string_view rule) const {
  if (!condition) {
    reject(rule);
  }
}

void Json::reject(std::string_view rule) const {
  throw CheckpointError(concat(document_->file, ": \"", key_, "\" must ", rule, ", but is ",
                               present() ? excerpt(*value_) : "missing"));
}

}  // namespace narrowgauge
