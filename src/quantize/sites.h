#pragma once

#include <optional>
#include <vector>

#include "layers/observer.h"
#include "model/plan.h"
#include "quantize/methods/column_scales.h"
#include "quantize/module_formats.h"

namespace narrowgauge {

/// Rows of a module whose outputs are linear in them all the way to a site.
struct Producer {
  Module module;
  ColumnSources rows;
};

/// An input, and the modules that read it. It can be rescaled if it has a norm or a producer.
struct Site {
  /// Where the layer shows it, if it does.
  std::optional<Tap> tap;
  std::vector<Module> readers;
  /// What lies between the tap and the readers.
  std::optional<NormPlan> norm = {};
  std::optional<Producer> producer = {};

  [[nodiscard]] std::int64_t columns() const { return readers.front().stored.spec.k; }
  [[nodiscard]] bool has_quantized_readers() const;
  [[nodiscard]] bool needs_input_scales() const;
};

/// Of one layer. Each of its modules reads one, and a producer's comes after the one that it feeds.
using Sites = std::vector<Site>;

struct MixtureSites {
  /// The router and any gate of the shared expert.
  std::vector<Module> routers;
  /// With the first products of all experts among its readers.
  Site input;
  /// The routed ones, and then any shared one.
  std::vector<Sites> experts;
};

[[nodiscard]] Sites attention_sites(const AttentionPlan& plan, ModuleFormats& formats);
[[nodiscard]] Sites mlp_sites(const MlpPlan& plan, ModuleFormats& formats,
                              const Widths& expert_inputs = {});
[[nodiscard]] MixtureSites mixture_sites(const MixturePlan& plan, ModuleFormats& formats);
[[nodiscard]] Site head_site(const DecoderPlan& plan, const WeightSource& source,
                             ModuleFormats& formats);

/// Each once.
[[nodiscard]] std::vector<Module> block_modules(const BlockPlan& plan, ModuleFormats& formats);

}  // namespace narrowgauge
