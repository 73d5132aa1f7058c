// The likeliest classes of each row of float32 logits, and its softmax's sums. A row's tiles come
// in order, and each one's classes are merged with those found so far.
#pragma once

#include <bit>
#include <cstdint>

#include "onepass/distillation/rows.h"

namespace onepass::losses {

inline constexpr int kMostTopClasses = 1024;

// A level and its class as one number, which is larger for a likelier class, and then for an
// earlier one. None is 0.
class ClassKey {
 public:
  ClassKey() = default;
  // A NaN counts as -inf, and shows in the sums. Adding 0 makes the two zeros equal.
  ONEPASS_INLINE ClassKey(float level, int column) {
    const auto bits = std::bit_cast<uint32_t>(fmaxf(level, -kInfinity) + 0.0F);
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
// tokens are left alone, as are the last ones until there have been `count` classes.
struct TopClasses {
  RowTile tile;
  int count;
  int64_t earlier;  // the classes in the row's tiles before this one
  float* levels;    // from the largest down
  int64_t* classes;
  SoftmaxSums* sums;

  // How many those tiles have left.
  [[nodiscard]] ONEPASS_INLINE int found() const {
    return earlier < count ? static_cast<int>(earlier) : count;
  }
  [[nodiscard]] ONEPASS_INLINE ClassKey key(float level, int column) const {
    return {level, static_cast<int>(tile.first_class) + column};
  }
  [[nodiscard]] ONEPASS_INLINE ClassKey load(int64_t token, int place) const {
    return {levels[token * count + place], static_cast<int>(classes[token * count + place])};
  }
  ONEPASS_INLINE void store(int64_t token, int place, ClassKey key) const {
    levels[token * count + place] = key.level();
    classes[token * count + place] = key.column();
  }
  ONEPASS_INLINE void add_sums(int64_t token, SoftmaxSums own) const {
    sums[token] = earlier > 0 ? merge(sums[token], own, tile.student_levels.rate()) : own;
  }
};

void find_top_classes(const CpuContext& context, const TopClasses& top);
void find_top_classes(const CudaContext& context, const TopClasses& top);

// A GPU first finds the sums of each *box* of adjacent classes. It then reads only the boxes whose
// maximum could be among the top.
inline constexpr int kBoxClasses = 64;

// `boxes` has each row's in turn. `is_converted` is whether the tile has levels in place of logits.
void choose_from_boxes(const CudaContext& context, const TopClasses& top, const SoftmaxSums* boxes,
                       bool is_converted);

}  // namespace onepass::losses
