#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/weight_source.h"
#include "model/block_plan.h"
#include "model/pass_ranks.h"
#include "narrowgauge/model.h"

// A plan says which tensors become which layers, in what format and on what device. Making one
// checks every name and shape and reads only small tensors, so a bad checkpoint fails before any
// work.
namespace narrowgauge {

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
  PassRanks ranks = {};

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

/// One block of such a plan, from a source that may since have changed.
[[nodiscard]] BlockPlan plan_block(const DecoderPlan& plan, std::int64_t index,
                                   const WeightSource& source);

/// For the device that the options name, or else the first GPU that will do, or else the CPU.
[[nodiscard]] DecoderPlan plan_decoder(const DecoderConfig& config, const WeightSource& source,
                                       const LoadOptions& options);

[[nodiscard]] ModelDescription describe(const DecoderPlan& plan);

}  // namespace narrowgauge
