#pragma once

#include <filesystem>

namespace narrowgauge {

/// Whether a path is a folder or lies in it, once links and mounts are seen through.
[[nodiscard]] bool is_within(const std::filesystem::path& path,
                             const std::filesystem::path& folder);

/// Throws `InvalidArgument` if making or replacing `output` could change what `source` holds.
void refuse_overlap(const std::filesystem::path& source, const std::filesystem::path& output);

}  // namespace narrowgauge
