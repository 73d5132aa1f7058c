// Passes over rows of logits, for losses that need a row's softmax before they can find its terms.
//
// A *program* says what the passes do. The first finds sums over the row. The second, if there is
// one, finds more sums from those, and the last writes the gradient from both. A program is written
// once, for a *share*: the part of a segment that a CPU thread or a GPU warp holds as float32
// levels. A share has
//
//   V                            a few adjacent values, with the vocabulary of scalar_math.h
//   segment                      which may be shorter than its last V; the rest are -inf
//   for_each(body(offset))       visits its Vs
//   load(side, offset), store(side, offset, V)
//   largest(V), total(V)         over the whole share
//   write(values_at(offset))     to the gradient
//
// Where a row's gradient does not need the second sums, a GPU that holds the row writes it during
// the second pass. Its share also has write_as<T>, for a gradient whose type is known.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "onepass/core/array_view.h"
#include "onepass/core/context.h"
#include "onepass/core/team.h"
#include "onepass/distillation/levels.h"
#include "onepass/losses/labels.h"

namespace onepass::losses {

enum Side : uint8_t { kStudent, kTeacher };

// Some rows and a run of their classes. What is kept for each row is indexed by `row`, which counts
// from the first tile's first one.
struct RowTile {
  RowsView<const void> student = {}, teacher = {};
  Levels student_levels, teacher_levels;
  Labels labels;
  const int64_t* tokens = nullptr;  // of each row, unless the rows are all the tokens in order
  bool may_drop_rows = true;        // a dropped row has sums and a gradient of 0
  int64_t first_row = 0, first_class = 0;
  RowsView<void> gradient = {};    // of the tile's first classes, or none
  const float* factors = nullptr;  // on each row's gradient, in place of the program's own

  [[nodiscard]] ONEPASS_INLINE int64_t row(Segment segment) const {
    return first_row + segment.line;
  }
  [[nodiscard]] ONEPASS_INLINE int64_t token(int64_t row) const {
    return tokens != nullptr ? tokens[row] : row;
  }
  [[nodiscard]] ONEPASS_INLINE bool is_dropped(int64_t row) const {
    return may_drop_rows && labels.is_ignored(token(row));
  }
  // How many of the segment's classes the gradient has.
  [[nodiscard]] ONEPASS_INLINE int written(Segment segment) const {
    const int64_t left = gradient.columns > segment.start ? gradient.columns - segment.start : 0;
    return left < segment.length ? static_cast<int>(left) : segment.length;
  }
};

// The second sums of a program that has none.
struct alignas(16) NoSums {};

template <typename Program>
inline constexpr bool kHasSecond = !std::is_same_v<typename Program::Second, NoSums>;

// The first two need every class of a row. kAll reads a row from memory once, if the device can.
enum class Pass : uint8_t { kFirst, kSecond, kGradient, kAll };

template <typename Program>
void run_rows(const CpuContext& context, const Program& program, Pass pass);
template <typename Program>
void run_rows(const CudaContext& context, const Program& program, Pass pass);

// Replaces the pass's sums for the tile's rows with those of all ranks, which follow each other in
// `gathered`.
template <typename Program>
void merge_ranks(const CpuContext& context, const Program& program, Pass pass, const void* gathered,
                 int64_t ranks);
template <typename Program>
void merge_ranks(const CudaContext& context, const Program& program, Pass pass,
                 const void* gathered, int64_t ranks);

// The steps that programs share.

template <typename Share>
ONEPASS_TEAM_CODE void convert_to_levels(const Share& share, Side side, const Levels& levels) {
  if (!levels.is_identity()) {
    share.for_each(
        [&](int offset) { share.store(side, offset, levels(share.load(side, offset))); });
  }
}

template <int kSides, typename Share>
ONEPASS_TEAM_CODE std::array<float, kSides> find_maxima(const Share& share) {
  typename Share::V of_student = -kLargestFinite;
  typename Share::V of_teacher = -kLargestFinite;
  share.for_each([&](int offset) {
    of_student = at_least(of_student, share.load(kStudent, offset));
    if constexpr (kSides == 2) {
      of_teacher = at_least(of_teacher, share.load(kTeacher, offset));
    }
  });
  if constexpr (kSides == 2) {
    return {share.largest(of_student), share.largest(of_teacher)};
  } else {
    return {share.largest(of_student)};
  }
}

// From the sums that the row has stored. A second pass leaves what the gradient is made from.
template <typename Program, typename Share>
ONEPASS_TEAM_CODE void write_gradient_alone(const Program& program, const Share& share) {
  const int64_t row = program.tile.row(share.segment);
  const typename Program::First first = program.first[row];
  typename Program::Second second{};
  if constexpr (kHasSecond<Program>) {
    second = program.second[row];
    static_cast<void>(program.find_second(share, first));
  }
  program.write_gradient(share, first, second);
}

}  // namespace onepass::losses
