#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "formats/weight_part.h"
#include "layers/dispatch.h"
#include "narrowgauge/parallel.h"

namespace narrowgauge {

/// Whether some scale of the activations is computed from whole rows of them.
[[nodiscard]] bool scales_span_rows(const Scheme& scheme, bool has_static_scale);

/// A product of which each rank has some of the inputs. Its calls have neither a norm nor an
/// epilogue, gather no rows, and take `Scratch::split`.
///
/// If a scale spans whole rows, each rank quantizes its columns together with a copy of all the
/// others, so that it gets the codes that one process gets.
struct InputSplit {
  std::shared_ptr<Collectives> ranks;
  /// Each rank's inputs. Empty if all have as many as this one.
  std::vector<Interval> shares = {};
  /// If not, the output is this rank's term, and the caller adds up something made of it.
  bool sums = true;

  /// What the whole product adds once, this rank adds.
  [[nodiscard]] bool is_first() const { return ranks->rank() == 0; }

  /// The product that a call comes down to on this rank.
  [[nodiscard]] Matmul::Problem own_product(const Matmul::Problem& call) const;

  /// The operands have the whole bias, and the whole residual.
  void run(Context& context, const Matmul::Problem& call, Matmul::Operands operands,
           std::string_view kernel) const;

  /// Adds exactly this call.
  void prepare(Preparation& preparation, const Matmul::Problem& call,
               std::string_view kernel) const;
};

}  // namespace narrowgauge
