#include "checkpoint/writers/dequantize.h"

#include <utility>

#include "checkpoint/writers/companions.h"
#include "checkpoint/writers/expert_joiner.h"
#include "checkpoint/writers/plain_tensors.h"
#include "core/check.h"
#include "core/matrix.h"

namespace narrowgauge {
namespace {

void report_progress(std::vector<OutgoingTensor>& tensors, const PlainOptions& options,
                     std::int64_t& done) {
  std::int64_t total = 0;
  for (const OutgoingTensor& tensor : tensors) {
    total += tensor.bytes;
  }
  for (OutgoingTensor& tensor : tensors) {
    tensor.produce = [&, total, produce = std::move(tensor.produce)](const ByteSink& sink) {
      produce([&](std::span<const std::byte> bytes) {
        sink(bytes);
        options.progress(done += std::ssize(bytes), total);
      });
    };
  }
}

nlohmann::json plain_config(const std::filesystem::path& source, DType type) {
  nlohmann::json config = unquantized_config(source);
  const std::string name(name_of(type));
  replace_setting(config, "dtype", name);
  replace_setting(config, "torch_dtype", name);
  if (!config.contains("torch_dtype")) {
    config["dtype"] = name;
  }
  return config;
}

}  // namespace

std::vector<std::string> write_plain_checkpoint(const std::filesystem::path& source,
                                                const std::filesystem::path& output,
                                                const PlainOptions& options) {
  require(is_float(options.dtype),
          "dequantize: dtype must be float32, float16 or bfloat16, but is ", options.dtype);
  const std::string model_type = read_config(source)["model_type"].text("");
  const Checkpoint checkpoint(source);
  PlainTensors plain =
      plain_tensors(checkpoint, model_type, {.decoded = options.dtype, .floats = options.dtype});
  if (checkpoint.quantized_modules().empty()) {
    plain.warnings.insert(source.native() + ": no module is quantized");
  }
  if (!is_loaded_by_expert(model_type)) {
    plain.tensors = ExpertJoiner(model_type).join(std::move(plain.tensors));
  }
  std::int64_t done = 0;
  if (options.progress) {
    report_progress(plain.tensors, options, done);
  }

  Staging staging(source, {.folder = output, .force = options.force});
  write_tensors(staging.files(), std::move(plain.tensors));
  copy_companions(source, staging);
  staging.add_text(staging.files() / "config.json", json_text(plain_config(source, options.dtype)));
  staging.publish();
  return {plain.warnings.begin(), plain.warnings.end()};
}

}  // namespace narrowgauge
