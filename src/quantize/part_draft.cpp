#include "quantize/part_draft.h"

#include <optional>
#include <utility>

#include "core/check.h"
#include "formats/numbers.h"
#include "formats/weight_draft.h"
#include "quantize/methods/clipping.h"
#include "quantize/methods/gptq.h"
#include "quantize/token_rows.h"

namespace narrowgauge {
namespace {

/// A norm's scales are chosen for no more of its readers than these, as a mixture has hundreds.
constexpr std::int64_t kSearchedModules = 16;

std::vector<const Module*> quantized_among(std::span<const Module> modules) {
  std::vector<const Module*> quantized;
  for (const Module& module : modules) {
    if (module.is_quantized()) {
      quantized.push_back(&module);
    }
  }
  return quantized;
}

}  // namespace

PartDraft::PartDraft(const Recipe& recipe, const WeightSource& source, DType model_type)
    : recipe_(recipe), model_type_(model_type), rescaling_(source, part_.tensors) {}

InputStatistics::Detail PartDraft::detail_for(const Site& site) const {
  const bool weighs_pairs = recipe_.method == Method::gptq || recipe_.method == Method::awq;
  return weighs_pairs && site.has_quantized_readers() ? InputStatistics::Detail::hessian
                                                      : InputStatistics::Detail::columns;
}

void PartDraft::smooth(const Site& site, InputStatistics& inputs) {
  const Module& first = site.readers.front();
  if (recipe_.smooths() && (site.norm || site.producer) && site.has_quantized_readers() &&
      rescaling_.column_scales(first).empty()) {
    rescaling_.apply(site, blaming(first.stored, [&] { return find_scales(site, inputs); }));
  }
  follow_smoothing(site, inputs);
}

void PartDraft::follow_smoothing(const Site& site, InputStatistics& inputs) const {
  if (const std::span scales = rescaling_.column_scales(site.readers.front()); !scales.empty()) {
    inputs.divide_columns(scales);
  }
}

void PartDraft::fix_input_scales(const Site& site, const InputStatistics& inputs) {
  if (!site.needs_input_scales()) {
    return;
  }
  const ColumnSummary summary =
      blaming(site.readers.front().stored, [&] { return inputs.summary(); });
  for (const Module& reader : site.readers) {
    if (reader.format.has_input_scale) {
      // Any scale suits an input that is always zero.
      const Quantization& format = reader.format.scheme.activations.value();
      input_scales_.emplace(reader.source,
                            static_input_scale(summary, format).value_or(InputScale{}));
    }
  }
}

void PartDraft::fix_cache_scales(const Module& value_module, const InputStatistics& keys,
                                 InputStatistics& values) {
  if (const std::span divisors = rescaling_.row_divisors(value_module); !divisors.empty()) {
    values.divide_columns(divisors.last(values.columns()));
  }
  const auto scales_of = [&](const InputStatistics& stored) {
    const ColumnSummary summary = blaming(value_module.stored, [&] { return stored.summary(); });
    return summary.is_blank() ? std::vector{1.0F}
                              : static_cache_scales(summary, recipe_.cache_codes.value(), 1);
  };
  const std::string& name = value_module.source.name;
  part_.cache_scales[name.substr(0, name.rfind('.'))] = {.keys = scales_of(keys),
                                                         .values = scales_of(values)};
}

void PartDraft::round(std::span<const Module> readers, const InputStatistics& inputs) {
  for (const Module& reader : readers) {
    if (!reader.is_quantized() && recipe_.smooths()) {
      add_floats(reader);
    }
  }
  const std::vector<const Module*> modules = quantized_among(readers);
  if (modules.empty()) {
    return;
  }
  const std::vector<WeightJob> jobs = jobs_for(modules);
  std::optional<Gptq> gptq;
  if (recipe_.method == Method::gptq) {
    const GptqOptions options = {.act_order = recipe_.act_order, .clip = recipe_.clip};
    gptq = blaming(modules.front()->stored, [&] { return Gptq(inputs, options); });
  }
  for (std::size_t index = 0; index < modules.size(); ++index) {
    const WeightJob& job = jobs[index];
    add(*modules[index], blaming(modules[index]->stored, [&] {
      return gptq ? gptq->quantize(job) : round_alone(job, inputs);
    }));
  }
}

std::vector<WeightJob> PartDraft::jobs_for(const std::vector<const Module*>& modules) const {
  std::vector<WeightJob> jobs;
  jobs.reserve(modules.size());
  for (const Module* module : modules) {
    jobs.push_back({.weight = rescaling_.values(*module), .scheme = module->format.scheme});
  }
  blaming(modules.front()->stored, [&] { share_outer_scale(jobs); });
  return jobs;
}

std::vector<float> PartDraft::find_scales(const Site& site, const InputStatistics& inputs) const {
  const std::vector<const Module*> modules = quantized_among(site.readers);
  std::vector<const Module*> searched;
  for (const std::int32_t index : spread_rows(kSearchedModules, std::ssize(modules))) {
    searched.push_back(modules[index]);
  }
  const std::vector<WeightJob> jobs = jobs_for(searched);
  const ColumnSources sources = site.producer ? site.producer->rows : ColumnSources{};
  if (recipe_.method == Method::awq) {
    return awq_scales(inputs, jobs, sources);
  }
  return smoothing_scales(inputs, jobs,
                          {.strength = recipe_.smoothing_strength, .sources = sources});
}

QuantizedWeight PartDraft::round_alone(const WeightJob& job, const InputStatistics& inputs) const {
  if (!recipe_.clip) {
    return quantize_nearest(inputs.context(), job);
  }
  return recipe_.method == Method::rtn ? quantize_clipped(inputs.context(), job)
                                       : quantize_clipped(inputs, job);
}

void PartDraft::add(const Module& module, const QuantizedWeight& weight) {
  if (!module.format.has_input_scale) {
    part_.modules.insert_or_assign(module.source, weight);
    return;
  }
  WeightDraft draft(weight);
  const InputScale& input = input_scales_.at(module.source);
  draft.tensors.input_scale = input.scale;
  draft.tensors.input_zero_point = input.zero_point;
  part_.modules.insert_or_assign(module.source, draft.finish());
}

void PartDraft::add_floats(const Module& module) {
  const WeightSpec& spec = module.stored.spec;
  const Tensor values =
      convert(rescaling_.values(module), spec.scheme.weights ? model_type_ : spec.element);
  add(module, blaming(module.stored, [&] { return quantize(values, Scheme{}); }));
}

}  // namespace narrowgauge
