#pragma once

#include <map>
#include <span>
#include <vector>

#include "quantize/methods/static_scales.h"
#include "quantize/rescaling.h"

namespace narrowgauge {

/// One part of the output, as a recipe's methods are applied to its sites. A site is smoothed, gets
/// its input scales, and is rounded, in that order. If some of its readers have been through a step
/// as part of a larger site, they keep that result.
class PartDraft {
 public:
  /// Floats that the source does not have as such get `model_type`.
  PartDraft(const Recipe& recipe, const WeightSource& source, DType model_type);
  PartDraft(const PartDraft&) = delete;
  PartDraft& operator=(const PartDraft&) = delete;
  ~PartDraft() = default;

  [[nodiscard]] OutputPart& part() { return part_; }

  /// What the steps need to know about an input with these readers.
  [[nodiscard]] InputStatistics::Detail detail_for(const Site& site) const;

  /// Does nothing unless the recipe smooths. The statistics follow the change.
  void smooth(const Site& site, InputStatistics& inputs);

  /// Has other statistics of the site follow it too.
  void follow_smoothing(const Site& site, InputStatistics& inputs) const;

  void fix_input_scales(const Site& site, const InputStatistics& inputs);

  /// For the attention that makes its values in the last rows of `value_module`, once that has been
  /// smoothed.
  void fix_cache_scales(const Module& value_module, const InputStatistics& keys,
                        InputStatistics& values);

  void round(std::span<const Module> readers, const InputStatistics& inputs);

 private:
  [[nodiscard]] std::vector<WeightJob> jobs_for(const std::vector<const Module*>& modules) const;
  [[nodiscard]] std::vector<float> find_scales(const Site& site,
                                               const InputStatistics& inputs) const;
  [[nodiscard]] QuantizedWeight round_alone(const WeightJob& job,
                                            const InputStatistics& inputs) const;
  void add(const Module& module, const QuantizedWeight& weight);
  void add_floats(const Module& module);

  const Recipe& recipe_;
  DType model_type_;
  OutputPart part_;
  Rescaling rescaling_;
  std::map<SourceModule, InputScale> input_scales_;
};

}  // namespace narrowgauge
