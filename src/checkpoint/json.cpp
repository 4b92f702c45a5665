#include "checkpoint/json.h"

#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "checkpoint/mapped_file.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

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
    require<CheckpointError>(keys_by_depth_.back().insert(name).second, file_, ": the key \"", name,
                             "\" appears twice");
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // Drops the parser's error code, and its quotation, which may be binary and of any length.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    cause = cause.substr(cause.find(' ') + 1);
    throw CheckpointError(concat(file_, ": invalid JSON: ", cause));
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

std::string excerpt(const nlohmann::json& value) {
  constexpr std::size_t kMaxLength = 80;
  const std::string text = value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kMaxLength ? text : text.substr(0, kMaxLength) + "...";
}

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
  Screening screening(file);
  nlohmann::json::sax_parse(text, &screening);

  const auto document =
      std::make_shared<const Document>(Document{std::move(file), nlohmann::json::parse(text)});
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
  return {document_, member, (key_.empty() ? "" : key_ + '.').append(key)};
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
  if (present() && value_->is_number_integer()) {
    const auto value = value_->get<std::int64_t>();
    const bool wrapped = value_->is_number_unsigned() && value < 0;
    if (!wrapped && value >= range.least && value <= range.most) {
      return value;
    }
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
