// Views of memory that somebody else owns. Sizes, strides and offsets are 64-bit and count
// elements. `Data` is `const void` for a view that reads and `void` for one that writes.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "onepass/core/dtype.h"
#include "onepass/core/index.h"
#include "onepass/core/macros.h"

namespace onepass {

template <typename Data>
struct Elements {
  Data* data = nullptr;
  DType dtype = DType::kFloat32;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE auto* as() const {
    return static_cast<std::conditional_t<std::is_const_v<Data>, const T, T>*>(data);
  }

  // For a stray element. Loops choose the type once, outside.
  [[nodiscard]] ONEPASS_INLINE float value_at(int64_t offset) const {
    if (dtype == DType::kFloat32) {
      return as<float>()[offset];
    }
    return dtype == DType::kBFloat16 ? to_float(as<BFloat16>()[offset])
                                     : to_float(as<Float16>()[offset]);
  }

  ONEPASS_INLINE void set(int64_t offset, float value) const {
    with_element_type(dtype, [&]<typename T>(T) { as<T>()[offset] = from_float<T>(value); });
  }
};

// Adjacent elements, in whatever order memory has them.
template <typename Data>
struct FlatView : Elements<Data> {
  int64_t size = 0;
};

template <typename... Indices>
ONEPASS_INLINE int64_t offset_of(const std::array<int64_t, sizeof...(Indices)>& strides,
                                 Indices... indices) {
  int64_t offset = 0;
  int dim = 0;
  ((offset += indices * strides[dim++]), ...);
  return offset;
}

// Any strides. A dimension of size 1 has stride 0, so it broadcasts.
template <typename Data, int Rank>
struct StridedView : Elements<Data> {
  std::array<int64_t, Rank> sizes{};
  std::array<int64_t, Rank> strides{};

  template <typename... Indices>
    requires(sizeof...(Indices) == Rank)
  ONEPASS_INLINE float operator()(Indices... indices) const {
    return this->value_at(offset_of(strides, indices...));
  }
};

// Likewise for bytes, which kernels only read: masks and 8-bit photos.
template <int Rank>
struct StridedBytes {
  const uint8_t* data = nullptr;
  std::array<int64_t, Rank> strides{};

  template <typename... Indices>
    requires(sizeof...(Indices) == Rank)
  [[nodiscard]] ONEPASS_INLINE int64_t offset(Indices... indices) const {
    return offset_of(strides, indices...);
  }
};

// Where each row of an array starts, for leading dimensions with any strides.
class RowOffsets {
 public:
  static constexpr int kMaxDims = 6;

  // Adds the next dimension outward, merging it with the last where the strides allow.
  // Returns false when there is no room for it.
  [[nodiscard]] bool add_outer(int64_t size, int64_t stride) {
    if (size == 1) {
      return true;
    }
    if (dims_ > 0 && stride == strides_[dims_ - 1] * sizes_[dims_ - 1].divisor()) {
      sizes_[dims_ - 1] = Divider(sizes_[dims_ - 1].divisor() * size);
      return true;
    }
    if (dims_ == kMaxDims) {
      return false;
    }
    sizes_[dims_] = Divider(size);
    strides_[dims_++] = stride;
    return true;
  }

  ONEPASS_INLINE int64_t operator[](int64_t row) const {
    int64_t offset = 0;
    ONEPASS_UNROLL
    for (int dim = 0; dim < kMaxDims; ++dim) {
      if (dim + 1 >= dims_) {
        return offset + row * strides_[dim];
      }
      const auto [outer, inner] = sizes_[dim].divide(row);
      offset += inner * strides_[dim];
      row = outer;
    }
    return offset;
  }

 private:
  int dims_ = 0;
  std::array<Divider, kMaxDims> sizes_{};
  std::array<int64_t, kMaxDims> strides_{};
};

// Rows of adjacent elements.
template <typename Data>
struct RowsView : Elements<Data> {
  int64_t rows = 0;
  int64_t columns = 0;
  RowOffsets offsets;

  template <typename T>
  [[nodiscard]] ONEPASS_INLINE auto* row(int64_t index) const {
    return this->template as<T>() + offsets[index];
  }
};

// A vector of int32 or int64. A stride of 0 repeats one value.
struct IndexView {
  const void* data = nullptr;
  bool is_int64 = true;
  int64_t stride = 1;

  ONEPASS_INLINE int64_t operator[](int64_t position) const {
    return is_int64 ? static_cast<const int64_t*>(data)[position * stride]
                    : static_cast<const int32_t*>(data)[position * stride];
  }
};

}  // namespace onepass
