// What is on the disk when a run is killed, fails, is resumed, or would replace something.

#include <gmock/gmock.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "checkpoint/writers/sample_run.h"
#include "core/parallel.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

namespace fs = std::filesystem;

class StagingTest : public testing::Test {
 protected:
  StagingTest() {
    const TemporaryFolder reference;
    run_.write({reference.path()});
    complete_ = contents_of(reference.path());
  }

  void interrupt() const {
    CheckpointWriter(run_.source.path(), run_.plan, {output_}).write(run_.parts[0]);
  }

  void make_old_output() const { SampleRun({{Scheme::named("w8a16")}}).write({output_}); }

  SampleRun run_{{{Scheme::named("w4a16")}, {Scheme::named("w8a8-fp8")}}};
  FolderContents complete_;
  TemporaryFolder parent_;
  fs::path output_ = parent_.path() / "output";
};

/// Each state that a folder passes through as `work` runs in a process that is halted at every
/// system call, and so all that killing it could leave. Empty where tracing is not allowed.
std::vector<FolderContents> states_during(const fs::path& folder,
                                          const std::function<void()>& work) {
  const pid_t child = ::fork();
  if (child == 0) {
    if (::ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0 && std::raise(SIGSTOP) == 0) {
      const ScopedThreads one(1);  // the parent's team does not survive the fork
      try {
        work();
      } catch (const std::exception&) {
        ::_exit(1);
      }
    }
    ::_exit(0);
  }
  std::vector<FolderContents> states;
  int status = 0;
  while (::waitpid(child, &status, 0) == child && WIFSTOPPED(status)) {
    if (FolderContents state = contents_of(folder); states.empty() || state != states.back()) {
      states.push_back(std::move(state));
    }
    ::ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
  }
  EXPECT_EQ(status, 0);
  return states;
}

void restore(const fs::path& folder, const FolderContents& contents) {
  for (const auto& [name, bytes] : contents) {
    if (name.ends_with('/')) {
      fs::create_directory(folder / name);
    } else {
      std::ofstream(folder / name, std::ios::binary) << bytes;
    }
  }
}

/// Without the staging folder that it may hold.
FolderContents checkpoint_in(const fs::path& folder) {
  FolderContents contents = contents_of(folder);
  std::erase_if(contents, [](const auto& entry) { return entry.first.starts_with(".partial"); });
  return contents;
}

enum class Before : std::uint8_t { nothing, empty_folder, old_output, old_output_in_use };

class Kills : public StagingTest, public testing::WithParamInterface<Before> {};

