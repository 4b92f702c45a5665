#include "checkpoint/writers/safetensors_writer.h"

#include "checkpoint/files.h"
#include "checkpoint/tensor_files.h"
#include "core/matrix.h"
#include "support/data.h"
#include "support/expect.h"

namespace narrowgauge::test {
namespace {

OutgoingTensor outgoing(const std::string& name, std::string_view type, const Tensor& tensor) {
  return {.name = name,
          .type_name = type,
          .shape = tensor.shape(),
          .bytes = std::ssize(bytes_in(tensor)),
          .produce = [tensor](const ByteSink& sink) {
            sink(bytes_in(tensor).first(1));
            sink(bytes_in(tensor).subspan(1));
          }};
}

TEST(SafetensorsWriter, WritesAlignedShardsAndReplacesNothing) {
  const Tensor bytes = Random(1).codes(DType::i8, {3, 1});
  const Tensor floats = Random(2).tensor(DType::f32, {5, 7});
  const std::vector tensors = {outgoing("a", "I8", bytes), outgoing("\"b\"", "F32", floats),
                               outgoing("c", "F32", floats)};
  for (const std::int64_t shard_bytes : {1, 150, 1000}) {
    const TemporaryFolder folder;
    write_tensors(folder.path(), tensors, shard_bytes);
    EXPECT_EQ(is_listed(folder.path() / "model-00002-of-00002.safetensors"), shard_bytes == 150);

    const TensorFiles files(folder.path());
    EXPECT_TRUE(all_equal(files.at("a").load(), bytes));
    EXPECT_TRUE(all_equal(files.at("\"b\"").load(), floats));
    EXPECT_EQ(files.at("c").load().data(), files.at("c").bytes.data());
    EXPECT_REJECTED(write_tensors(folder.path(), tensors, shard_bytes), "File exists");
  }
}

}  // namespace
}  // namespace narrowgauge::test
