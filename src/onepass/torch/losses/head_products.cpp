#include "onepass/torch/losses/head_products.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "onepass/losses/matrices.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {
namespace {

template <typename T>
const T* from_row(const T* for_each_row, Range rows) {
  return for_each_row != nullptr ? for_each_row + rows.start : nullptr;
}

// A Call of its own frees each step's scratch before the next step.
void copy_rows(const at::Tensor& destination, const at::Tensor& source, losses::RowCopy copy) {
  Call call(source.device());
  copy.source = call.read_rows(source);
  copy.destination = Call::write_rows(destination);
  call.run([&](const auto& context) { losses::copy_rows(context, copy); });
}

// For half-precision operands that nothing multiplies as they are. Square blocks of both are
// widened in turn, so that the copies fit in the scratch that cuBLAS would have had.
void multiply_through_float32(const at::Tensor& out, const at::Tensor& left,
                              const at::Tensor& right, const ProductOptions& options) {
  constexpr int64_t kLeastSide = 32;
  const double block_floats = static_cast<double>(options.max_scratch_bytes) / (3 * sizeof(float));
  const int64_t side = std::max(static_cast<int64_t>(std::sqrt(block_floats)) / 8 * 8, kLeastSide);
  const auto block = [&](const at::Tensor& matrix, int64_t row, int64_t column) {
    return matrix.slice(0, row, row + side).slice(1, column, column + side);
  };
  for (int64_t row = 0; row < out.size(0); row += side) {
    for (int64_t column = 0; column < out.size(1); column += side) {
      const at::Tensor result = block(out, row, column);
      at::Tensor sum = Call(out.device()).result(result.sym_sizes(), at::kFloat).tensor();
      if (options.addend.defined()) {
        copy_rows(sum, block(options.addend, row, column),
                  {.rows = sum.size(0), .scale = options.addend_scale});
      } else {
        options.adds ? sum.copy_(result) : sum.zero_();
      }
      if (options.bias.defined()) {
        sum.add_(options.bias.slice(0, column, column + side));
      }
      for (int64_t inner = 0; inner < left.size(1); inner += side) {
        at::addmm_out(sum, sum, as_float32(block(left, row, inner)),
                      as_float32(block(right, inner, column)));
      }
      copy_rows(result, sum, {.rows = sum.size(0), .scale = options.scale});
    }
  }
}

}  // namespace

at::Tensor as_matrix(const at::Tensor& tensor) {
  if (tensor.dim() == 2) {
    return tensor;
  }
  const c10::DimVector sizes{tensor.numel() / tensor.size(-1), tensor.size(-1)};
  return at::detail::computeStride(tensor.sizes(), tensor.strides(), sizes).has_value()
             ? tensor.view(sizes)
             : tensor;
}

bool is_operand(const at::Tensor& matrix, at::ScalarType precision, bool is_fused) {
  const auto has_runs_along = [&](int64_t dim) {
    return matrix.sym_stride(dim) == 1 && matrix.sym_stride(1 - dim) >= matrix.sym_size(dim);
  };
  if (matrix.scalar_type() != precision || matrix.dim() != 2) {
    return false;
  }
  if (is_fused) {
    return has_runs_along(1) && matrix.sym_stride(0) % 8 == 0;
  }
  return has_runs_along(1) || (has_runs_along(0) && matrix.sym_stride(1) % 8 == 0);
}

bool is_readable(const at::Tensor& matrix, at::ScalarType precision, bool is_fused) {
  return is_operand(matrix, precision, is_fused) &&
         (!is_fused || memory_of(matrix).begin % 16 == 0);
}

at::Tensor MatrixBuffer::matrix(int64_t rows, int64_t columns, int64_t stride) {
  if (!elements_.defined() || elements_.numel() < rows * stride) {
    elements_.reset();
    elements_ = Call(device_).result({rows * stride}, dtype_).tensor();
  }
  return matrix_in(elements_, 0, dtype_, rows, columns, stride);
}

Operand::Operand(const at::Tensor& tensor, const int64_t* positions, at::ScalarType precision,
                 bool is_fused, const float* row_scales)
    : tensor_(as_matrix(tensor)),
      positions_(positions),
      row_scales_(row_scales),
      is_copied_(positions != nullptr || row_scales != nullptr ||
                 !is_readable(tensor_, precision, is_fused)),
      stride_(is_fused ? ceil_div(tensor.size(-1), 8) * 8 : tensor.size(-1)),
      buffer_(tensor.device(), precision) {}

