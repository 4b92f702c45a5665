#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/writers/output_options.h"

namespace narrowgauge {

/// Where a checkpoint grows until it is complete: `OUTPUT.partial`, or `OUTPUT/.partial` if the
/// output is a folder that must stay in place. config.json is the last file to appear in any folder
/// and the first to go, so whenever the process dies, what loads is complete.
class Staging {
 public:
  using Writing = std::function<void(const std::filesystem::path&)>;

  /// `run` has a line "WHAT: VALUE" for each thing that decides the result. If it is empty, the
  /// work cannot be resumed. Throws `InvalidArgument` if the output may not be written.
  Staging(const std::filesystem::path& source, const OutputOptions& options, std::string run = {});
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  /// Leaves behind only what can be resumed.
  ~Staging();

  /// The checkpoint's files so far.
  [[nodiscard]] std::filesystem::path files() const;
  /// Files that are kept for a resumed run, but are not published.
  [[nodiscard]] std::filesystem::path notes() const;

  /// Puts a file into one of those two, whole or not at all. `write` makes it at the path it gets.
  void add(const std::filesystem::path& file, const Writing& write) const;
  void add_text(const std::filesystem::path& file, std::string_view text) const;

  /// Whether config.json has been added, after which only `publish` is left to do.
  [[nodiscard]] bool is_complete() const;

  /// Makes the files the output.
  void publish();

 private:
  /// Keeps other processes out of a folder.
  class Lock {
   public:
    Lock() = default;
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

    void take(const std::filesystem::path& folder);

   private:
    int descriptor_ = -1;
  };

  [[nodiscard]] bool is_inside() const { return root_.parent_path() == output_; }
  [[nodiscard]] bool has_progress() const;
  void check_output() const;
  void check_root() const;
  void check_same_run() const;
  void clear() const;
  void publish_folder() const;
  void publish_files() const;

  OutputOptions options_;
  std::string run_;
  std::filesystem::path output_;
  std::filesystem::path root_;
  /// An earlier run died while it moved files out of the output or into it.
  bool is_half_replaced_;
  Lock lock_;
};

}  // namespace narrowgauge
