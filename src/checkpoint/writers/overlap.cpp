#include "checkpoint/writers/overlap.h"

#include <system_error>

#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

/// As in Linux.
constexpr int kMaxLinks = 40;

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(path, error);
  return error ? path : real;
}

/// Whether the way to a path, link by link, touches anything that a folder holds.
bool leads_through(const fs::path& path, const fs::path& folder, int& links_left) {
  std::error_code error;
  fs::path reached;
  for (const fs::path& step : path) {
    const fs::path next = reached / step;
    if (step != ".." && step != "." && !reached.empty() && is_within(reached, folder)) {
      return true;
    }
    if (fs::is_symlink(next, error) && links_left-- > 0 &&
        leads_through(reached / fs::read_symlink(next, error), folder, links_left)) {
      return true;
    }
    reached = resolved(next);
  }
  return is_within(reached, folder);
}

bool leads_through(const fs::path& path, const fs::path& folder) {
  int links_left = kMaxLinks;
  return leads_through(path, folder, links_left);
}

/// A hub cache keeps a model's revisions in `snapshots`, as links into `blobs` beside it.
fs::path with_its_cache(const fs::path& model) {
  const fs::path repository = model.parent_path().parent_path();
  std::error_code error;
  const bool is_cached =
      model.parent_path().filename() == "snapshots" && fs::exists(repository / "blobs", error);
  return is_cached ? repository : model;
}

}  // namespace

bool is_within(const fs::path& path, const fs::path& folder) {
  std::error_code error;
  for (fs::path ancestor = resolved(path);; ancestor = ancestor.parent_path()) {
    if (fs::equivalent(ancestor, folder, error)) {
      return true;
    }
    if (!ancestor.has_relative_path()) {
      return false;
    }
  }
}

void refuse_overlap(const fs::path& source, const fs::path& output) {
  const auto refuse_if = [&](bool overlaps, const auto&... relation) {
    require(!overlaps, output.native(), ' ', relation..., "; the source is never written to, so ",
            "name another folder");
  };
  std::error_code error;
  const fs::path spelled = fs::absolute(source, error);
  const fs::path model = resolved(spelled);
  refuse_if(fs::equivalent(model, output, error), "is the source");
  refuse_if(is_within(output, with_its_cache(model)), "lies in the source, ",
            with_its_cache(model).native());
  refuse_if(leads_through(spelled, output), "holds the source, ", source.native());

  fs::recursive_directory_iterator entry(model, fs::directory_options::skip_permission_denied,
                                         error);
  for (const fs::recursive_directory_iterator end; entry != end; entry.increment(error)) {
    if (const fs::path& path = entry->path(); entry->is_symlink(error)) {
      refuse_if(leads_through(path, output), "holds what ", path.native(), " links to");
      refuse_if(is_within(output, path), "lies in what ", path.native(), " links to");
    }
  }
}

}  // namespace narrowgauge
