#include "checkpoint/writers/run_record.h"

#include <sys/stat.h>

#include <functional>
#include <set>

#include "checkpoint/tensor_files.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

std::string described(const PlannedModule& module) {
  const ModuleFormat& format = module.format;
  return concat(module.source.name, ' ', module.source.expert.value_or(-1), module.shape,
                format.scheme.name(), format.has_input_scale, '\n');
}

std::string formats_of(const OutputPlan& plan) {
  std::set<std::string> schemes;
  std::string modules;
  for (const PlannedModule& module : plan.modules) {
    schemes.insert(module.format.scheme.name());
    modules += described(module);
  }
  return concat("schemes: ", comma_separated(schemes), "\nmodules: ", plan.modules.size(), " in ",
                plan.parts, " parts, with the checksum ", std::hex,
                std::hash<std::string>()(modules), '\n');
}

/// Sizes and times stand in for the contents, which would take minutes to read.
std::string files_of(const fs::path& source) {
  std::set<fs::path> files = {source / "config.json", source / "hf_quant_config.json",
                              source / "tokenizer.json"};
  const TensorFiles tensors(source);
  for (const auto& [name, tensor] : tensors.all()) {
    files.insert(tensor.path);
  }
  std::string lines;
  for (const fs::path& file : files) {
    if (struct stat status = {}; ::stat(file.c_str(), &status) == 0) {
      lines += concat("source: ", file.filename().native(), " of ", status.st_size,
                      " bytes, changed at ", status.st_mtim.tv_sec, " s and ",
                      status.st_mtim.tv_nsec, " ns\n");
    }
  }
  return lines;
}

}  // namespace

std::string record_of_run(const fs::path& source, const OutputPlan& plan) {
  std::string record = files_of(source);
  for (const auto& [name, value] : plan.settings) {
    record += concat(name, ": ", value, '\n');
  }
  if (plan.cache) {
    record += concat("cache: ", plan.cache->codes, plan.cache->has_scales_by_head ? " by head" : "",
                     '\n');
  }
  return record + formats_of(plan);
}

}  // namespace narrowgauge