TEST_P(Kills, LeaveNothingIncompleteThatLoadsAndCanBeResumed) {
  const bool force = GetParam() >= Before::old_output;
  if (force) {
    make_old_output();
  } else if (GetParam() == Before::empty_folder) {
    fs::create_directory(output_);
  }
  const FolderContents old = contents_of(output_);
  const FolderContents source = contents_of(run_.source.path());
  const std::vector<FolderContents> states = states_during(parent_.path(), [&] {
    if (GetParam() == Before::old_output_in_use) {
      fs::current_path(output_);
    }
    run_.write({.folder = output_, .force = force});
  });
  if (states.empty()) {
    GTEST_SKIP() << "processes cannot be traced here";
  }
  EXPECT_GT(states.size(), 30);
  EXPECT_TRUE(contents_of(run_.source.path()) == source);
  EXPECT_TRUE(contents_of(output_) == complete_);

  for (const FolderContents& state : states) {
    SCOPED_TRACE(&state - states.data());
    const TemporaryFolder copy;
    restore(copy.path(), state);
    for (const auto& [name, bytes] : state) {
      if (const fs::path path = copy.path() / name; path.filename() == "config.json") {
        const FolderContents found = checkpoint_in(path.parent_path());
        EXPECT_TRUE(found == complete_ || found == old) << name;
      }
    }
    const fs::path output = copy.path() / "output";
    if (GetParam() == Before::old_output) {
      EXPECT_TRUE(fs::exists(output / "config.json"));
    }
    if (checkpoint_in(output) != complete_) {
      const TemporaryFolder second_copy;
      restore(second_copy.path(), state);
      run_.write({.folder = second_copy.path() / "output", .force = true});
      EXPECT_TRUE(contents_of(second_copy.path() / "output") == complete_);

      run_.write({.folder = output, .force = force, .resume = true});
      EXPECT_TRUE(contents_of(output) == complete_);
      EXPECT_FALSE(fs::exists(copy.path() / "output.partial"));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Staging, Kills,
                         testing::Values(Before::nothing, Before::empty_folder, Before::old_output,
                                         Before::old_output_in_use));

/// Stands in for a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    ::getrlimit(RLIMIT_FSIZE, &previous_);
    const rlimit limit = {.rlim_cur = bytes, .rlim_max = previous_.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  }
  FileSizeLimit(const FileSizeLimit&) = delete;
  FileSizeLimit& operator=(const FileSizeLimit&) = delete;
  ~FileSizeLimit() {
    ::setrlimit(RLIMIT_FSIZE, &previous_);
    static_cast<void>(std::signal(SIGXFSZ, handler_));
  }

 private:
  void (*handler_)(int);
  rlimit previous_ = {};
};

TEST_F(StagingTest, AFullDiskKeepsTheOldOutputAndTheFinishedParts) {
  make_old_output();
  const FolderContents old = contents_of(output_);
  const OutputOptions options = {.folder = output_, .force = true, .resume = true};
  const auto write_within = [&](rlim_t bytes) {
    const FileSizeLimit limit(bytes);
    run_.write(options);
  };
  // The first part takes 23 kB, and the second 43.
  for (const rlim_t bytes : {0, 10'000, 30'000}) {
    const int finished = bytes > 23'000 ? 1 : 0;
    EXPECT_REJECTED(write_within(bytes), "cannot be written: File too large");
    EXPECT_TRUE(contents_of(output_) == old);
    EXPECT_EQ(CheckpointWriter(run_.source.path(), run_.plan, options).finished_parts(), finished);
  }
  run_.write(options);
  EXPECT_TRUE(contents_of(output_) == complete_);
}

TEST_F(StagingTest, AnInterruptedRunIsResumedOnlyAsItWas) {
  interrupt();
  EXPECT_REFUSED(run_.write({output_}), "holds an interrupted run");
  const auto resume = [&](const OutputPlan& plan) {
    return CheckpointWriter(run_.source.path(), plan, {.folder = output_, .resume = true})
        .finished_parts();
  };
  OutputPlan other = run_.plan;
  other.settings["method"] = "gptq";
  EXPECT_REFUSED(resume(other), R"(had "method: rtn", but this one has "method: gptq")");
  other = run_.plan;
  std::swap(other.modules[0].format, other.modules[1].format);
  EXPECT_REFUSED(resume(other), "had \"modules: 2");
  EXPECT_EQ(resume(run_.plan), 1);

  const fs::path weights = run_.source.path() / "model.safetensors";
  fs::last_write_time(weights, fs::last_write_time(weights) + std::chrono::seconds(2));
  EXPECT_REFUSED(resume(run_.plan), "had \"source: model.safetensors");
  run_.write({.folder = output_, .force = true});
  EXPECT_TRUE(contents_of(output_) == complete_);
}

TEST_F(StagingTest, TwoRunsDoNotShareAnOutput) {
  CheckpointWriter first(run_.source.path(), run_.plan, {output_});
  EXPECT_REFUSED(run_.write({.folder = output_, .force = true}), "written by another run");
  first.write(run_.parts[0]);
  first.write(run_.parts[1]);
  fs::create_directory(output_);
  parent_.write("output/notes.txt", "mine");
  EXPECT_REFUSED(first.finish(), "already exists");
  EXPECT_THAT(contents_of(output_), testing::SizeIs(1));
}

TEST_F(StagingTest, OnlyForceReplacesAndOnlyACheckpoint) {
  make_old_output();
  fs::create_directories(parent_.path() / "home/projects");
  fs::create_directories(parent_.path() / "other.partial/mine");
  const FolderContents before = contents_of(parent_.path());
  const auto force = [&](std::string_view name) {
    run_.write({.folder = parent_.path() / name, .force = true});
  };
  EXPECT_REFUSED(run_.write({.folder = output_, .resume = true}), "replace it with --force");
  EXPECT_REFUSED(force("home"), "it is no checkpoint");
  EXPECT_REFUSED(force("other"), "is in the way");
  EXPECT_REFUSED(force("output/config.json"), "is not a folder");
  EXPECT_TRUE(contents_of(parent_.path()) == before);

  fs::create_directory_symlink(output_, parent_.path() / "link");
  force("link/");
  EXPECT_TRUE(fs::is_symlink(parent_.path() / "link"));
  EXPECT_TRUE(contents_of(output_) == complete_);
}

TEST_F(StagingTest, ForceDeletesNothingThatNoRunWrites) {
  const auto expect_kept = [&](const FolderContents& contents, const char* reason) {
    const TemporaryFolder folder;
    restore(folder.path(), contents);
    EXPECT_REFUSED(run_.write({.folder = folder.path(), .force = true}), reason);
    EXPECT_TRUE(contents_of(folder.path()) == contents);
  };
  expect_kept({{"thesis.txt", "a"}}, "it is no checkpoint");
  expect_kept({{"adapter.safetensors", "a"}}, "it is no checkpoint");
  expect_kept({{"config.json", "{}"}, {"main.py", "a"}}, "it is no checkpoint");
  for (const char* name : {".git/", "checkpoint-500/", "README.md", "optimizer.pt"}) {
    FolderContents contents = complete_;
    contents[name] = "";
    expect_kept(contents, "which no run writes");
  }
}

TEST_F(StagingTest, TheSourceIsNeverReplaced) {
  const fs::path& top = parent_.path();
  const fs::path model = top / "cache/models--a--b/snapshots/1";
  for (const fs::path& folder : {model, top / "cache/models--a--b/blobs", top / "relay"}) {
    fs::create_directories(folder);
  }
  // The weights are reached through two links.
  fs::copy(run_.source.path(), top / "store");
  fs::copy(top / "store/config.json", top / "cache/models--a--b/blobs/0");
  fs::create_symlink("../../blobs/0", model / "config.json");
  fs::create_directory_symlink("../store", top / "relay/store");
  fs::create_symlink(top / "relay/store/model.safetensors", model / "model.safetensors");
  fs::create_directory_symlink(model, top / "alias");

  const FolderContents before = contents_of(top);
  const auto write = [&](const fs::path& source, const fs::path& output) {
    const CheckpointWriter writer(source, run_.plan, {.folder = top / output, .force = true});
  };
  for (const fs::path& source : {model, top / "alias"}) {
    EXPECT_REFUSED(write(source, "alias"), "is the source");
    EXPECT_REFUSED(write(source, "alias/../1/"), "is the source");
    EXPECT_REFUSED(write(source, "alias/new/output"), "lies in the source");
    EXPECT_REFUSED(write(source, "cache/models--a--b/blobs"), "lies in the source");
    EXPECT_REFUSED(write(source, "cache/models--a--b/snapshots/2"), "lies in the source");
    EXPECT_REFUSED(write(source, "cache"), "holds the source");
    EXPECT_REFUSED(write(source, "relay"), "model.safetensors links to");
    EXPECT_REFUSED(write(source, "store"), "model.safetensors links to");
    write(source, "cache/beside");
  }
  EXPECT_TRUE(contents_of(top) == before);

  fs::rename(top / "store", top / "output.partial");
  EXPECT_REFUSED(write(top / "output.partial", "output"), "is the source");
}

}  // namespace
}  // namespace narrowgauge::test
