#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace narrowgauge {

/// A batch lengthens its sequences before any layer has run. This knows which tokens a layer has
/// yet to store, so that a call that was refused or skipped cannot leave another text's keys in
/// their place. Its arguments are taken on trust.
class StoreLog {
 public:
  StoreLog(std::int64_t sequences, std::int64_t layers) : sequences_(sequences), layers_(layers) {}

  /// Every layer has yet to store the sequence's tokens from this one on.
  void expect(std::int64_t sequence, std::int64_t first_token);

  /// The layer has stored them.
  void settle(std::int64_t sequence, std::int64_t layer);

  [[nodiscard]] std::optional<std::int64_t> first_missing(std::int64_t sequence,
                                                          std::int64_t layer) const;

  // These follow the changes of a cache.
  void truncate(std::int64_t sequence, std::int64_t length);
  void keep_path(std::int64_t sequence, std::int64_t length, std::span<const std::int32_t> path);
  void fork(std::int64_t source, std::int64_t destination);
  void reorder(std::span<const std::int64_t> parents);

 private:
  static constexpr std::int64_t kNone = INT64_MAX;

  /// Empty as long as nothing has been expected.
  [[nodiscard]] std::span<std::int64_t> row(std::int64_t sequence);

  std::int64_t sequences_;
  std::int64_t layers_;
  /// `[sequences, layers]`, from the first `expect` on.
  std::vector<std::int64_t> first_missing_;
};

}  // namespace narrowgauge
