#include "checkpoint/writers/sample_run.h"

#include <fstream>

#include "core/check.h"
#include "support/data.h"

namespace narrowgauge::test {

SampleRun::SampleRun(const std::vector<ModuleFormat>& formats)
    : plan{.modules = {}, .parts = std::ssize(formats), .settings = {{"method", "rtn"}}} {
  Random random(3);
  NamedTensors tensors = {{"model.embed_tokens.weight", random.tensor(DType::bf16, {9, kInputs})}};
  for (std::int64_t block = 0; block < plan.parts; ++block) {
    const std::string norm = concat("model.layers.", block, ".norm.weight");
    const Tensor weight = random.tensor(DType::bf16, {kOutputs, kInputs});
    tensors.emplace(module(block) + ".weight", weight);
    tensors.emplace(module(block) + ".bias", random.tensor(DType::bf16, {kOutputs}));
    tensors.emplace(norm, random.tensor(DType::bf16, {kInputs}));

    plan.modules.push_back({{module(block)}, weight.shape(), formats[block]});
    parts.push_back(
        {.modules = {{{module(block)}, in_format(weight, formats[block])}},
         .tensors = {{norm, random.tensor(DType::f32, {kInputs})}},
         .state = {{"block", tensor_of(DType::f32, {1}, {static_cast<float>(block)})}}});
  }
  source.write("config.json", R"({"model_type": "llama", "dtype": "bfloat16"})");
  source.write("tokenizer.json", "{}");
  source.write("__init__.py", "");
  source.write("model.safetensors", safetensors(tensors));
}

std::string SampleRun::module(std::int64_t block) {
  return concat("model.layers.", block, ".mlp.down_proj");
}

void SampleRun::write(const OutputOptions& options) const {
  CheckpointWriter writer(source.path(), plan, options);
  if (const std::int64_t finished = writer.finished_parts(); finished > 0) {
    EXPECT_EQ(values_of(writer.saved_state().at("block")).front(), finished - 1);
  }
  for (std::int64_t part = writer.finished_parts(); part < plan.parts; ++part) {
    writer.write(parts[part]);
  }
  writer.finish();
}

QuantizedWeight in_format(const Tensor& values, const ModuleFormat& format) {
  WeightTensors tensors = quantize(values, format.scheme).tensors();
  if (format.has_input_scale) {
    tensors.input_scale = 0.03125F;
    tensors.input_zero_point = format.scheme.activations->zero_points == ZeroPoints::none ? 0 : -5;
  }
  return {format.scheme, tensors};
}

FolderContents contents_of(const std::filesystem::path& folder) {
  FolderContents contents;
  if (std::filesystem::exists(folder)) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      const std::string name = entry.path().lexically_relative(folder);
      if (entry.is_regular_file()) {
        contents[name] = concat(std::ifstream(entry.path(), std::ios::binary).rdbuf());
      } else {
        contents[name + '/'] = "";
      }
    }
  }
  return contents;
}

}  // namespace narrowgauge::test
