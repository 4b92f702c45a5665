#pragma once

#include <compare>
#include <cstdint>
#include <string_view>
#include <variant>
#include <vector>

#include "narrowgauge/dtype.h"

namespace narrowgauge {

/// One specialisation of a device kernel, for a back end that compiles at run time. It is a small
/// ordered value and serves as the key of the compiled code. Its strings must be literals.
struct Program {
  /// A member of the kernel's `Config` struct. A number becomes `static constexpr int name`; a
  /// `DType` or the name of a device type becomes `using name`.
  struct Constant {
    std::string_view name;
    std::variant<std::int64_t, DType, std::string_view> value;

    auto operator<=>(const Constant&) const = default;
  };

  /// The file that defines `kernel`.
  std::string_view header;
  /// A class template, instantiated on `Config`.
  std::string_view kernel;
  std::vector<Constant> constants;

  auto operator<=>(const Program&) const = default;
};

}  // namespace narrowgauge
