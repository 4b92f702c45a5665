#include "checkpoint/safetensors_writer.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <iomanip>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <system_error>
#include <utility>

#include "core/arithmetic.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;
/// Of one file.
using Contents = std::span<const OutgoingTensor>;

class NewFile {
 public:
  explicit NewFile(fs::path path)
      : path_(std::move(path)), file_(std::fopen(path_.c_str(), "wbxe")) {
    check(file_ != nullptr);
  }

  void write(std::span<const std::byte> bytes) {
    check(std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) == bytes.size());
  }

  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }

  /// A full disk may show only here.
  void close() { check(std::fclose(file_.release()) == 0); }

 private:
  struct Closer {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  void check(bool success) const {
    if (!success) {
      const std::string cause = std::generic_category().message(errno);
      throw CheckpointError(concat(path_.native(), ": cannot be written: ", cause));
    }
  }

  fs::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
};

std::int64_t element_bytes(const OutgoingTensor& tensor) {
  const std::int64_t elements =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies());
  return elements == 0 ? 0 : tensor.bytes / elements;
}

std::string header_of(Contents shard) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  std::int64_t offset = 0;
  for (const OutgoingTensor& tensor : shard) {
    header[tensor.name] = {{"dtype", tensor.type_name},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes}}};
    offset += tensor.bytes;
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), sizeof(std::uint64_t)), ' ');
  return text;
}

void write_shard(const fs::path& path, Contents shard) {
  NewFile file(path);
  const std::string header = header_of(shard);
  const std::uint64_t length = header.size();
  file.write(std::as_bytes(std::span(&length, 1)));
  file.write(header);
  for (const OutgoingTensor& tensor : shard) {
    std::int64_t written = 0;
    tensor.produce([&](std::span<const std::byte> bytes) {
      file.write(bytes);
      written += std::ssize(bytes);
    });
    require(written == tensor.bytes, "write: tensor \"", tensor.name, "\" announced ", tensor.bytes,
            " bytes, but gave ", written);
  }
  file.close();
}

std::vector<Contents> split(Contents tensors, std::int64_t shard_bytes) {
  std::vector<Contents> shards;
  while (shards.empty() || !tensors.empty()) {
    std::size_t count = 0;
    std::int64_t bytes = 0;
    while (count < tensors.size() && (count == 0 || bytes + tensors[count].bytes <= shard_bytes)) {
      bytes += tensors[count++].bytes;
    }
    shards.push_back(tensors.first(count));
    tensors = tensors.subspan(count);
  }
  return shards;
}

}  // namespace

void write_tensors(const fs::path& folder, std::vector<OutgoingTensor> tensors,
                   std::int64_t shard_bytes) {
  // The format allows no padding, so only this order keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), element_bytes);
  const std::vector<Contents> shards = split(tensors, shard_bytes);
  if (shards.size() == 1) {
    write_shard(folder / "model.safetensors", shards.front());
    return;
  }

  nlohmann::json index;
  std::int64_t total_bytes = 0;
  for (std::size_t number = 1; number <= shards.size(); ++number) {
    const std::string name = concat(std::setfill('0'), "model-", std::setw(5), number, "-of-",
                                    std::setw(5), shards.size(), ".safetensors");
    write_shard(folder / name, shards[number - 1]);
    for (const OutgoingTensor& tensor : shards[number - 1]) {
      index["weight_map"][tensor.name] = name;
      total_bytes += tensor.bytes;
    }
  }
  index["metadata"]["total_size"] = total_bytes;
  NewFile file(folder / "model.safetensors.index.json");
  file.write(index.dump(2));
  file.close();
}

}  // namespace narrowgauge
