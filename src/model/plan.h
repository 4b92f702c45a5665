#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/weight_source.h"
#include "layers/decoder_attention.h"
#include "model/decoder_config.h"
#include "model/module_planner.h"
#include "narrowgauge/model.h"

// A plan says which tensors become which layers, in what format and on what device. Making one
// checks every name and shape and reads only small tensors, so a bad checkpoint fails before any
// work.
namespace narrowgauge {

struct BlockPlan {
  DecoderAttentionSpec attention;
  ProjectionPlan qkv;
  ProjectionPlan output;
  ProjectionPlan up;
  ProjectionPlan down;
  /// Of each head. Both or neither.
  std::optional<NormPlan> query_norm = {};
  std::optional<NormPlan> key_norm = {};
  /// Of what is added to the hidden states.
  std::optional<NormPlan> output_norm = {};
  std::optional<NormPlan> down_norm = {};
  CacheLayer cache = {};

  [[nodiscard]] std::vector<const ProjectionPlan*> projections() const {
    return {&qkv, &output, &up, &down};
  }
};

struct DecoderPlan {
  DecoderConfig config;
  Device device;
  DType dtype = DType::f32;
  DType checkpoint_dtype = DType::f32;
  std::int64_t max_context = 0;
  std::optional<DType> checkpoint_cache_codes = {};

  EmbeddingPlan embedding = {};
  std::vector<BlockPlan> blocks = {};
  ProjectionPlan head = {};

  std::int64_t parameters = 0;
  std::string device_reason = {};
  std::vector<std::string> warnings = {};
  std::vector<std::string> unused_tensors = {};
};

/// The one that the checkpoint uses.
[[nodiscard]] ModuleNames::Root find_root(const ModuleNames& names, const WeightSource& source);

/// For `device`, whatever the options say; it need not be present.
[[nodiscard]] DecoderPlan plan_for_device(const DecoderConfig& config, const WeightSource& source,
                                          const LoadOptions& options, Device device);

/// For the device that the options name, or else the first GPU that will do, or else the CPU.
[[nodiscard]] DecoderPlan plan_decoder(const DecoderConfig& config, const WeightSource& source,
                                       const LoadOptions& options);

[[nodiscard]] ModelDescription describe(const DecoderPlan& plan);

}  // namespace narrowgauge
