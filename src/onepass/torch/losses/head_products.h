// The products of a linear layer and of its gradients, a tile at a time.
//
// *Rows* are the tokens that get logits. Tiles are views of buffers that live as long as these
// objects, so a pass allocates each buffer once.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "onepass/losses/matrices.h"
#include "onepass/torch/losses/head_plan.h"

namespace onepass::ops {

// As [rows, hidden] if that takes no copy, or else as it is.
at::Tensor as_matrix(const at::Tensor& tensor);

// Whether a product can read this matrix where it is.
// The fused product needs rows that are multiples of 16 bytes apart.
bool is_operand(const at::Tensor& matrix, at::ScalarType precision, bool is_fused);

// The same for a matrix that has data, since the fused product also needs its start aligned.
bool is_readable(const at::Tensor& matrix, at::ScalarType precision, bool is_fused);

// Uninitialised, and grown when a larger matrix is asked for.
class MatrixBuffer {
 public:
  MatrixBuffer(at::Device device, at::ScalarType dtype) : device_(device), dtype_(dtype) {}
  at::Tensor matrix(int64_t rows, int64_t columns, int64_t stride);

 private:
  at::Device device_;
  at::ScalarType dtype_;
  at::Tensor elements_;
};

// Rows of the input or of the weight, copied only if a product cannot read them in place.
class Operand {
 public:
  // `positions`, if not null, says which of the tensor's rows each row is. It is needed unless
  // as_matrix succeeds. `row_scales`, if not null, multiplies them.
  Operand(const at::Tensor& tensor, const int64_t* positions, at::ScalarType precision,
          bool is_fused, const float* row_scales = nullptr);
  at::Tensor rows(Range range);

 private:
  at::Tensor tensor_;
  const int64_t* positions_;
  const float* row_scales_;
  bool is_copied_;
  int64_t stride_;  // of a copy
  MatrixBuffer buffer_;
  std::optional<Range> held_;
};

struct ProductOptions {
  at::Tensor bias = {};  // NOLINT(readability-redundant-member-init): or GCC warns
  const float* scale = nullptr;
  bool adds = false;
  // Laid out like the result, and added to it times `*addend_scale`. Not with the last two.
  at::Tensor addend = {};  // NOLINT(readability-redundant-member-init)
  const float* addend_scale = nullptr;
  int64_t max_scratch_bytes = 0;
};

// Only half-precision operands take a scale or an addend.
void multiply(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
              const ProductOptions& options);

// Stores float32 rows, scaled and rounded, at their positions in `gradient` if there are any.
void store_rows(const at::Tensor& gradient, const int64_t* positions, const at::Tensor& rows,
                const float* scale);

// Contiguous, with matrices as [rows, hidden]. Those that are not wanted are undefined.
struct HeadGradients {
  at::Tensor input, weight, bias;

  [[nodiscard]] Wanted wanted() const {
    return {input.defined(), weight.defined(), bias.defined()};
  }
};

// A matrix of gradients as a sum of products. It is summed in float32, then scaled and rounded
// once.
class GradientSum {
 public:
  // Takes the place of store_rows, for those rows' complete sums.
  using Correction = std::function<void(Range, const losses::RowCopy&)>;

  struct Options {
    const int64_t* positions = nullptr;
    const float* scale = nullptr;
    bool is_interleaved = false;  // other ranges begin before one is complete
    int64_t rows = 0;
    int64_t max_scratch_bytes = 0;
    Correction correct = nullptr;
    const float* row_scales = nullptr;  // not with a correction
  };

  GradientSum(at::Tensor gradient, Options options);
  void add(Range range, const at::Tensor& left, const at::Tensor& right, bool is_first,
           bool is_last);

 private:
  at::Tensor gradient_;
  Options options_;
  MatrixBuffer sums_;
};

}  // namespace onepass::ops
