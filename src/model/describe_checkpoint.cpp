#include "model/describe_checkpoint.h"

#include <tuple>

#include "checkpoint/checkpoint.h"
#include "model/decoder_config.h"
#include "narrowgauge/error.h"

namespace narrowgauge {
namespace {

std::string why_no_decoder(const Json& config) {
  try {
    std::ignore = read_decoder_config(config);
  } catch (const CheckpointError& refusal) {
    return refusal.what();
  }
  return "";
}

}  // namespace

CheckpointDescription describe_configs(const std::filesystem::path& folder) {
  CheckpointDescription description;
  const std::unique_ptr<const Reader> reader = declared_reader(folder);
  if (reader && !is_listed(folder / "config.json")) {
    description.architecture_obstacle = folder.native() + ": has no config.json";
  } else {
    const Json config = read_config(folder);
    description.architecture = config["model_type"].text("");
    description.architecture_obstacle = why_no_decoder(config);
  }

  if (reader) {
    description.quantization = reader->summary();
  }
  return description;
}

CheckpointDescription describe_checkpoint(const std::filesystem::path& folder) {
  CheckpointDescription description = describe_configs(folder);
  description.weights_obstacle = why_no_weights(folder);
  if (!description.quantization && description.weights_obstacle.empty()) {
    if (const std::unique_ptr<const Reader> reader = undeclared_reader(TensorFiles(folder))) {
      description.quantization = reader->summary();
    }
  }
  return description;
}

}  // namespace narrowgauge
