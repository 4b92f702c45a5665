#include <algorithm>
#include <tuple>

#include "core/check.h"
#include "model/plan.h"

namespace narrowgauge {
namespace {

constexpr std::int64_t kMebibyte = std::int64_t{1} << 20;
/// A model "fits" if it leaves room for a cache of this many tokens, and for scratch.
constexpr std::int64_t kTypicalContext = 4096;
constexpr std::int64_t kScratchAllowance = 512 * kMebibyte;

struct Verdict {
  bool suitable = false;
  std::string reason;
};

Verdict judge(const Runtime& gpu, const ModelDescription& model) {
  const Hardware& hardware = gpu.hardware();
  const std::string name = concat(model.device, " (", hardware.name, ')');
  try {
    for (const ProjectionDescription& projection : model.projections) {
      std::ignore = projection.explain(1, hardware);
    }
  } catch (const InvalidArgument& refusal) {
    return {.suitable = false, .reason = concat(name, " cannot run the model: ", refusal.what())};
  }

  const std::int64_t cached_tokens = std::min(model.max_context, kTypicalContext);
  const std::int64_t needed =
      model.weight_bytes + cached_tokens * model.cache_bytes_per_token + kScratchAllowance;
  const std::int64_t available = gpu.free_bytes();
  return {
      .suitable = needed <= available,
      .reason = concat("the model needs about ", needed / kMebibyte, " MiB, and ", name, " has ",
                       available / kMebibyte, " MiB free"),
  };
}

}  // namespace

DecoderPlan plan_decoder(const DecoderConfig& config, const WeightSource& source,
                         const LoadOptions& options) {
  if (options.device) {
    return plan_for_device(config, source, options, *options.device);
  }

  require(!is_split(options.parallel),
          "load: a model that is split among ranks needs this rank's device, got none");

  std::string objections;
  try {
    // Ends at the first GPU that is absent.
    for (int index = 0;; ++index) {
      const Runtime& gpu = runtime_of(Device::cuda(index));
      DecoderPlan plan = plan_for_device(config, source, options, Device::cuda(index));
      const Verdict verdict = judge(gpu, describe(plan));
      if (verdict.suitable) {
        plan.device_reason = verdict.reason;
        return plan;
      }
      objections += concat(objections.empty() ? "" : "; ", verdict.reason);
    }
  } catch (const DeviceError& error) {
    if (objections.empty()) {
      objections = concat("no GPU can be used: ", error.what());
    }
  }

  DecoderPlan plan = plan_for_device(config, source, options, Device::cpu());
  plan.device_reason = objections;
  return plan;
}

}  // namespace narrowgauge
