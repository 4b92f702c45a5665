#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "layers/activations.h"
#include "narrowgauge/parallel.h"

// What ranks exchange before a model's first block and after its last, through `Scratch::split`.
namespace narrowgauge {

[[nodiscard]] inline bool is_split(const Parallel& parallel) {
  return parallel.tensor || parallel.expert || parallel.context;
}

/// Each tensor rank has some rows of the embedding, and the same rows of the head.
struct VocabularySplit {
  /// Is given the place for this rank's result.
  using Write = std::function<void(const Matrix& output)>;

  std::shared_ptr<Collectives> ranks;
  std::vector<Interval> shares;

  /// Makes each token a row of this rank's table, which is any row if another rank has the token.
  /// `picks` gets what `embed` needs to tell them apart.
  void localise(std::span<std::int32_t> tokens, std::span<std::int32_t> picks) const;

  /// `picks` is on the device.
  void embed(Context& context, const Write& look_up, const std::int32_t* picks,
             const Activations& hidden, std::int64_t columns) const;
  void prepare_embed(Preparation& preparation, const CallShape& call, std::int64_t columns) const;

  void join_logits(Context& context, const Write& multiply, std::int64_t rows,
                   const Matrix& logits) const;
  void prepare_logits(Preparation& preparation, std::int64_t rows) const;
};

/// Each context rank takes a run of a chunk's rows through the blocks.
struct TokenSplit {
  std::shared_ptr<Collectives> ranks;

  /// It may be empty.
  [[nodiscard]] Interval own(std::int64_t rows) const;

  /// Gives this rank the others' rows too.
  void join(Context& context, const Activations& hidden, std::int64_t columns) const;
  void prepare(Preparation& preparation, const CallShape& call, std::int64_t columns) const;
};

struct PassRanks {
  std::optional<VocabularySplit> vocabulary = {};
  std::optional<TokenSplit> tokens = {};

  /// Those that this rank takes through the blocks.
  [[nodiscard]] Interval own_rows(std::int64_t rows) const {
    return tokens ? tokens->own(rows) : Interval{.count = rows};
  }
};

}  // namespace narrowgauge
