#include "checkpoint/safetensors.h"

#include <sys/stat.h>

#include "checkpoint/files.h"
#include "core/check.h"
#include "core/matrix.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

class Safetensors : public testing::Test {
 protected:
  std::vector<StoredTensor> read(std::string_view contents) {
    return read_safetensors(folder_.write("weights.safetensors", contents));
  }

  /// A file of one tensor, "w".
  std::vector<StoredTensor> read_entry(std::string_view fields, std::size_t data_bytes) {
    return read(safetensors(concat("{\"w\": {", fields, "}}"), std::string(data_bytes, '\0')));
  }

  TemporaryFolder folder_;
};

TEST_F(Safetensors, ReadsValuesAtAnyAlignment) {
  Random random(1);
  const NamedTensors tensors = {{"a", random.tensor(DType::bf16, {3})},
                                {"b", random.tensor(DType::f32, {5, 7})},
                                {"c", random.tensor(DType::f16, {2, 2})}};
  for (int misalignment = 0; misalignment < 4; ++misalignment) {
    const std::vector<StoredTensor> stored = read(safetensors(tensors, misalignment));
    ASSERT_EQ(stored.size(), tensors.size());
    for (const StoredTensor& tensor : stored) {
      EXPECT_TRUE(is_element_aligned(tensor.load()));
      EXPECT_TRUE(all_equal(tensor.load(), tensors.at(tensor.name)));
    }
  }
}

TEST_F(Safetensors, KeepsTheFileMappedForALoadedTensor) {
  const Tensor values = Random(2).tensor(DType::f32, {64, 64});
  const Tensor loaded = read(safetensors({{"w", values}}))[0].load();
  EXPECT_TRUE(all_equal(loaded, values));
}

TEST_F(Safetensors, AcceptsScalarsEmptyTensorsAndForeignTypes) {
  const std::string_view header = R"({
    "scalar": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]},
    "empty": {"dtype": "F16", "shape": [0, 9], "data_offsets": [4, 4]},
    "mask": {"dtype": "BOOL", "shape": [3], "data_offsets": [4, 7]}})";
  const std::vector<StoredTensor> stored = read(safetensors(header, std::string(7, '\0')));
  ASSERT_EQ(stored.size(), 3U);
  EXPECT_EQ(stored[0].load().elements(), 1);
  EXPECT_EQ(stored[1].load().elements(), 0);
  EXPECT_REJECTED(stored[2].load(), "\"mask\"", "BOOL");
}

TEST_F(Safetensors, ReadsTheTypesOfQuantizedCheckpoints) {
  const std::map<std::string_view, DType> types = {
      {"F8_E4M3", DType::e4m3}, {"F8_E5M2", DType::e5m2}, {"F8_E8M0", DType::e8m0},
      {"F4", DType::e2m1},      {"I8", DType::i8},        {"U8", DType::u8},
      {"I32", DType::i32},      {"I64", DType::i64}};
  for (const auto& [name, dtype] : types) {
    const int bytes = bit_width(dtype);
    const std::string fields =
        concat(R"("dtype": ")", name, R"(", "shape": [2, 4], "data_offsets": [0, )", bytes, ']');
    const Tensor tensor = read_entry(fields, bytes)[0].load();
    EXPECT_EQ(tensor.dtype(), dtype);
    EXPECT_EQ(tensor.shape(), (Shape{2, 4}));
  }
}

TEST_F(Safetensors, RefusesToLoadRowsThatEndWithinAByte) {
  const auto stored = read_entry(R"("dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3])", 3);
  EXPECT_REJECTED(stored[0].load(), "\"w\"", "rows of whole bytes", "[2, 3]");
}

TEST_F(Safetensors, RejectsEveryTruncation) {
  const std::string whole = safetensors({{"w", Random(3).tensor(DType::f32, {4})}});
  EXPECT_REJECTED(read(""), "weights.safetensors", "empty");
  for (std::size_t length = 1; length < whole.size(); ++length) {
    EXPECT_REJECTED(read(whole.substr(0, length)), "weights.safetensors", "truncated");
  }
  EXPECT_REJECTED(read(whole.substr(0, whole.size() - 1)), "tensor \"w\"");
}

TEST_F(Safetensors, RejectsOtherKindsOfFile) {
  EXPECT_REJECTED(read("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"),
                  "weights.safetensors", "Git LFS pointer");
  EXPECT_REJECTED(read("<!doctype html><title>404</title>"), "not a safetensors file", "100000000");
  EXPECT_REJECTED(read_safetensors(folder_.path() / "absent"), "absent", "No such file");
  EXPECT_REJECTED(read_safetensors(folder_.path()), "not a regular file");

  ASSERT_EQ(mkfifo((folder_.path() / "pipe").c_str(), S_IRWXU), 0);
  EXPECT_REJECTED(read_safetensors(folder_.path() / "pipe"), "not a regular file");
}

TEST_F(Safetensors, RejectsAnInconsistentEntry) {
  EXPECT_REJECTED(read_entry(R"("dtype": "F31", "shape": [1], "data_offsets": [0, 4])", 4),
                  "w.dtype", "F31");
  EXPECT_REJECTED(read_entry(R"("dtype": "F32", "shape": [-1], "data_offsets": [0, 4])", 4),
                  "w.shape[0]", "-1");
  EXPECT_REJECTED(read_entry(R"("dtype": "F32", "shape": [2], "data_offsets": [0, 4])", 4),
                  "w.data_offsets", "8 bytes");
  EXPECT_REJECTED(read_entry(R"("dtype": "F32", "shape": [1], "data_offsets": [4, 0])", 4),
                  "w.data_offsets");
  EXPECT_REJECTED(read_entry(R"("dtype": "F32", "shape": [1], "data_offsets": [4])", 4),
                  "w.data_offsets");
  EXPECT_REJECTED(read_entry(R"("dtype": "F32", "shape": [1])", 4), "w.data_offsets", "missing");
  EXPECT_REJECTED(read_entry(R"("dtype": "F4", "shape": [3], "data_offsets": [0, 1])", 1),
                  "whole bytes");
}

TEST_F(Safetensors, RejectsAShapeWhoseSizeWrapsToZero) {
  EXPECT_REJECTED(
      read_entry(R"("dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0])", 0),
      "w.shape", "2^48");
  EXPECT_REJECTED(
      read_entry(R"("dtype": "I8", "shape": [0, 4294967296, 4294967296], "data_offsets": [0, 0])",
                 0),
      "w.shape", "2^48");
}

TEST_F(Safetensors, RejectsTensorsThatDoNotTileTheData) {
  const auto read_pair = [&](std::string_view second_name, int second_begin, int data_bytes) {
    const std::string header =
        concat(R"({"a": {"dtype": "I8", "shape": [4], "data_offsets": [0, 4]}, ")", second_name,
               R"(": {"dtype": "I8", "shape": [4], "data_offsets": [)", second_begin, ", ",
               second_begin + 4, "]}}");
    return read(safetensors(header, std::string(data_bytes, '\0')));
  };
  EXPECT_EQ(read_pair("b", 4, 8).size(), 2U);
  EXPECT_REJECTED(read_pair("b", 2, 6), "\"b\" overlaps");
  EXPECT_REJECTED(read_pair("b", 5, 9), "\"b\" follows a gap");
  EXPECT_REJECTED(read_pair("b", 4, 11), "3 stray bytes");
  EXPECT_REJECTED(read_pair("a", 4, 8), "\"a\" appears twice");
}

}  // namespace
}  // namespace narrowgauge::test
