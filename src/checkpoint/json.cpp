#include "checkpoint/json.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/json_document.h"
#include "checkpoint/mapped_file.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

std::string excerpt(const nlohmann::json& value) {
  constexpr std::size_t kMaxLength = 80;
  if (value.is_number_float() && !std::isfinite(value.get<double>())) {
    return concat(value.get<double>());
  }
  return shortened(value.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/true), kMaxLength);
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

}  // namespace

Json::Json(std::shared_ptr<const JsonDocument> document, const nlohmann::json* value,
           std::string key)
    : document_(std::move(document)),
      value_(value != nullptr && value->is_null() ? nullptr : value),
      key_(std::move(key)) {}

Json Json::parse(std::string_view text, std::string file) {
  const auto document = std::make_shared<const JsonDocument>(parse_document(text, std::move(file)));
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

bool Json::is_object() const {
  return present() && value_->is_object();
}

bool Json::is_text() const {
  return present() && value_->is_string();
}

bool Json::is_set() const {
  if (is_text()) {
    return !text().empty();
  }
  return present() && !value_->empty() && *value_ != false && *value_ != 0;
}

Json Json::operator[](std::string_view key) const {
  expect(!present() || is_object(), "be an object");
  const nlohmann::json* member = present() && value_->contains(key) ? &value_->at(key) : nullptr;
  return {document_, member, (key_.empty() ? "" : key_ + '.') + quotable(key)};
}

std::vector<std::string> Json::keys() const {
  expect(is_object(), "be an object");
  const auto& keys = document_->key_orders.at(value_->get_ptr<const nlohmann::json::object_t*>());
  return {keys.begin(), keys.end()};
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
  expect(is_text(), "be a string");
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
