#pragma once

#include <cstddef>
#include <cstdint>

#include "layers/dispatch.h"
#include "ops/cache_append.h"

namespace narrowgauge {

/// The rows of a call of attention, as in `CacheAppend` and `Attend`. Those of no use to it are not
/// touched.
struct AttentionRows {
  Matrix queries = {};
  Matrix keys = {};
  Matrix values = {};
  Matrix prepared_queries = {};
  Matrix output = {};
  /// Dense.
  Matrix log_sums = {};
};

/// What decides the exchanges of such a call.
struct ExchangeCall {
  /// Of the whole batch, padding included.
  std::int64_t rows = 0;
  DType dtype = DType::f32;
  CacheAppend::Parts parts = CacheAppend::Parts::all;
  bool log_sums = false;
};

/// Turns a context rank's run of rows into rows for the whole batch, and their results back. Those
/// lie in the caller's `memory` from `begin` to `finish`, each of which takes `Scratch::prologue`.
class TokenExchange {
 public:
  virtual ~TokenExchange() = default;

  /// Of `memory`.
  [[nodiscard]] virtual std::int64_t bytes(const ExchangeCall& call) const = 0;

  /// The prepared queries and the output that it returns are aligned.
  [[nodiscard]] virtual AttentionRows begin(Context& context, const ExchangeCall& call,
                                            const AttentionRows& own, std::byte* memory) const = 0;

  /// Writes the output and the log-sums of `own`.
  virtual void finish(Context& context, const ExchangeCall& call, const AttentionRows& own,
                      std::byte* memory) const = 0;

  /// Adds exactly this call, but for `memory`.
  virtual void prepare(Preparation& preparation, const ExchangeCall& call) const = 0;
};

}  // namespace narrowgauge