at::Tensor Operand::rows(Range range) {
  if (!is_copied_) {
    return range.size == tensor_.size(0) ? tensor_ : tensor_.narrow(0, range.start, range.size);
  }
  at::Tensor copy = buffer_.matrix(range.size, tensor_.size(-1), stride_);
  if (std::exchange(held_, range) != range) {
    copy_rows(copy, positions_ != nullptr ? tensor_ : tensor_.narrow(0, range.start, range.size),
              {.rows = range.size,
               .source_rows = from_row(positions_, range),
               .row_scales = from_row(row_scales_, range)});
  }
  return copy;
}

void multiply(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
              const ProductOptions& options) {
  if (left.scalar_type() == at::kFloat) {
    // torch's own product follows its TF32 setting, and has the CPU's best BLAS.
    at::Tensor result = out;
    if (options.bias.defined() || options.adds) {
      at::addmm_out(result, options.adds ? out : options.bias, left, right);
    } else {
      at::mm_out(result, left, right);
    }
    return;
  }
  Call call(out.device());
  const bool has_addend = options.addend.defined();
  const float* scale =
      has_addend ? call.read_floats(call.result({}, at::kFloat).tensor().fill_(1)) : options.scale;
  const losses::HalfProduct product{
      call.read_strided<2>(left),
      call.read_strided<2>(right),
      Call::write_rows(out),
      options.bias.defined() ? call.read_flat(options.bias).data : nullptr,
      scale,
      options.adds,
      has_addend ? call.read_flat(options.addend).data : nullptr,
      options.addend_scale,
      options.max_scratch_bytes};
  bool is_done = false;
  call.run([&]<typename Context>(const Context& context) {
    if constexpr (std::is_same_v<Context, CudaContext>) {
      is_done = losses::multiply(context, product);
    }
  });
  if (!is_done) {
    multiply_through_float32(out, left, right, options);
  }
}

void store_rows(const at::Tensor& gradient, const int64_t* positions, const at::Tensor& rows,
                const float* scale) {
  copy_rows(gradient, rows, {.rows = rows.size(0), .destination_rows = positions, .scale = scale});
}

GradientSum::GradientSum(at::Tensor gradient, Options options)
    : gradient_(std::move(gradient)),
      options_(std::move(options)),
      sums_(gradient_.device(), at::kFloat) {}

void GradientSum::add(Range range, const at::Tensor& left, const at::Tensor& right, bool is_first,
                      bool is_last) {
  const bool is_scattered = options_.positions != nullptr;
  const at::Tensor out = is_scattered ? gradient_ : gradient_.narrow(0, range.start, range.size);
  const at::ScalarType precision = left.scalar_type();
  const bool can_write_out = out.scalar_type() == precision || out.scalar_type() == at::kFloat;
  if (is_first && is_last && !is_scattered && precision != at::kFloat && can_write_out &&
      !options_.correct && options_.row_scales == nullptr) {
    multiply(out, left, right,
             {.scale = options_.scale, .max_scratch_bytes = options_.max_scratch_bytes});
    return;
  }
  const int64_t hidden = gradient_.size(1);
  at::Tensor sum = out;
  if (is_scattered || out.scalar_type() != at::kFloat) {
    sum = options_.is_interleaved
              ? sums_.matrix(options_.rows, hidden, hidden).narrow(0, range.start, range.size)
              : sums_.matrix(range.size, hidden, hidden);
  }
  multiply(sum, left, right, {.adds = !is_first, .max_scratch_bytes = options_.max_scratch_bytes});
  const int64_t* positions = from_row(options_.positions, range);
  if (is_last && options_.correct) {
    Call call(sum.device());
    options_.correct(range, {call.read_rows(sum), Call::write_rows(out), range.size, nullptr,
                             positions, options_.scale});
  } else if (is_last && (options_.scale != nullptr || !sum.is_same(out))) {
    copy_rows(out, sum,
              {.rows = range.size,
               .destination_rows = positions,
               .scale = options_.scale,
               .row_scales = from_row(options_.row_scales, range)});
  }
}

}  // namespace onepass::ops
