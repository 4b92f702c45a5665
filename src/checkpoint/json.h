#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace narrowgauge {

struct JsonDocument;

/// A value in a JSON file, or the absence of one; null counts as absent. It knows where it came
/// from, so a read of the wrong type or range throws a `CheckpointError` naming file and key.
class Json {
 public:
  static constexpr std::size_t kMaxBytes = 100'000'000;
  static constexpr std::size_t kMaxDepth = 64;

  /// Both ends are included.
  struct Range {
    std::int64_t least = 0;
    std::int64_t most = 0;
  };

  /// The top level must be an object, and no object may repeat a key. `Infinity` and `NaN` are
  /// numbers, as in Python.
  [[nodiscard]] static Json parse(std::string_view text, std::string file);
  [[nodiscard]] static Json read(const std::filesystem::path& path);

  [[nodiscard]] bool present() const { return value_ != nullptr; }
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;
  [[nodiscard]] bool is_text() const;
  /// As Python's `bool`: not absent, false, zero or empty.
  [[nodiscard]] bool is_set() const;

  /// The members of an absent object are absent.
  [[nodiscard]] Json operator[](std::string_view key) const;
  /// In the order of the file.
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<Json> items(std::size_t most) const;

  /// This value if it is present, else `other`.
  [[nodiscard]] Json or_else(const Json& other) const { return present() ? *this : other; }

  // Without a fallback, the value must be present.
  [[nodiscard]] std::int64_t integer(Range range, std::optional<std::int64_t> fallback = {}) const;
  /// Above zero and finite, even when rounded to fp32.
  [[nodiscard]] float positive_number(std::optional<float> fallback = {}) const;
  [[nodiscard]] bool boolean(bool fallback) const;
  [[nodiscard]] std::string text(std::optional<std::string_view> fallback = {}) const;

  /// Throws `FILE: "KEY" must RULE, but is VALUE` unless `condition` holds.
  void expect(bool condition, std::string_view rule) const;
  [[noreturn]] void reject(std::string_view rule) const;

 private:
  Json(std::shared_ptr<const JsonDocument> document, const nlohmann::json* value, std::string key);

  std::shared_ptr<const JsonDocument> document_;
  const nlohmann::json* value_;
  /// The way from the top: "rope_scaling.factor".
  std::string key_;
};

}  // namespace narrowgauge
