#include "checkpoint/files.h"

#include <cstdlib>
#include <fstream>

#include "core/check.h"
#include "core/matrix.h"

namespace narrowgauge::test {

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "narrowgauge-XXXXXX";
  require(mkdtemp(pattern.data()) != nullptr, "cannot make a folder like ", pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::write(std::string_view name,
                                             std::string_view contents) const {
  std::ofstream(path_ / name, std::ios::binary) << contents;
  return path_ / name;
}

std::string safetensors(std::string_view header, std::string_view data) {
  const std::uint64_t length = header.size();
  return concat(std::string_view(reinterpret_cast<const char*>(&length), sizeof(length)), header,
                data);
}

std::string safetensors(const NamedTensors& tensors, int misalignment) {
  const std::map<DType, std::string_view> type_names = {
      {DType::f32, "F32"}, {DType::f16, "F16"}, {DType::bf16, "BF16"}, {DType::i8, "I8"}};
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    const std::size_t begin = data.size();
    data.append(static_cast<const char*>(tensor.data()),
                dense_bytes(tensor.dtype(), tensor.shape()));
    header +=
        concat(", \"", name, R"(": {"dtype": ")", type_names.at(tensor.dtype()), R"(", "shape": )",
               tensor.shape(), R"(, "data_offsets": [)", begin, ", ", data.size(), "]}");
  }
  header += '}';
  header.resize(round_up(std::ssize(header), 8) + misalignment, ' ');
  return safetensors(header, data);
}

testing::AssertionResult rejects(const std::function<void()>& call,
                                 const std::vector<std::string_view>& texts) {
  try {
    call();
  } catch (const CheckpointError& error) {
    for (const std::string_view text : texts) {
      if (std::string_view(error.what()).find(text) == std::string_view::npos) {
        return testing::AssertionFailure()
               << "the message lacks <" << text << ">: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace narrowgauge::test
