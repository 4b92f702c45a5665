#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "model/sweep.h"
#include "quantize/part_draft.h"
#include "quantize/probe.h"
#include "quantize/token_rows.h"

namespace narrowgauge {

/// What all the parts of one model are quantized with.
struct Workshop {
  const Recipe& recipe;
  const DecoderPlan& plan;
  const WeightSource& source;
  ModuleFormats& formats;
  Context& context;
  /// Null if nothing is calibrated.
  Sweep* sweep = nullptr;
};

/// Makes one part of the output. Each layer is observed as the source has it, and then quantized.
/// The sweep goes on through the result, so that the next layer sees the errors so far.
class BlockQuantizer {
 public:
  explicit BlockQuantizer(const Workshop& workshop);

  // Call one of these, once.
  void quantize_block(std::int64_t index);
  void quantize_head();

  [[nodiscard]] OutputPart& part() { return draft_.part(); }

  /// The experts that got no token, and so were rounded without calibration.
  [[nodiscard]] const std::vector<std::string>& unreached_experts() const { return unreached_; }

 private:
  using Probes = std::map<Tap, Probe>;

  void quantize_attention(const BlockPlan& block);
  void quantize_mlp(const MlpPlan& plan);
  void quantize_mixture(const MixturePlan& plan);
  void quantize_expert(const MlpPlan& plan, bool interleaved, const Sites& sites,
                       const TokenRows& rows);

  /// Takes each site through all the steps, and drops its probe. If it has one among `ranges` too,
  /// that gives its input scales.
  void settle(const Sites& sites, Probes& probes, Probes ranges = {});

  [[nodiscard]] Probe probe_for(const Site& site, InputStatistics::Detail detail) const;
  [[nodiscard]] Probes probes_for(const Sites& sites) const;
  /// None without a sweep.
  [[nodiscard]] TokenRows all_rows() const;
  void show(const TokenRows& rows, const std::function<void(const Activations&)>& visit) const;
  void observe(const Mlp& mlp, const TokenRows& rows, Probes& probes) const;

  Workshop shop_;
  PartDraft draft_;
  std::vector<std::string> unreached_;
};

}  // namespace narrowgauge
