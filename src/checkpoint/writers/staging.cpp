#include "checkpoint/writers/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <sstream>
#include <utility>

#include "checkpoint/json_document.h"
#include "checkpoint/mapped_file.h"
#include "checkpoint/tensor_files.h"
#include "checkpoint/writers/companions.h"
#include "checkpoint/writers/disk.h"
#include "checkpoint/writers/overlap.h"
#include "core/check.h"

namespace narrowgauge {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kPartial = ".partial";

// What a staging folder holds.
constexpr std::string_view kRun = "run.txt";
constexpr std::string_view kFiles = "files";
constexpr std::string_view kNotes = "notes";
/// The file that is being written.
constexpr std::string_view kUnfinished = "unfinished";
/// The files just before they change places with the old output, and the old output after.
constexpr std::string_view kExchanged = "exchanged";
constexpr std::string_view kReplaced = "replaced";
/// config.json, while the other files move into the output.
constexpr std::string_view kLastFile = "last-file";
/// In the order of their removal, which first makes the run one that cannot be resumed.
constexpr std::array kContents = {kRun,        kLastFile,  kFiles,   kNotes,
                                  kUnfinished, kExchanged, kReplaced};

bool is_folder(const fs::path& path) {
  std::error_code error;
  return fs::is_directory(path, error);
}

bool is_weights(const fs::path& path) {
  return path.extension() == ".safetensors" && !is_folder(path);
}

fs::path real_path(const fs::path& output) {
  require(!output.empty(), "the output must name a folder, but is empty");
  require(is_folder(output) || !is_listed(output), output.native(),
          " already exists, and is not a folder; name another");
  std::error_code error;
  const fs::path path = fs::weakly_canonical(fs::absolute(output, error), error);
  check_disk(error, output, "reached");
  return path.has_filename() ? path : path.parent_path();
}

bool is_mount_point(const fs::path& folder) {
  struct statx status = {};
  struct stat own = {};
  struct stat parent = {};
  const bool is_marked = ::statx(AT_FDCWD, folder.c_str(), 0, 0, &status) == 0 &&
                         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  return is_marked ||
         (::stat(folder.c_str(), &own) == 0 && ::stat(folder.parent_path().c_str(), &parent) == 0 &&
          own.st_dev != parent.st_dev);
}

/// An empty folder was made for the purpose, perhaps with an owner or permissions of its own.
bool must_stay_in_place(const fs::path& output) {
  std::error_code error;
  return is_folder(output) && (entries_of(output).empty() || is_mount_point(output) ||
                               is_within(fs::current_path(error), output) ||
                               ::access(output.parent_path().c_str(), W_OK) != 0);
}

fs::path root_for(const fs::path& output) {
  const fs::path inside = output / kPartial;
  const fs::path beside = concat(output.native(), kPartial);
  const bool is_inside = is_listed(inside) || (!is_listed(beside) && must_stay_in_place(output));
  return is_inside ? inside : beside;
}

std::vector<fs::path> entries_but(const fs::path& folder, const fs::path& exception) {
  std::vector<fs::path> entries = entries_of(folder);
  std::erase(entries, exception);
  return entries;
}

/// False where the file system cannot do it, as NFS cannot.
bool exchange(const fs::path& first, const fs::path& second) {
  return ::renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0;
}

}  // namespace

Staging::Lock::~Lock() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);
  }
}

/// The kernel lets go when the process dies. Some file systems have no locks.
void Staging::Lock::take(const fs::path& folder) {
  descriptor_ = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const bool is_held = ::flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
  require(!is_held, folder.native(), " is being written by another run");
}

Staging::Staging(const fs::path& source, const OutputOptions& options, std::string run)
    : options_(options),
      run_(std::move(run)),
      output_(real_path(options.folder)),
      root_(root_for(output_)),
      is_half_replaced_(is_inside() && is_listed(root_ / kReplaced)) {
  refuse_overlap(source, output_);
  refuse_overlap(source, root_);
  check_root();
  if (!options_.resume || !is_listed(root_ / kLastFile)) {
    check_output();
  }
  make_folder(root_);
  lock_.take(root_);

  if (has_progress() && options_.resume) {
    check_same_run();
    return;
  }
  require(!has_progress() || options_.force, root_.native(),
          " holds an interrupted run; continue it with --resume, or discard it with --force");
  clear();
  make_folder(files());
  make_folder(notes());
  if (!run_.empty()) {
    add_text(root_ / kRun, run_);
  }
}

