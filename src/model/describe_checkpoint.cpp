#include "model/describe_checkpoint.h"

#include <tuple>

#include "checkpoint/checkpoint.h"
#include "model/decoder_config.h"
#include "narrowgauge/error.h"

namespace narrowgauge {
namespace {

template <class Check>
std::string refusal_of(const Check& check) {
  try {
    check();
    return "";
  } catch (const CheckpointError& refusal) {
    return refusal.what();
  }
}

}  // namespace

CheckpointDescription describe_checkpoint(const std::filesystem::path& folder) {
  CheckpointDescription description;
  std::unique_ptr<const Reader> reader;
  description.quantization_obstacle = refusal_of([&] { reader = declared_reader(folder); });

  if (reader && !is_listed(folder / "config.json")) {
    description.architecture_obstacle = folder.native() + ": has no config.json";
  } else {
    const Json config = read_config(folder);
    description.architecture = config["model_type"].text("");
    description.architecture_obstacle =
        refusal_of([&] { std::ignore = read_decoder_config(config); });
  }

  description.weights_obstacle = why_no_weights(folder);
  if (!reader && description.weights_obstacle.empty()) {
    reader = undeclared_reader(TensorFiles(folder));
  }
  if (reader) {
    description.quantization = reader->summary();
  }
  return description;
}

}  // namespace narrowgauge
