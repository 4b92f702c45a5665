#include "backends/cuda/compiler.h"

#include <gmock/gmock.h>

#include <array>
#include <set>

#include "backends/cuda/gpu_runtime.h"
#include "backends/cuda/nvrtc_test.h"
#include "checkpoint/files.h"

namespace narrowgauge::cuda {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr std::string_view kElfMagic = "\177ELF";

constexpr std::string_view kStoreKernel = R"(
#include "value.h"
namespace narrowgauge::device {
template <class Config>
struct Store {
  using Params = typename Config::Word*;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerSm = 1;
  static_assert(Config::kFactor != 0, "a factor of zero");
  static __device__ void run(const Params& word) { *word = Config::kFactor * value(); }
};
})";

/// A small kernel, and the ways in which it can differ.
struct Example {
  std::int64_t factor = 2;
  DType word = DType::i32;
  std::string_view value_header = "constexpr int value() { return 3; }";
  std::string_view unused_header = "";

  [[nodiscard]] Source source() const {
    std::vector<SourceFile> files(embedded_files().begin(), embedded_files().end());
    files.push_back({"store.cuh", kStoreKernel});
    files.push_back({"value.h", value_header});
    files.push_back({"unused.h", unused_header});
    return source_of({"store.cuh", "Store", {{"kFactor", factor}, {"Word", word}}}, files);
  }
};

class CompilerTest : public test::NvrtcTest {
 protected:
  [[nodiscard]] Compiler compiler(int capability = 90) const {
    return Compiler(capability, DiskCache(folder_.path()));
  }

  [[nodiscard]] fs::path first_entry() const { return *fs::directory_iterator(folder_.path()); }

  test::TemporaryFolder folder_;
};

TEST_F(CompilerTest, MakesMachineCodeForTheCard) {
  const Binary hopper = compiler(90).compile(Example{}.source());
  EXPECT_THAT(hopper.cubin, StartsWith(kElfMagic));
  EXPECT_THAT(hopper.log, HasSubstr("'Store' for 'sm_90a'"));
  EXPECT_THAT(compiler(86).compile(Example{}.source()).log, HasSubstr("'Store' for 'sm_86'"));
}

TEST_F(CompilerTest, TakesASecondRequestFromTheCache) {
  const Binary first = compiler().compile(Example{}.source());
  const auto long_ago = fs::last_write_time(first_entry()) - std::chrono::hours(1);
  fs::last_write_time(first_entry(), long_ago);

  const Binary second = compiler().compile(Example{}.source());
  EXPECT_TRUE(fs::last_write_time(first_entry()) == long_ago);
  EXPECT_EQ(second.cubin, first.cubin);
  EXPECT_EQ(second.log, first.log);
}

TEST_F(CompilerTest, ReplacesADamagedEntry) {
  const Source source = Example{}.source();
  const Binary first = compiler().compile(source);
  fs::resize_file(first_entry(), fs::file_size(first_entry()) / 2);
  EXPECT_EQ(compiler().compile(source).cubin, first.cubin);
  EXPECT_TRUE(DiskCache(folder_.path()).find(compiler().cache_key(source)));
}

TEST_F(CompilerTest, WorksWithoutAUsableCache) {
  const Compiler uncached(90, DiskCache(folder_.write("a file", "") / "below"));
  EXPECT_THAT(uncached.compile(Example{}.source()).cubin, StartsWith(kElfMagic));
}

TEST_F(CompilerTest, KeysOnAllThatChangesTheCodeAndNothingElse) {
  const std::string key = compiler().cache_key(Example{}.source());
  EXPECT_THAT(key, HasSubstr("NVRTC " + nvrtc_version().name()));
  EXPECT_EQ(key, compiler().cache_key(Example{.unused_header = "// edited"}.source()));

  const std::set keys = {
      key,
      compiler(80).cache_key(Example{}.source()),
      compiler().cache_key(Example{.factor = 3}.source()),
      compiler().cache_key(Example{.word = DType::f32}.source()),
      compiler().cache_key(Example{.value_header = "constexpr int value() { return 4; }"}.source()),
  };
  EXPECT_EQ(keys.size(), 5);
}

TEST_F(CompilerTest, PassesOnTheCompilersComplaint) {
  EXPECT_THAT([&] { return compiler().compile(Example{.factor = 0}.source()); },
              ThrowsMessage<DeviceError>(HasSubstr("a factor of zero")));
  EXPECT_TRUE(fs::is_empty(folder_.path()));
}

TEST_F(CompilerTest, ReportsAFailureAmongManyPrograms) {
  const std::array programs = {read_program(), Program{"read.cuh", "Absent", {}}, read_program()};
  EXPECT_THAT([&] { return compiler().compile(programs); },
              ThrowsMessage<DeviceError>(HasSubstr("the kernel Absent does not compile")));
}

TEST_F(CompilerTest, RefusesCardsBeforeAmpere) {
  EXPECT_THAT([&] { return compiler(75); },
              ThrowsMessage<DeviceError>(HasSubstr("8.0 (Ampere) or later, got 7.5")));
}

}  // namespace
}  // namespace narrowgauge::cuda
