// The likeliest classes of each row of float32 logits, and its softmax's sums.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/distillation/rows.h"

namespace onepass::losses {

inline constexpr int kMostTopClasses = 1024;

// A level and its column as one number, which is larger for a likelier class, and then for an
// earlier one. None is 0.
class ClassKey {
 public:
  ClassKey() = default;
  // A NaN counts as -inf. It shows in the sums.
  ONEPASS_INLINE ClassKey(float level, int column) {
    const auto bits = std::bit_cast<uint32_t>(fmaxf(level, -kInfinity));
    const uint32_t ordered = bits >> 31 != 0 ? ~bits : bits | kSign;
    key_ = uint64_t{ordered} << 32 | ~static_cast<uint32_t>(column);
  }

  [[nodiscard]] ONEPASS_INLINE float level() const {
    const auto ordered = static_cast<uint32_t>(key_ >> 32);
    return std::bit_cast<float>(ordered >> 31 != 0 ? ordered & ~kSign : ~ordered);
  }
  [[nodiscard]] ONEPASS_INLINE int column() const {
    return static_cast<int>(~static_cast<uint32_t>(key_));
  }
  ONEPASS_INLINE friend bool operator>(ClassKey a, ClassKey b) { return a.key_ > b.key_; }

 private:
  static constexpr uint32_t kSign = 1U << 31;
  uint64_t key_;
};

// The tile's rows start on multiples of 16 bytes. Results are for each token, and those of dropped
// tokens are left alone, as are the last ones if the tile has fewer than `count` classes.
struct TopClasses {
  RowTile tile;
  int count;
  float* levels;  // from the largest down
  int64_t* classes;
  SoftmaxSums* sums;

  ONEPASS_INLINE void store(int64_t token, int place, float level, int column) const {
    levels[token * count + place] = level;
    classes[token * count + place] = tile.first_class + column;
  }
};

void find_top_classes(const CpuContext& context, const TopClasses& top);
void find_top_classes(const CudaContext& context, const TopClasses& top);

}  // namespace onepass::losses
