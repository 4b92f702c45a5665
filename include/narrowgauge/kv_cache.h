#pragma once

#include <cstdint>
#include <memory>

#include "narrowgauge/device.h"

namespace narrowgauge {

struct CacheOptions {
  /// The tokens that the cache can hold, however they are spread over its sequences.
  std::int64_t tokens = 0;
  /// Sequences are numbered from 0, and start empty.
  std::int64_t sequences = 1;
};

/// The keys and values of several sequences, which take pages from one pool as they grow. Made by
/// `Model::make_cache`, and used by one thread at a time.
class KvCache {
 public:
  KvCache(KvCache&&) noexcept;
  KvCache& operator=(KvCache&&) noexcept;
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;
  ~KvCache();

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t sequences() const;
  [[nodiscard]] std::int64_t bytes() const;

  /// The tokens that a sequence holds.
  [[nodiscard]] std::int64_t length(std::int64_t sequence) const;

  /// Forgets all but a sequence's first `length` tokens, and gives their pages back.
  void truncate(std::int64_t sequence, std::int64_t length);

  /// Empties a sequence, so that its number can serve another.
  void release(std::int64_t sequence) { truncate(sequence, 0); }

  /// Makes `destination` hold what `source` holds, in place of its own tokens. The two share their
  /// pages, and a step copies a shared page before it writes to it.
  void fork(std::int64_t source, std::int64_t destination);

  class Impl;
  /// For the library's own use.
  explicit KvCache(std::unique_ptr<Impl> impl);
  [[nodiscard]] Impl& impl() { return *impl_; }
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace narrowgauge
