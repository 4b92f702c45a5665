#pragma once

#include <cstdint>
#include <string_view>

#include "narrowgauge/heads.h"
#include "narrowgauge/mask.h"

// The limits that a layer of attention and its cache have in common. Errors name `operation`.
namespace narrowgauge {

/// `kind` is "query" or "key/value".
void check_head_count(std::string_view operation, std::string_view kind, std::int64_t count);

/// Of a key and of a value.
void check_head_sizes(std::string_view operation, const Heads& heads, bool latent);

void check_window(std::string_view operation, const Window& window);

}  // namespace narrowgauge
