#include "model/adapter_plan.h"
#include "model/build.h"

namespace narrowgauge {
namespace {

DecoderConfig read_folder_config(const std::filesystem::path& folder) {
  const Json json = read_config(folder);
  DecoderConfig config = read_decoder_config(json);
  config.stop_tokens = read_stop_tokens(folder, json);
  return config;
}

}  // namespace

Model load_model(const std::filesystem::path& folder, const LoadOptions& options) {
  const DecoderConfig config = read_folder_config(folder);
  const Checkpoint weights = open_checkpoint(folder, config, options);
  return build_model(plan_decoder(config, weights, options), weights, options);
}

ModelDescription describe_model(const std::filesystem::path& folder, const LoadOptions& options) {
  const DecoderConfig config = read_folder_config(folder);
  return describe(plan_decoder(config, open_checkpoint(folder, config, options), options));
}

}  // namespace narrowgauge
