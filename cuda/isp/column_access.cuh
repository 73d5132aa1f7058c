// How a thread of the photometric loss reads down one column of its images, and writes one.
// Any strides cost the same.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_math.h"

namespace onepass::isp::strip {

using Bits = uint32_t;  // one for each row or column

__device__ inline bool has(Bits bits, int index) { return ((bits >> index) & 1U) != 0; }

// Samples that are equally far apart.
template <typename Byte>
class Column {
 public:
  __device__ Column(Byte* first, int64_t row_bytes) : next_(first), row_bytes_(row_bytes) {}

  // Calls `visit(row, address)` for the `wanted` ones of the next rows, and `skip(row)` otherwise.
  template <int kCount, typename Visit, typename Skip>
  __device__ void advance(Bits wanted, const Visit& visit, const Skip& skip) {
    constexpr Bits kAll = (1U << kCount) - 1;
    if ((wanted & kAll) == kAll) {
#pragma unroll
      for (int row = 0; row < kCount; ++row) {
        visit(row, take());
      }
    } else {
#pragma unroll
      for (int row = 0; row < kCount; ++row) {
        Byte* address = take();
        has(wanted, row) ? visit(row, address) : skip(row);
      }
    }
  }

 private:
  __device__ Byte* take() {
    Byte* address = next_;
    // Spelt out, or the compiler finds each address by a 64-bit multiplication.
    asm("add.s64 %0, %0, %1;" : "+l"(next_) : "l"(row_bytes_));
    return address;
  }

  Byte* next_;
  int64_t row_bytes_;
};

struct SamplePlace {
  int64_t image, row, column;
  int channel;
  bool is_beside_image;
};

// Formats are chosen at run time, once for several rows.
struct AnyFormats {
  template <typename Body>
  __device__ static void with_pred(const PhotometricInputs& inputs, const Body& body) {
    inputs.pred.with_type(body);
  }
  template <typename Body>
  __device__ static void with_target(const PhotometricInputs& inputs, const Body& body) {
    inputs.target.with_type(body);
  }
  __device__ static bool has_mask(const PhotometricInputs& inputs) {
    return inputs.mask.data != nullptr;
  }
};

// What most trainers pass. Knowing it keeps the loop within the instruction cache.
template <typename Target, bool kHasMask>
struct FloatPred {
  template <typename Body>
  __device__ static void with_pred(const PhotometricInputs& /*inputs*/, const Body& body) {
    body(float{});
  }
  template <typename Body>
  __device__ static void with_target(const PhotometricInputs& /*inputs*/, const Body& body) {
    body(Target{});
  }
  __device__ static bool has_mask(const PhotometricInputs& /*inputs*/) { return kHasMask; }
};

template <size_t kCount>
using Raw = std::array<uint32_t, kCount>;

// Rows as they were loaded. Converting them would wait, so it is left until they are needed.
template <size_t kCount>
struct Pending {
  Raw<kCount> pred, target, mask;
};

template <typename Formats>
class PairReader {
  template <typename T>
  using WordFor = std::conditional_t<sizeof(T) == 4, uint32_t,
                                     std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

 public:
  __device__ PairReader(const PhotometricInputs& inputs, const SamplePlace& at)
      : inputs_(inputs),
        pred_(column_of(inputs.pred, at)),
        target_(column_of(inputs.target, at)),
        mask_(column_of(inputs.mask.data, inputs.mask.offset(at.image, at.row, at.column),
                        inputs.mask.strides[1], at, kPaddingIsKept)) {}

  // Rows that are not `wanted` read as padding.
  template <size_t kCount>
  __device__ void load(Bits wanted, Pending<kCount>& pending) {
    Formats::with_pred(inputs_,
                       [&]<typename T>(T) { load<WordFor<T>>(pred_, wanted, 0, pending.pred); });
    Formats::with_target(
        inputs_, [&]<typename T>(T) { load<WordFor<T>>(target_, wanted, 0, pending.target); });
    if (Formats::has_mask(inputs_)) {
      load<uint8_t>(mask_, wanted, kPaddingIsKept, pending.mask);
    }
  }

  // Returns the rows that the mask leaves out.
  template <size_t kCount>
  __device__ Bits convert(const Pending<kCount>& pending, SamplePair<float>* pairs) const {
    std::array<float, kCount> pred;
    std::array<float, kCount> target;
    Formats::with_pred(inputs_, [&]<typename T>(T) { pred = values_of<T>(pending.pred); });
    Formats::with_target(inputs_, [&]<typename T>(T) { target = values_of<T>(pending.target); });
    Bits left_out = 0;
    if (Formats::has_mask(inputs_)) {
      // Not by comparing: the compiler would move that up to the loads, and wait for them there.
      left_out = (1U << kCount) - 1;
#pragma unroll
      for (size_t row = 0; row < kCount; ++row) {
        left_out -= ((pending.mask[row] + 255) >> 8) << row;
      }
#pragma unroll
      for (size_t row = 0; row < kCount; ++row) {
        if (has(left_out, static_cast<int>(row))) {
          pred[row] = target[row] = kLeftOut;
        }
      }
    }
#pragma unroll
    for (size_t row = 0; row < kCount; ++row) {
      pairs[row] = SamplePair<float>::of(pred[row], target[row]);
    }
    return left_out;
  }

 private:
  using Source = Column<const char>;

  // Beyond the image, samples are 0 and the mask is this.
  static constexpr uint32_t kPaddingIsKept = 1;

  // A column beside the image reads `padding`, 0 or 1, over and over, so that its warp does not
  // diverge.
  __device__ static Source column_of(const void* data, int64_t offset_bytes, int64_t row_bytes,
                                     const SamplePlace& at, uint32_t padding) {
    static const uint32_t zero = 0;
    static const uint32_t one = 1;
    return at.is_beside_image
               ? Source(reinterpret_cast<const char*>(padding == 0 ? &zero : &one), 0)
               : Source(static_cast<const char*>(data) + offset_bytes, row_bytes);
  }

  __device__ static Source column_of(const SampleView& view, const SamplePlace& at) {
    const int64_t bytes = view.is_bytes ? 1 : size_of(view.dtype);
    return column_of(view.data,
                     bytes * offset_of(view.strides, at.image, at.row, at.column, at.channel),
                     bytes * view.strides[1], at, 0);
  }

  template <typename Word, size_t kCount>
  __device__ static void load(Source& source, Bits wanted, uint32_t padding, Raw<kCount>& raw) {
    source.template advance<kCount>(
        wanted,
        [&](int row, const char* address) {
          raw[row] = __ldg(reinterpret_cast<const Word*>(address));
        },
        [&](int row) { raw[row] = padding; });
  }

  template <typename T, size_t kCount>
  __device__ static std::array<float, kCount> values_of(const Raw<kCount>& raw) {
    std::array<float, kCount> values;
#pragma unroll
    for (size_t row = 0; row < kCount; ++row) {
      values[row] = sample_value(std::bit_cast<T>(static_cast<WordFor<T>>(raw[row])));
    }
    return values;
  }

  const PhotometricInputs& inputs_;
  Source pred_, target_, mask_;
};

}  // namespace onepass::isp::strip
