// An input is a header, then a line feed, then the data. A mutation that changed a header's length
// would otherwise never get past the first check. Without data, the line is the whole file.

#include <cstring>

#include "checkpoint/safetensors.h"
#include "core/check.h"
#include "core/matrix.h"
#include "harness.h"

namespace narrowgauge::fuzz {
namespace {

std::string file_from(std::string_view input) {
  const std::string_view header = take_line(input);
  return input.empty() ? std::string(header) : safetensors_file(header, input);
}

/// AddressSanitizer does not know where a mapped file ends, so the bounds are checked here.
void check_tensor(const StoredTensor& stored) {
  const std::string_view file = stored.file->contents();
  require(stored.bytes.begin() >= file.begin() && stored.bytes.end() <= file.end(),
          "a tensor lies outside its file");
  const Tensor tensor = stored.load();
  require(dense_bytes(tensor.dtype(), tensor.shape()) == std::ssize(stored.bytes),
          "a view has another size than its bytes");
  require(is_element_aligned(tensor), "a view is misaligned");
  require(std::memcmp(tensor.data(), stored.bytes.data(), stored.bytes.size()) == 0,
          "a copy has other bytes");
}

void run(std::string_view input) {
  static const Folder folder;
  folder.write("model.safetensors", file_from(input));
  accept_or_refuse(folder, [] {
    for (const StoredTensor& stored : read_safetensors(folder.path() / "model.safetensors")) {
      accept_or_refuse(folder, [&] { check_tensor(stored); });
    }
  });
}

}  // namespace
}  // namespace narrowgauge::fuzz

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  narrowgauge::fuzz::run(narrowgauge::fuzz::as_text(data, size));
  return 0;
}