Staging::~Staging() {
  try {
    remove_entry(root_ / kUnfinished);
    // After a failure, that may be the only copy of the old output.
    const bool keeps_old_output = !entries_of(root_ / kReplaced).empty();
    if (!has_progress() && !keeps_old_output) {
      clear();
      remove_entry(root_);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next run clears it
  }
}

fs::path Staging::files() const {
  return root_ / kFiles;
}

fs::path Staging::notes() const {
  return root_ / kNotes;
}

void Staging::add(const fs::path& file, const Writing& write) const {
  const fs::path unfinished = root_ / kUnfinished;
  remove_entry(unfinished);
  write(unfinished);
  move_entry(unfinished, file);
  sync_folder(file.parent_path());
}

void Staging::add_text(const fs::path& file, std::string_view text) const {
  add(file, [text](const fs::path& path) { write_file(path, text); });
}

bool Staging::is_complete() const {
  return is_listed(files() / kConfig) || is_listed(root_ / kLastFile);
}

bool Staging::has_progress() const {
  return is_listed(root_ / kRun) && (is_complete() || !entries_of(files()).empty());
}

/// Replacing it deletes all that it holds, so it may hold only what a run could have written.
void Staging::check_output() const {
  const std::vector<fs::path> entries = entries_but(output_, root_);
  if (entries.empty()) {
    return;
  }
  const std::string& name = options_.folder.native();
  const bool is_checkpoint =
      is_listed(output_ / kConfig) && std::ranges::any_of(entries, is_weights);
  require(is_checkpoint || is_half_replaced_, name,
          " already exists, and it is no checkpoint, so it is never replaced; name a new or empty "
          "folder");
  for (const fs::path& entry : entries) {
    require(is_weights(entry) || is_companion(entry), name, " already exists, and replacing it ",
            "would delete ", entry.filename().native(), ", which no run writes; move that, or ",
            "name another folder");
  }
  require(options_.force, name,
          " already exists, and is not empty; name another folder, or replace it with --force");
}

/// It will be emptied, so it must not be something else of the same name.
void Staging::check_root() const {
  const auto is_ours = [](const fs::path& entry) {
    return std::ranges::count(kContents, entry.filename().native()) > 0;
  };
  std::error_code error;
  const bool is_real_folder = fs::is_directory(fs::symlink_status(root_, error));
  require(!is_listed(root_) || (is_real_folder && std::ranges::all_of(entries_of(root_), is_ours)),
          root_.native(), " is in the way of the output, and no run left it there; move it");
}

void Staging::check_same_run() const {
  std::istringstream before(std::string(MappedFile(root_ / kRun).contents()));
  std::istringstream now(run_);
  while (before || now) {
    std::string earlier = "nothing more";
    std::string later = earlier;
    std::getline(before >> std::ws, earlier);
    std::getline(now >> std::ws, later);
    require(earlier == later, root_.native(), " cannot be resumed: that run had \"",
            quotable(earlier), "\", but this one has \"", quotable(later),
            "\"; to start again, give --force in place of --resume");
  }
}

void Staging::clear() const {
  for (const std::string_view name : kContents) {
    if (is_folder(root_ / name)) {
      remove_entry(root_ / name / kConfig);
    }
    remove_entry(root_ / name);
  }
}

void Staging::publish() {
  // Something may have appeared there since.
  if (!is_listed(root_ / kLastFile)) {
    check_output();
  }
  if (is_inside()) {
    publish_files();
  } else {
    publish_folder();
  }
  sync_folder(root_.parent_path());
  clear();
}

void Staging::publish_folder() const {
  if (entries_of(output_).empty()) {
    move_entry(files(), output_);
    return;
  }
  // Under another name, so that a resumed run never takes the old output for its own files.
  const fs::path exchanged = root_ / kExchanged;
  move_entry(files(), exchanged);
  if (!exchange(exchanged, output_)) {
    move_entry(exchanged, files());
    move_entry(output_, root_ / kReplaced);
    move_entry(files(), output_);
  }
}

void Staging::publish_files() const {
  const fs::path last_file = root_ / kLastFile;
  if (!is_listed(last_file)) {
    const fs::path replaced = root_ / kReplaced;
    make_folder(replaced);
    if (is_listed(output_ / kConfig)) {
      move_entry(output_ / kConfig, replaced / "config.old");
    }
    for (const fs::path& entry : entries_but(output_, root_)) {
      move_entry(entry, replaced / entry.filename());
    }
    move_entry(files() / kConfig, last_file);
  }
  for (const fs::path& file : entries_of(files())) {
    move_entry(file, output_ / file.filename());
  }
  sync_folder(output_);
  move_entry(last_file, output_ / kConfig);
}

}  // namespace narrowgauge
