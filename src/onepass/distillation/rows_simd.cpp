#include "onepass/distillation/rows_simd.h"

#include "onepass/core/lanes.h"
#include "onepass/distillation/divergence_program.h"
#include "onepass/distillation/softmax_programs.h"

namespace onepass::losses {
namespace {

// The share of rows.h: a whole segment.
template <int kSides>
class HeldSegment {
 public:
  using V = Lanes<2>;
  const Segment segment;

  HeldSegment(const RowTile& tile, Segment segment) : segment(segment), tile_(tile) {
    hold(kStudent, tile.student, tile.student_levels);
    if constexpr (kSides == 2) {
      hold(kTeacher, tile.teacher, tile.teacher_levels);
    }
  }

  template <typename Body>
  ONEPASS_INLINE void for_each(const Body& body) const {
    for (int offset = 0; offset < segment.length; offset += V::kCount) {
      body(offset);
    }
  }

  [[nodiscard]] ONEPASS_INLINE V load(Side side, int offset) const {
    return V::load(&levels_[side][offset]);
  }
  ONEPASS_INLINE void store(Side side, int offset, const V& values) const {
    values.store(&levels_[side][offset]);
  }

  [[nodiscard]] static float largest(const V& values) {
    float lanes[V::kCount];
    values.store(lanes);
    float largest = -kInfinity;
    for (const float lane : lanes) {
      largest = at_least(lane, largest);  // a NaN is in the sums as well
    }
    return largest;
  }

  [[nodiscard]] static float total(const V& values) {
    LaneSum sum;
    sum += values;
    return sum.total();
  }

  template <typename ValuesAt>
  ONEPASS_INLINE void write(const ValuesAt& values_at) const {
    const int written = tile_.written(segment);
    with_element_type(tile_.gradient.dtype, [&]<typename T>(T) {
      T* out = tile_.gradient.row<T>(segment.line) + segment.start;
      for (int offset = 0; offset < written; offset += V::kCount) {
        values_at(offset).store(out + offset, written - offset);
      }
    });
  }

 private:
  void hold(Side side, const RowsView<const void>& logits, const Levels& levels) {
    with_element_type(logits.dtype, [&]<typename T>(T) {
      const T* source = logits.row<T>(segment.line) + segment.start;
      for_each([&](int offset) {
        store(side, offset, V::load(source + offset, segment.length - offset));
      });
    });
    for (int offset = segment.length; offset % V::kCount != 0; ++offset) {
      levels_[side][offset] = levels.absent();
    }
    convert_to_levels(*this, side, levels);
  }

  const RowTile& tile_;
  alignas(64) mutable float levels_[kSides][kHeldLogits];
};

}  // namespace

template <CpuIsa kIsa, typename Program>
Program::First RowLoops<kIsa, Program>::find_first(const Program& program, Segment segment) {
  return program.find_first(HeldSegment<Program::kSides>(program.tile, segment));
}

template <CpuIsa kIsa, typename Program>
Program::Second RowLoops<kIsa, Program>::find_second(const Program& program, Segment segment) {
  if constexpr (kHasSecond<Program>) {
    return program.find_second(HeldSegment<Program::kSides>(program.tile, segment),
                               program.first[program.tile.row(segment)]);
  }
  return {};
}

template <CpuIsa kIsa, typename Program>
void RowLoops<kIsa, Program>::write_gradient(const Program& program, Segment segment) {
  write_gradient_alone(program, HeldSegment<Program::kSides>(program.tile, segment));
}

template struct RowLoops<kThisIsa, DivergenceProgram>;
template struct RowLoops<kThisIsa, SoftmaxProgram>;
template struct RowLoops<kThisIsa, StatisticsProgram>;

}  // namespace onepass::losses
