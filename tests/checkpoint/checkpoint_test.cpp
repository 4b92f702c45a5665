#include "checkpoint/checkpoint.h"

#include "checkpoint/files.h"
#include "core/check.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

namespace fs = std::filesystem;

class Folder : public testing::Test {
 protected:
  /// An index that puts "a" in one.safetensors, which is written too, and "b" in `second`.
  void write_index(std::string_view second) {
    folder_.write("one.safetensors", safetensors({{"a", values_}}));
    folder_.write("model.safetensors.index.json",
                  concat(R"({"weight_map": {"a": "one.safetensors", "b": ")", second, "\"}}"));
  }

  [[nodiscard]] Checkpoint open() const { return Checkpoint(folder_.path()); }

  TemporaryFolder folder_;
  Tensor values_ = Random(1).tensor(DType::bf16, {2, 3});
};

TEST_F(Folder, FollowsAHubCachesLinks) {
  const TemporaryFolder blobs;
  write_index("two.safetensors");
  fs::create_symlink(blobs.write("0a1b", safetensors({{"b", values_}})),
                     folder_.path() / "two.safetensors");
  EXPECT_TRUE(all_equal(open().read({"b", {2, 3}}), values_));

  fs::remove(blobs.path() / "0a1b");
  EXPECT_REJECTED(open(), "two.safetensors", "No such file");
}

TEST_F(Folder, NamesAMissingShardAndItsTensor) {
  write_index("two.safetensors");
  EXPECT_REJECTED(open(), "two.safetensors: is missing", "\"b\"");
}

TEST_F(Folder, RejectsShardsThatContradictTheIndex) {
  write_index("two.safetensors");
  folder_.write("two.safetensors", safetensors({{"c", values_}}));
  EXPECT_REJECTED(open(), "two.safetensors", "lacks tensor \"b\"");
  folder_.write("two.safetensors", safetensors({{"a", values_}, {"b", values_}}));
  EXPECT_REJECTED(open(), "two.safetensors", "\"a\" is also in", "one.safetensors");
}

TEST_F(Folder, RejectsAnIndexThatLeavesTheFolder) {
  const TemporaryFolder other;
  const fs::path outside = other.write("two.safetensors", safetensors({{"b", values_}}));
  for (const fs::path& name : {outside, fs::relative(outside, folder_.path()), fs::path()}) {
    write_index(name.native());
    EXPECT_REJECTED(open(), "index.json", "weight_map.b", "inside the model's folder");
  }
}

TEST_F(Folder, SaysWhenThereAreNoWeightsOrOnlyPickles) {
  EXPECT_REJECTED(open(), "neither model.safetensors nor");
  folder_.write("pytorch_model.bin", "PK");
  EXPECT_REJECTED(open(), "pytorch_model.bin is a pickle");
}

TEST_F(Folder, ChecksEachRequest) {
  folder_.write("model.safetensors",
                safetensors({{"a", values_}, {"codes", Random(2).codes(DType::i8, {2, 3})}}));
  EXPECT_TRUE(all_equal(open().read({"a", {3, 2}, true}), values_.transposed()));
  EXPECT_REJECTED(open().type_of({"a", {3, 2}}), "model.safetensors", "\"a\"", "[2, 3]", "[3, 2]");
  EXPECT_REJECTED(open().type_of({"b", {2, 3}}), "model.safetensors", "\"b\" is missing");
  EXPECT_REJECTED(open().read({"codes", {2, 3}}), "\"codes\"", "I8");
}

TEST_F(Folder, NeedsAFolderWithAConfig) {
  EXPECT_REJECTED(read_config(folder_.path() / "absent"), "absent", "No such file");
  EXPECT_REJECTED(read_config(folder_.path()), "config.json", "No such file");
  EXPECT_REJECTED(read_config(folder_.write("model.gguf", "GGUF")), "it is a file");
}

TEST_F(Folder, GathersStopTokensFromBothConfigs) {
  const Json config = Json::parse(R"({"eos_token_id": 2})", "config.json");
  EXPECT_EQ(read_stop_tokens(folder_.path(), config), (std::vector<std::int32_t>{2}));
  folder_.write("generation_config.json", R"({"eos_token_id": [9, 2, 7]})");
  EXPECT_EQ(read_stop_tokens(folder_.path(), config), (std::vector<std::int32_t>{2, 7, 9}));
  folder_.write("generation_config.json", R"({"eos_token_id": "</s>"})");
  EXPECT_REJECTED(read_stop_tokens(folder_.path(), config), "generation_config.json", "</s>");
}

}  // namespace
}  // namespace narrowgauge::test
