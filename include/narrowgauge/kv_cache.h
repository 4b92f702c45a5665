#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "narrowgauge/context.h"
#include "narrowgauge/device.h"
#include "narrowgauge/dtype.h"

namespace narrowgauge {

/// What one attention layer keeps of each token.
struct CacheLayer {
  std::int64_t key_value_heads = 1;
  std::int64_t key_size = 64;
  /// If it is less than a key's.
  std::optional<std::int64_t> value_size = {};
  /// Whether a value is the first channels of its key, and is not stored apart.
  bool latent = false;

  /// `i8` or `e4m3`. By default, keys and values keep the activations' type.
  std::optional<DType> codes = {};
  /// Calibrated scales that multiply the codes: one, or one for each head. Without them, each token
  /// gets its own for each head. A latent layer has no `value_scales`.
  std::vector<float> key_scales = {};
  std::vector<float> value_scales = {};

  /// The most keys that a token sees, its own and the sink tokens included. Pages behind it are
  /// freed.
  std::optional<std::int64_t> window = {};
  /// So many of the window's keys are the sequence's first, which stay.
  std::int64_t sink_tokens = 0;

  bool operator==(const CacheLayer&) const = default;
};

struct CacheOptions {
  /// The tokens that the cache can hold, however they are spread over its sequences.
  std::int64_t tokens = 0;
  /// Sequences are numbered from 0, and start empty.
  std::int64_t sequences = 1;
  /// A power of two, 16 or more.
  std::int64_t page_tokens = 64;
  /// Gives each sequence one page of its own, in which it may grow to `tokens`. Its size is that,
  /// rounded up to a power of two, and nothing is freed behind a window.
  bool contiguous = false;
  /// Beside its windows, a windowed layer has room for so many new tokens in one batch.
  std::int64_t batch_tokens = 4096;
  /// It also keeps enough for a sequence to be cut back by so many tokens.
  std::int64_t rewind_tokens = 64;
};

/// The keys and values of several sequences in several layers. Sequences take pages from a pool as
/// they grow, by an `AttentionBatch` or by `Model::step`. One thread may use it at a time.
class KvCache {
 public:
  /// `dtype` is that of the activations.
  KvCache(Device device, DType dtype, std::vector<CacheLayer> layers, const CacheOptions& options);

  KvCache(KvCache&&) noexcept;
  KvCache& operator=(KvCache&&) noexcept;
  KvCache(const KvCache&) = delete;
  KvCache& operator=(const KvCache&) = delete;
  ~KvCache();

  [[nodiscard]] Device device() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] const std::vector<CacheLayer>& layers() const;
  [[nodiscard]] std::int64_t sequences() const;
  [[nodiscard]] std::int64_t bytes() const;

  /// The pages of a layer, which are numbered from 0.
  [[nodiscard]] std::int64_t pages(std::int64_t layer = 0) const;

  /// The tokens of a sequence, those behind a window included.
  [[nodiscard]] std::int64_t length(std::int64_t sequence) const;

  /// Forgets all but a sequence's first `length` tokens, and gives their pages back. It refuses if
  /// the window there has been freed, which it has not within `rewind_tokens` of the greatest
  /// length, nor within the cache's latest batch.
  void truncate(std::int64_t sequence, std::int64_t length);

  /// Empties a sequence, so that its number can serve another.
  void release(std::int64_t sequence) { truncate(sequence, 0); }

  /// Like `truncate`, but the accepted `path` of a draft tree is kept too, and moved up in stream
  /// order. It counts from the token at `length`, and ascends.
  void keep_path(Context& context, std::int64_t sequence, std::int64_t length,
                 std::span<const std::int32_t> path);

  /// Makes `destination` hold what `source` holds, in place of its own tokens. The two share their
  /// pages, and a batch copies a shared page before it writes to it.
  void fork(std::int64_t source, std::int64_t destination);

  /// Forks all at once, for beam search: sequence s gets what `parents[s]` held.
  void reorder(std::span<const std::int64_t> parents);

  class Impl;
  /// For the library's own use.
  [[nodiscard]] Impl& impl() { return *impl_; }
  [[nodiscard]] const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace narrowgauge
