#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "narrowgauge/tensor.h"

namespace narrowgauge::test {

using NamedTensors = std::map<std::string, Tensor>;

/// A fresh folder that is removed with its contents.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Returns the file's path.
  std::filesystem::path write(std::string_view name, std::string_view contents) const;

 private:
  std::filesystem::path path_;
};

/// A safetensors file's bytes, from a header that may be wrong in any way.
[[nodiscard]] std::string safetensors(std::string_view header, std::string_view data);

/// A sound file of dense float tensors. Its data starts `misalignment` bytes past a multiple of 8.
[[nodiscard]] std::string safetensors(const NamedTensors& tensors, int misalignment = 0);

/// Whether `call` throws a `CheckpointError` whose message contains each of `texts`.
[[nodiscard]] testing::AssertionResult rejects(const std::function<void()>& call,
                                               const std::vector<std::string_view>& texts);

}  // namespace narrowgauge::test

#define EXPECT_REJECTED(expression, ...) \
  EXPECT_TRUE(::narrowgauge::test::rejects([&] { static_cast<void>(expression); }, {__VA_ARGS__}))
