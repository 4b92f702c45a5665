#include "layers/store_log.h"

#include <algorithm>

namespace narrowgauge {

void StoreLog::expect(std::int64_t sequence, std::int64_t first_token) {
  first_missing_.resize(sequences_ * layers_, kNone);
  for (std::int64_t& first : row(sequence)) {
    first = std::min(first, first_token);
  }
}

void StoreLog::settle(std::int64_t sequence, std::int64_t layer) {
  row(sequence)[layer] = kNone;
}

std::optional<std::int64_t> StoreLog::first_missing(std::int64_t sequence,
                                                    std::int64_t layer) const {
  if (first_missing_.empty() || first_missing_[sequence * layers_ + layer] == kNone) {
    return std::nullopt;
  }
  return first_missing_[sequence * layers_ + layer];
}

void StoreLog::truncate(std::int64_t sequence, std::int64_t length) {
  keep_path(sequence, length, {});
}

void StoreLog::keep_path(std::int64_t sequence, std::int64_t length,
                         std::span<const std::int32_t> path) {
  for (std::int64_t& first : row(sequence)) {
    if (first >= length && first != kNone) {
      const auto kept = std::ranges::lower_bound(path, first - length);
      first = kept == path.end() ? kNone : length + (kept - path.begin());
    }
  }
}

void StoreLog::fork(std::int64_t source, std::int64_t destination) {
  if (source != destination) {
    std::ranges::copy(row(source), row(destination).begin());
  }
}

void StoreLog::reorder(std::span<const std::int64_t> parents) {
  StoreLog before = *this;
  for (std::int64_t sequence = 0; sequence < std::ssize(parents); ++sequence) {
    std::ranges::copy(before.row(parents[sequence]), row(sequence).begin());
  }
}

std::span<std::int64_t> StoreLog::row(std::int64_t sequence) {
  if (first_missing_.empty()) {
    return {};
  }
  return std::span(first_missing_).subspan(sequence * layers_, layers_);
}

}  // namespace narrowgauge
