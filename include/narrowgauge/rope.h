#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

namespace narrowgauge {

/// Rotary position embedding. Pair m of a head's channels turns by its token's position times a
/// frequency, which before any scaling is base^(-2m / width).
struct Rope {
  struct Unscaled {
    bool operator==(const Unscaled&) const = default;
  };

  /// Every frequency is divided by `factor`.
  struct Linear {
    float factor = 1;

    bool operator==(const Linear&) const = default;
  };

  /// For a sequence of n > 1 times the original context, the base is g^(width / (width - 2)) times
  /// as large, with g = 1 + factor x (n - 1).
  struct Dynamic {
    float factor = 1;
    std::int64_t original_context = 0;

    bool operator==(const Dynamic&) const = default;
  };

  /// A pair that makes fewer than `low_turns` in the original context is slowed by `factor`; one
  /// that makes more than `high_turns` is left alone; those between are blended by their turns.
  struct Llama3 {
    float factor = 8;
    float low_turns = 1;
    float high_turns = 4;
    std::int64_t original_context = 8192;

    bool operator==(const Llama3&) const = default;
  };

  /// The same, but blended by their numbers.
  struct Yarn {
    float factor = 1;
    float low_turns = 1;
    float high_turns = 32;
    std::int64_t original_context = 0;
    /// Whether the blend is widened to begin and end at whole pairs.
    bool whole_pairs = true;

    /// 1 + 0.1 x strength x ln(factor), and at least 1. Configs call the strength `mscale`.
    [[nodiscard]] double gain(double strength = 1) const;

    bool operator==(const Yarn&) const = default;
  };

  /// Each pair is slowed by its own factor: the long one, if the sequence is longer than the
  /// original context.
  struct LongRope {
    std::vector<float> short_factors;
    std::vector<float> long_factors;
    std::int64_t original_context = 0;
    /// How many times that fits into the longest context. It sets only the usual amplitude.
    float factor = 1;

    bool operator==(const LongRope&) const = default;
  };

  using Scaling = std::variant<Unscaled, Linear, Dynamic, Llama3, Yarn, LongRope>;

  enum class Pairing : std::uint8_t {
    /// Channels m and m + width / 2.
    halves,
    /// Channels 2m and 2m + 1.
    adjacent,
    /// ChatGLM's: a token has two positions, and each turns half of the width as `halves` would.
    two_dimensional,
  };

  /// M-RoPE: a token has a position on each of two or three axes, such as time, height and width.
  struct Sections {
    /// How many pairs each axis turns. Together they are all of them.
    std::vector<std::int64_t> pairs;
    /// Whether the axes take turns, with the first filling in for those that have run out, rather
    /// than follow one another.
    bool interleaved = false;

    bool operator==(const Sections&) const = default;
  };

  /// So many channels of a head rotate, from `first_channel` on; even.
  std::int64_t width = 0;
  float base = 10000;
  Scaling scaling = {};
  /// Multiplies those channels. It is usually 1; for `Yarn`, its `gain()`; and for `LongRope`,
  /// sqrt(1 + ln(factor) / ln(original_context)).
  std::optional<float> amplitude = {};
  Pairing pairing = Pairing::halves;
  std::int64_t first_channel = 0;
  std::optional<Sections> sections = {};

  bool operator==(const Rope&) const = default;
};

}  // namespace narrowgauge
