// 64-bit work splitting.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include "onepass/core/error.h"
#include "onepass/core/macros.h"

namespace onepass {

ONEPASS_INLINE constexpr int64_t ceil_div(int64_t count, int64_t step) {
  return (count + step - 1) / step;
}

// The one conversion from a 64-bit size to a 32-bit one.
inline int32_t narrow(int64_t value) {
  if (!std::in_range<int32_t>(value)) {
    fail(value, " does not fit in 32 bits");
  }
  return static_cast<int32_t>(value);
}

// Division by a number that is known before the kernel starts, as one multiplication. A GPU has no
// 64-bit divide instruction and spends about a hundred others on one.
class Divider {
 public:
  struct Result {
    int64_t quotient;
    int64_t remainder;
  };

  Divider() = default;

  // A divisor of 0 is taken as 1: an empty dimension has no index to divide.
  explicit Divider(int64_t divisor)
      : divisor_(std::max<int64_t>(divisor, 1)),
        shift_(std::bit_width(static_cast<uint64_t>(divisor_ - 1))) {
    const Wide excess = (Wide{1} << shift_) - divisor_;
    multiplier_ = static_cast<uint64_t>((excess << 64) / divisor_) + 1;
  }

  [[nodiscard]] ONEPASS_INLINE int64_t divisor() const { return divisor_; }

  // `dividend` must not be negative.
  [[nodiscard]] ONEPASS_INLINE Result divide(int64_t dividend) const {
    const auto bits = static_cast<uint64_t>(dividend);
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(bits, multiplier_);
#else
    const auto high = static_cast<uint64_t>((Wide{bits} * multiplier_) >> 64);
#endif
    const auto quotient = static_cast<int64_t>((high + bits) >> shift_);
    return {quotient, dividend - quotient * divisor_};
  }

 private:
  using Wide = __uint128_t;

  int64_t divisor_ = 1;
  uint64_t shift_ = 0;
  uint64_t multiplier_ = 1;
};

// One piece of a line. Only its length is 32-bit.
struct Segment {
  int64_t line;
  int64_t start;
  int32_t length;
};

// Cuts equally long lines (rows of logits, images) into segments, numbered line by line. The cut
// depends on the sizes alone, so a sum over segments has the same bits on any number of threads.
class Segments {
 public:
  // Segments start at multiples of this, and so share the alignment of their line.
  static constexpr int64_t kGranule = 256;
  static constexpr int64_t kUnlimited = INT64_MAX;

  Segments(int64_t lines, int64_t line_length, int64_t wanted_length, int64_t max_per_line)
      : lines_(lines), line_length_(line_length) {
    const int64_t pieces =
        std::clamp<int64_t>(ceil_div(line_length, wanted_length), 1, max_per_line);
    const int64_t even_share = std::max<int64_t>(ceil_div(line_length, pieces), 1);
    length_ = narrow(ceil_div(even_share, kGranule) * kGranule);
    per_line_ = Divider(ceil_div(line_length, length_));
  }

  [[nodiscard]] ONEPASS_INLINE int64_t per_line() const { return per_line_.divisor(); }
  [[nodiscard]] ONEPASS_INLINE int64_t count() const { return lines_ * per_line(); }

  ONEPASS_INLINE Segment operator[](int64_t index) const {
    const auto [line, piece] = per_line_.divide(index);
    const int64_t start = piece * length_;
    const int64_t left = line_length_ - start;
    return {line, start, left < length_ ? static_cast<int32_t>(left) : length_};
  }

 private:
  int64_t lines_;
  int64_t line_length_;
  int32_t length_;
  Divider per_line_;
};

}  // namespace onepass
