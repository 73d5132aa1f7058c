// What the linear loss does to matrices: multiplying them, and moving their rows.
#pragma once

#include <cstdint>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"

namespace onepass::losses {

// Copies rows between any two dtypes, times `*scale` if there is one, with a single rounding. A map
// gives the row to use on its side. Where that is negative, zeros are read or nothing is written.
struct RowCopy {
  RowsView<const void> source = {};
  RowsView<void> destination = {};  // may be the source
  int64_t rows = 0;
  const int64_t* source_rows = nullptr;
  const int64_t* destination_rows = nullptr;
  const float* scale = nullptr;
  const float* row_scales = nullptr;  // a further factor for each row

  [[nodiscard]] ONEPASS_INLINE float scale_of(int64_t row) const {
    return (scale != nullptr ? *scale : 1.0F) * (row_scales != nullptr ? row_scales[row] : 1.0F);
  }
  [[nodiscard]] ONEPASS_INLINE int64_t source_row(int64_t row) const {
    return source_rows != nullptr ? source_rows[row] : row;
  }
  [[nodiscard]] ONEPASS_INLINE int64_t destination_row(int64_t row) const {
    return destination_rows != nullptr ? destination_rows[row] : row;
  }
};

void copy_rows(const CpuContext& context, const RowCopy& copy);
void copy_rows(const CudaContext& context, const RowCopy& copy);

// A product of two half-precision matrices, summed in float32. Each has adjacent rows or columns.
struct HalfProduct {
  StridedView<const void, 2> left, right;
  RowsView<void> out;            // of their dtype, or float32
  const void* bias = nullptr;    // a row of `out`'s dtype to add to each
  const float* scale = nullptr;  // on the device; not with `adds`
  bool adds = false;             // to what `out` holds
  // Laid out like `out`, and added times a number on the device. It needs `scale`.
  const void* addend = nullptr;
  const float* addend_scale = nullptr;
  int64_t max_scratch_bytes = 0;
};

// Through cuBLASLt. It returns false, with nothing written, if that has no kernel for the product,
// as for bfloat16 before sm_80.
[[nodiscard]] bool multiply(const CudaContext& context, const HalfProduct& product);

}  // namespace onepass::losses
