#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "layers/decoder_attention.h"
#include "layers/kv_cache_impl.h"
#include "layers/latent_decoder_attention.h"
#include "layers/mlp.h"
#include "layers/routed_mlp.h"
#include "layers/token_table.h"
#include "model/pass_ranks.h"
#include "model/step_replays.h"
#include "narrowgauge/model.h"

namespace narrowgauge {

using BlockAttention = std::variant<DecoderAttention, LatentDecoderAttention>;
using BlockMlp = std::variant<Mlp, RoutedMlp>;

struct DecoderBlock {
  BlockAttention attention;
  BlockMlp mlp;
};

/// On the model's device, and of one type.
struct EmbeddingTables {
  TokenTable tokens;
  /// Dense.
  std::optional<Tensor> positions = {};
  /// Multiplies the tokens' rows.
  float scale = 1;
};

struct Model::Impl {
  ModelDescription description;
  EmbeddingTables embedding;
  std::vector<DecoderBlock> blocks;
  /// The first block of each format and kind of attention. The others run the same kernels.
  std::vector<std::int64_t> distinct_blocks;
  /// Carries the final norm.
  AdaptedProjection head;
  /// The lengths beyond which a layer rotates by another table, so that keys from before are of no
  /// use after.
  std::vector<std::int64_t> rope_switches;
  /// Beyond this length dynamic RoPE rotates each step by a table of its own.
  std::int64_t steady_rope_length = 0;
  PassRanks ranks = {};
  Parallel parallel = {};

  /// A switch that lies between these two, if there is one.
  [[nodiscard]] std::optional<std::int64_t> rope_switch_between(std::int64_t first,
                                                                std::int64_t second) const;
};

struct Step {
  const Batch& batch;
  KvCache& cache;
  const Tensor& logits;
};

/// `Model::step`, by way of `replays` if there are any.
void run_step(const Model::Impl& model, Context& context, const Step& step,
              StepReplays* replays = nullptr);

/// Adds every step within `limits`.
void prepare_steps(const Model::Impl& model, Preparation& preparation, const KvCache& cache,
                   const StepLimits& limits);

/// Adds the one step that gives the last logits of this batch. For prompts that is far less to
/// compile, and to look through, than every step of up to their size.
void prepare_prompts(const Model::Impl& model, Preparation& preparation, const KvCache& cache,
                     const Batch& batch);

void check_context(std::string_view operation, const ModelDescription& model,
                   const Context& context);

/// Throws, naming `operation`, unless the tokens are in the vocabulary and, after `cached` earlier
/// ones, within the context.
void check_tokens(std::string_view operation, const ModelDescription& model,
                  std::span<const std::int32_t> tokens, std::int64_t cached = 0);

}  // namespace narrowgauge
