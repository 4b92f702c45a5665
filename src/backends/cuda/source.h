#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/program.h"

namespace narrowgauge::cuda {

/// Both strings are followed by a null character.
struct SourceFile {
  std::string_view name;
  std::string_view text;
};

/// The files of `kernels/`, which the build puts into the library.
[[nodiscard]] std::span<const SourceFile> embedded_files();

/// A translation unit with one entry point.
struct Source {
  std::string entry;
  std::string text;
  /// All that `text` includes, directly or not.
  std::vector<SourceFile> headers;
};

[[nodiscard]] Source source_of(const Program& program,
                               std::span<const SourceFile> files = embedded_files());

}  // namespace narrowgauge::cuda
