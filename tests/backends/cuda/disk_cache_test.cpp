#include "backends/cuda/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <vector>

#include "checkpoint/files.h"

namespace narrowgauge::cuda {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

class DiskCacheTest : public testing::Test {
 protected:
  [[nodiscard]] std::vector<fs::path> files() const {
    return {fs::directory_iterator(folder_), fs::directory_iterator()};
  }

  test::TemporaryFolder root_;
  fs::path folder_ = root_.path() / "not" / "yet there";
  DiskCache cache_{folder_};
};

TEST_F(DiskCacheTest, ReturnsTheBytesThatWereStored) {
  const std::string value = "\n\r\n\0\xFF two lines\n"s;
  EXPECT_EQ(cache_.find("key"), std::nullopt);
  cache_.store("key", value);
  EXPECT_EQ(DiskCache(folder_).find("key"), value);
  EXPECT_EQ(cache_.find("another key"), std::nullopt);
}

TEST_F(DiskCacheTest, MissesATruncatedEntry) {
  cache_.store("key", "some machine code");
  const fs::path entry = files().at(0);
  for (std::uintmax_t size = fs::file_size(entry); size > 0; --size) {
    fs::resize_file(entry, size - 1);
    EXPECT_EQ(cache_.find("key"), std::nullopt) << size - 1 << " bytes";
  }
}

TEST_F(DiskCacheTest, MissesAnEntryWithAnyByteChanged) {
  cache_.store("key", "some machine code");
  const fs::path entry = files().at(0);
  const auto size = static_cast<std::streamoff>(fs::file_size(entry));
  for (std::streamoff offset = 0; offset < size; ++offset) {
    std::fstream(entry, std::ios::in | std::ios::out).seekp(offset).put('#');
    EXPECT_EQ(cache_.find("key"), std::nullopt) << "byte " << offset;
    cache_.store("key", "some machine code");
    EXPECT_EQ(cache_.find("key"), "some machine code");
  }
}

TEST_F(DiskCacheTest, MissesTheEntryOfAnotherKey) {
  cache_.store("first", "one");
  cache_.store("second", "two");
  const std::vector<fs::path> entries = files();
  fs::copy_file(entries.at(0), entries.at(1), fs::copy_options::overwrite_existing);
  EXPECT_NE(cache_.find("first"), "two");
  EXPECT_NE(cache_.find("second"), "one");
}

TEST_F(DiskCacheTest, ReadsFromAReadOnlyFolder) {
  cache_.store("old", "value");
  fs::permissions(folder_, fs::perms::owner_read | fs::perms::owner_exec);
  cache_.store("new", "value");
  EXPECT_EQ(cache_.find("old"), "value");
  const bool ignores_permissions = geteuid() == 0;
  EXPECT_EQ(cache_.find("new").has_value(), ignores_permissions);
  EXPECT_EQ(cache_.status().writable, ignores_permissions);
  fs::permissions(folder_, fs::perms::owner_all);
}

TEST_F(DiskCacheTest, KeepsNothingWithoutAUsableFolder) {
  for (const fs::path& folder : {root_.write("a file", "") / "below", fs::path()}) {
    const DiskCache cache(folder);
    cache.store("key", "value");
    EXPECT_EQ(cache.find("key"), std::nullopt);
    EXPECT_FALSE(cache.status().writable);
    EXPECT_EQ(cache.status().entries, 0);
  }
}

TEST_F(DiskCacheTest, ReportsItsStatusWithoutCreatingTheFolder) {
  EXPECT_TRUE(cache_.status().writable);
  EXPECT_FALSE(fs::exists(folder_));
  cache_.store("first", std::string(1000, 'a'));
  cache_.store("second", std::string(500, 'b'));
  EXPECT_EQ(cache_.status().entries, 2);
  EXPECT_EQ(cache_.status().bytes, fs::file_size(files().at(0)) + fs::file_size(files().at(1)));
}

/// Once an entry exists, no reader may ever find it missing or half written.
bool always_finds_a_whole_entry(const DiskCache& cache, char letter) {
  constexpr std::size_t kBytes = 200'000;
  for (int round = 0; round < 40; ++round) {
    cache.store("shared", std::string(kBytes, letter));
    const std::optional<std::string> value = cache.find("shared");
    if (!value || *value != std::string(kBytes, value->front())) {
      return false;
    }
  }
  return true;
}

TEST_F(DiskCacheTest, ServesSeveralProcessesAtOnce) {
  std::vector<pid_t> children;
  for (const char letter : "abcdef"s) {
    const pid_t child = fork();
    ASSERT_NE(child, -1);
    if (child == 0) {
      _exit(always_finds_a_whole_entry(cache_, letter) ? 0 : 1);
    }
    children.push_back(child);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(files().size(), 1) << "a draft was left behind";
}

/// Sets an environment variable until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* const before = std::getenv(name)) {
      before_ = before;
    }
    setenv(name, value, 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { before_ ? setenv(name_, before_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

TEST(CacheFolder, ComesFromTheFirstVariableThatIsSet) {
  const auto folder_with = [](const char* own, const char* caches, const char* home) {
    const ScopedVariable own_variable("NARROWGAUGE_CACHE_DIR", own);
    const ScopedVariable caches_variable("XDG_CACHE_HOME", caches);
    const ScopedVariable home_variable("HOME", home);
    return cache_status().folder;
  };
  EXPECT_EQ(folder_with("own", "caches", "home"), "own");
  EXPECT_EQ(folder_with("", "caches", "home"), "caches/narrowgauge");
  EXPECT_EQ(folder_with("", "", "home"), "home/.cache/narrowgauge");
  EXPECT_EQ(folder_with("", "", ""), "");
}

}  // namespace
}  // namespace narrowgauge::cuda
