#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.h"
#include "narrowgauge/tensor.h"

namespace narrowgauge {

/// A tensor in a safetensors file, whose values have not been touched.
struct StoredTensor {
  std::string name;
  std::filesystem::path path;
  /// As the file spells it: "BF16".
  std::string_view type_name;
  /// What `load` gives; empty for types that the library has no use for. "F64" is rounded to `f32`.
  /// "F4" is `e2m1`, and its shape counts nibbles.
  std::optional<DType> dtype;
  Shape shape;
  std::shared_ptr<const MappedFile> file;
  std::string_view bytes;
  /// Set if this is only one expert's part of the tensor of that name.
  std::optional<std::int64_t> expert = {};

  /// The values, aligned to their type: a view of the file where possible. Its pages stop counting
  /// as this process's memory when the last copy of the view goes.
  [[nodiscard]] Tensor load() const;

  /// Consecutive vectors of up to so many elements, a multiple of 8.
  [[nodiscard]] std::vector<StoredTensor> pieces(std::int64_t elements) const;

  [[nodiscard]] bool holds_floats() const;
};

/// As safetensors spells a type. It has no int4.
[[nodiscard]] std::string_view stored_name_of(DType type);

/// Maps a file and checks its header: the tensors must tile its data exactly.
[[nodiscard]] std::vector<StoredTensor> read_safetensors(const std::filesystem::path& path);

}  // namespace narrowgauge
