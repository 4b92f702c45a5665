#include "quantize/model_quantizer.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <limits>
#include <sstream>
#include <utility>

#include "core/check.h"
#include "core/parallel.h"
#include "model/default_device.h"
#include "quantize/block_quantizer.h"

namespace narrowgauge {
namespace {

// What a part leaves for a run that resumes after it.
constexpr const char* kHiddenStates = "hidden_states";
constexpr const char* kUnreachedExperts = "unreached_experts";

DecoderPlan plan_source(const std::filesystem::path& folder, const WeightSource& source,
                        const QuantizerOptions& options) {
  const LoadOptions as_stored = {
      .dtype = options.dtype, .threads = options.threads, .weight_only = true};
  return plan_for_device(read_decoder_config(read_config(folder)), source, as_stored,
                         options.device ? *options.device : first_gpu_or_cpu());
}

void check_recipe(const Recipe& recipe, const DecoderConfig& config) {
  require(0 <= recipe.smoothing_strength && recipe.smoothing_strength <= 1,
          "quantize: the smoothing strength must be 0 to 1, but is ", recipe.smoothing_strength);
  require(!recipe.cache_codes || !config.latent, "quantize: checkpoints hold no scales for the ",
          "latent cache of ", config.family, "; it computes its own as it runs");
}

/// FNV-1a. It need only tell one text from another.
std::uint64_t digest_of(const TokenSequences& samples) {
  std::uint64_t digest = 0xcbf29ce484222325;
  const auto add = [&digest](std::uint64_t word) { digest = (digest ^ word) * 0x100000001b3; };
  for (const std::vector<std::int32_t>& tokens : samples) {
    add(tokens.size());
    std::ranges::for_each(tokens, add);
  }
  return digest;
}

std::map<std::string, std::string> settings_of(const QuantizerOptions& options,
                                               const QuantizerReport& report) {
  constexpr std::array kMethods = {"rtn", "gptq", "awq", "smoothquant"};
  const Recipe& recipe = options.recipe;
  const std::string text = options.samples.empty()
                               ? "its own text"
                               : concat("text ", std::hex, digest_of(options.samples));
  return {
      {"method", kMethods.at(static_cast<std::size_t>(recipe.method))},
      {"clipping", recipe.clip ? "on" : "off"},
      {"act-order", recipe.act_order ? "on" : "off"},
      {"smoothing strength", concat(recipe.smoothing_strength)},
      {"calibration", concat(report.tokens, " tokens in ", report.samples, " samples of ", text)},
      {"device", concat(report.device)},
      {"dtype", concat(report.dtype)}};
}

Tensor as_lines(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) {
    text += name + '\n';
  }
  return transfer(Tensor::view(text.data(), DType::u8, {std::ssize(text)}), Device::cpu());
}

std::vector<std::string> lines_in(const Tensor& bytes) {
  std::istringstream text(std::string(static_cast<const char*>(bytes.data()), bytes.elements()));
  std::vector<std::string> names;
  for (std::string name; std::getline(text, name);) {
    names.push_back(name);
  }
  return names;
}

}  // namespace

ModelQuantizer::ModelQuantizer(const std::filesystem::path& folder, QuantizerOptions options)
    : options_(std::move(options)),
      source_(folder),
      plan_(plan_source(folder, source_, options_)),
      formats_(options_.recipe, plan_.checkpoint_dtype),
      context_(plan_.device, {.threads = options_.threads}),
      report_{.device = plan_.device, .dtype = plan_.dtype, .warnings = plan_.warnings} {
  check_recipe(options_.recipe, plan_.config);
  OutputPlan output = plan_output();
  plan_calibration(output);
  output.settings = settings_of(options_, report_);

  const CheckpointWriter& writer = writer_.emplace(folder, std::move(output), options_.output);
  report_.layout = writer.layout();
  report_.resumed_parts = writer.finished_parts();
  std::ranges::copy(formats_.warnings(), std::back_inserter(report_.warnings));
  std::ranges::copy(writer.warnings(), std::back_inserter(report_.warnings));
}

void ModelQuantizer::write_text(const Progress& progress) {
  if (report_.tokens == 0 || !options_.samples.empty()) {
    return;
  }
  const OwnText& wanted = options_.own_text;
  if (report_.resumed_parts > 0) {
    // The saved hidden states take the place of the tokens.
    options_.samples.assign(wanted.samples, std::vector<std::int32_t>(wanted.length));
    return;
  }
  const ScopedThreads threads(options_.threads);
  options_.samples = write_own_text(plan_, source_, context_, wanted, progress);
}

