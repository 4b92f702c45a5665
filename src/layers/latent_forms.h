#pragma once

#include <cstdint>

#include "layers/head_projections.h"
#include "layers/row_copy.h"
#include "layers/scratch_plan.h"
#include "narrowgauge/latent_attention.h"

// The two ways from queries and latent keys to each head's result. They agree up to rounding.
namespace narrowgauge {

struct LatentSizes {
  /// Those whose weights this rank has.
  std::int64_t heads = 0;
  std::int64_t rank = 0;
  /// The channels of a key.
  std::int64_t own = 0;
  std::int64_t shared = 0;
  std::int64_t value = 0;

  [[nodiscard]] std::int64_t head() const { return own + shared; }
  [[nodiscard]] std::int64_t latent_key() const { return rank + shared; }
};

/// What both forms are built from.
struct LatentDefinition {
  LatentSizes sizes;
  LatentOptions options;
  LatentExpansion expansion;
  DType dtype = DType::f32;
  Device device;
};

/// The batch's rows, dense and not yet rotated. A form keeps its own in `Scratch::parts`.
struct LatentRows {
  Tensor queries;
  Tensor latent_keys;
  Tensor output;
};

/// Each head's matrices, applied to its query and to its result, so that all heads attend to the
/// latent keys themselves. That reads the least, which is what counts with few new tokens.
class Absorption {
 public:
  /// Of the attention between the two products, in `Scratch::parts`.
  struct Rows {
    /// Dense.
    Matrix queries;
    /// Aligned.
    Matrix results;
  };

  /// Of that attention.
  [[nodiscard]] static AttentionOptions options(const LatentDefinition& definition);

  explicit Absorption(const LatentDefinition& definition);

  [[nodiscard]] const LatentSizes& sizes() const { return sizes_; }

  /// Equal matrices in memory of their own.
  [[nodiscard]] Absorption clone() const;

  /// `call` is a dense one, and so are the rows of `queries`.
  [[nodiscard]] Rows into_latent(Context& context, const CallShape& call,
                                 const Matrix& queries) const;
  void out_of_latent(Context& context, const CallShape& call, const Rows& rows,
                     const Matrix& output) const;

  /// Adds both, for exactly this call.
  void prepare(Preparation& preparation, const CallShape& call) const;

 private:
  struct Layout {
    Layout(const LatentSizes& sizes, const CallShape& call);

    ScratchPlan plan;
    ScratchPlan::Part queries;
    ScratchPlan::Part results;
  };

  [[nodiscard]] RowCopy shared_channels(const CallShape& call) const;

  LatentSizes sizes_;
  HeadProjections into_latent_;
  HeadProjections out_of_latent_;
};

/// An `Absorption` around an `Attention`.
class AbsorbedForm {
 public:
  explicit AbsorbedForm(const LatentDefinition& definition);

  [[nodiscard]] const Attention& attention() const { return attention_; }

  void forward(Context& context, const AttentionStep& step, const LatentRows& rows) const;
  void prepare(Preparation& preparation, const Context& context,
               const AttentionLimits& limits) const;

 private:
  Attention attention_;
  Absorption absorption_;
};

/// Each head gets keys and values of its own, which are not kept. They are narrower than the latent
/// ones, so this computes the least.
class ExpandedForm {
 public:
  [[nodiscard]] static bool suits(const LatentDefinition& definition);

  explicit ExpandedForm(const LatentDefinition& definition);

  /// The batch is an uncached one.
  void forward(Context& context, const AttentionBatch& batch, const LatentRows& rows) const;
  void prepare(Preparation& preparation, const Context& context, AttentionLimits limits) const;

 private:
  LatentSizes sizes_;
  Attention attention_;
  Projection expansion_;
};

}  // namespace narrowgauge
