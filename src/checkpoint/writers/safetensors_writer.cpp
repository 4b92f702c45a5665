#include "checkpoint/writers/safetensors_writer.h"

#include <algorithm>
#include <iomanip>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_files.h"
#include "checkpoint/writers/disk.h"
#include "core/arithmetic.h"
#include "core/check.h"
#include "core/matrix.h"
#include "formats/numbers.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;
/// Of one file.
using Contents = std::span<const OutgoingTensor>;

std::int64_t element_bytes(const OutgoingTensor& tensor) {
  const std::int64_t elements =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), std::int64_t{1}, std::multiplies());
  return elements == 0 ? 0 : tensor.bytes / elements;
}

/// The format allows no padding, so only this order keeps every tensor aligned.
void sort_widest_first(std::vector<OutgoingTensor>& tensors) {
  std::ranges::stable_sort(tensors, std::greater(), element_bytes);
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

void write_contents(const fs::path& path, Contents shard) {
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

OutgoingTensor outgoing(std::string name, const Tensor& tensor) {
  const auto produce = [tensor](const ByteSink& sink) {
    sink(bytes_in(is_dense(tensor) ? tensor : convert(tensor, tensor.dtype())));
  };
  return {.name = std::move(name),
          .type_name = stored_name_of(tensor.dtype()),
          .shape = tensor.shape(),
          .bytes = dense_bytes(tensor.dtype(), tensor.shape()),
          .produce = produce};
}

void write_safetensors(const fs::path& path, std::vector<OutgoingTensor> tensors) {
  sort_widest_first(tensors);
  write_contents(path, tensors);
}

std::string shard_name(std::int64_t index, std::int64_t shards) {
  return concat(std::setfill('0'), "model-", std::setw(5), index + 1, "-of-", std::setw(5), shards,
                ".safetensors");
}

std::string index_of_shards(const fs::path& folder, std::int64_t shards) {
  nlohmann::json index;
  std::int64_t total_bytes = 0;
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    const std::string name = shard_name(shard, shards);
    for (const StoredTensor& tensor : read_safetensors(folder / name)) {
      nlohmann::json& place = index["weight_map"][tensor.name];
      require(place.is_null(), "write: tensor \"", tensor.name, "\" was written twice");
      place = name;
      total_bytes += std::ssize(tensor.bytes);
    }
  }
  index["metadata"]["total_size"] = total_bytes;
  return index.dump(2);
}

void write_tensors(const fs::path& folder, std::vector<OutgoingTensor> tensors,
                   std::int64_t shard_bytes) {
  sort_widest_first(tensors);
  const std::vector<Contents> shards = split(tensors, shard_bytes);
  const std::int64_t count = std::ssize(shards);
  if (count == 1) {
    write_contents(folder / "model.safetensors", shards.front());
    return;
  }
  for (std::int64_t shard = 0; shard < count; ++shard) {
    write_contents(folder / shard_name(shard, count), shards[shard]);
  }
  write_file(folder / kIndexFile, index_of_shards(folder, count));
}

}  // namespace narrowgauge