void ModelQuantizer::run(const Progress& progress) {
  write_text([](std::int64_t, std::int64_t) {});
  const ScopedThreads threads(options_.threads);
  progress(report_.resumed_parts, report_.parts);
  std::optional<Sweep> sweep;
  if (report_.tokens > 0) {
    restore(sweep.emplace(plan_, context_, std::move(options_.samples)));
  }
  for (std::int64_t index = report_.resumed_parts; index < report_.parts; ++index) {
    write_part(index, sweep ? &*sweep : nullptr);
    progress(index + 1, report_.parts);
  }
  sweep.reset();
  writer_.value().finish();

  if (const std::vector<std::string>& unreached = report_.unreached_experts; !unreached.empty()) {
    report_.warnings.push_back(
        concat("the calibration text never reached ", first_few(unreached),
               "; such experts are rounded to nearest, and more samples may reach them"));
  }
}

std::vector<Module> ModelQuantizer::planned_modules() {
  std::vector<Module> modules;
  for (const BlockPlan& block : plan_.blocks) {
    for (Module& module : block_modules(block, formats_)) {
      if (module.is_quantized() || options_.recipe.smooths()) {
        modules.push_back(std::move(module));
      }
    }
  }
  report_.parts = std::ssize(plan_.blocks);
  if (const Site head = head_site(plan_, source_, formats_); head.has_quantized_readers()) {
    modules.push_back(head.readers.front());
    ++report_.parts;
  }
  formats_.require_every_pattern_used();
  return modules;
}

OutputPlan ModelQuantizer::plan_output() {
  OutputPlan output;
  bool requantizes = false;
  for (const Module& module : planned_modules()) {
    const WeightSpec& stored = module.stored.spec;
    output.modules.push_back(
        {.source = module.source, .shape = {stored.n, stored.k}, .format = module.format});
    if (module.is_quantized()) {
      ++report_.schemes[module.format.scheme.name()];
      requantizes = requantizes || stored.scheme.weights;
    }
  }
  output.parts = report_.parts;
  if (options_.recipe.cache_codes) {
    output.cache = {.codes = *options_.recipe.cache_codes};
  }
  require(!report_.schemes.empty() || output.cache,
          "quantize: the scheme and the patterns leave every module as floats, so there is nothing "
          "to do; `dequantize` writes a plain checkpoint");
  if (requantizes) {
    report_.warnings.emplace_back(
        "the source is already quantized, so the errors of both formats add up");
  }
  return output;
}

void ModelQuantizer::plan_calibration(const OutputPlan& output) {
  const bool has_input_scales =
      std::ranges::any_of(output.modules, &ModuleFormat::has_input_scale, &PlannedModule::format);
  require(has_input_scales || !options_.recipe.static_activations,
          "quantize: static scales are for quantized activations, and no module has those");
  if (options_.recipe.method == Method::rtn && !has_input_scales && !output.cache) {
    if (!options_.samples.empty()) {
      report_.warnings.emplace_back("rtn does not use the calibration text; gptq and awq do");
    }
    options_.samples.clear();
    return;
  }

  const ModelDescription model = describe(plan_);
  for (const std::vector<std::int32_t>& tokens : options_.samples) {
    check_tokens("quantize", model, tokens);
    report_.tokens += std::ssize(tokens);
  }
  report_.samples = std::ssize(options_.samples);
  if (options_.samples.empty()) {
    const OwnText& own = options_.own_text;
    require(own.length <= model.max_context, "quantize: samples of ", own.length,
            " tokens exceed the model's context of ", model.max_context);
    report_.samples = own.samples;
    report_.tokens = own.samples * own.length;
  }
  require(report_.samples > 0 && report_.tokens > 0 &&
              report_.tokens <= std::numeric_limits<std::int32_t>::max(),
          "quantize: calibration needs 1 to 2^31 - 1 tokens, but has ", report_.tokens);
}

void ModelQuantizer::restore(const Sweep& sweep) {
  if (report_.resumed_parts == 0) {
    return;
  }
  const NamedTensors state = writer_.value().saved_state();
  if (const auto hidden = state.find(kHiddenStates); hidden != state.end()) {
    context_.copy(hidden->second, sweep.states());
  }
  report_.unreached_experts = lines_in(state.at(kUnreachedExperts));
}

void ModelQuantizer::write_part(std::int64_t index, Sweep* sweep) {
  BlockQuantizer quantizer({.recipe = options_.recipe,
                            .plan = plan_,
                            .source = source_,
                            .formats = formats_,
                            .context = context_,
                            .sweep = sweep});
  if (index < std::ssize(plan_.blocks)) {
    quantizer.quantize_block(index);
  } else {
    quantizer.quantize_head();
  }
  std::ranges::copy(quantizer.unreached_experts(), std::back_inserter(report_.unreached_experts));

  OutputPart& part = quantizer.part();
  part.state.emplace(kUnreachedExperts, as_lines(report_.unreached_experts));
  if (sweep != nullptr && index + 1 < report_.parts) {
    const Tensor& states = sweep->states();
    part.state.emplace(kHiddenStates,
                       states.device().is_host() ? states : transfer(states, Device::cpu()));
  }
  writer_.value().write(part);
}

}  // namespace narrowgauge
