#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "layers/activations.h"

namespace narrowgauge {

/// Rows in which each head's channels begin `head_columns` after those of the head before.
struct HeadRows {
  Matrix rows;
  std::int64_t head_columns = 0;

  [[nodiscard]] Matrix of_head(std::int64_t head, DType dtype) const {
    return {rows.data + bytes_of(dtype, head * head_columns), rows.row_bytes};
  }
};

/// A projection for each head, all of one shape and type.
class HeadProjections {
 public:
  explicit HeadProjections(std::vector<Projection> heads) : heads_(std::move(heads)) {}

  void forward(Context& context, const CallShape& call, const HeadRows& input,
               const HeadRows& output) const {
    for (std::int64_t head = 0; head < std::ssize(heads_); ++head) {
      heads_[head].forward(
          context, call,
          {.input = input.of_head(head, call.input), .output = output.of_head(head, call.output)});
    }
  }

  void prepare(Preparation& preparation, const CallShape& largest) const {
    heads_.front().prepare(preparation, largest);
  }

 private:
  std::vector<Projection> heads_;
};

}  // namespace narrowgauge
