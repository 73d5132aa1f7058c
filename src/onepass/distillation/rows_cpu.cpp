// Spreads a program's rows over threads. One thread takes a whole row, so that its later passes
// read from that core's cache.
#include <cstddef>
#include <cstring>

#include "onepass/distillation/divergence_program.h"
#include "onepass/distillation/rows_simd.h"
#include "onepass/distillation/softmax_programs.h"

namespace onepass::losses {
namespace {

// In halves, so that rounding grows slowly with the number of parts.
template <typename Program, typename Part>
auto merge_range(const Program& program, int64_t begin, int64_t end,  // NOLINT(misc-no-recursion)
                 const Part& part) -> decltype(part(begin)) {
  if (end - begin == 1) {
    return part(begin);
  }
  const int64_t middle = begin + (end - begin) / 2;
  return program.merged(merge_range(program, begin, middle, part),
                        merge_range(program, middle, end, part));
}

void clear(const RowTile& tile, Segment segment) {
  const int64_t element_size = size_of(tile.gradient.dtype);
  const int64_t offset = tile.gradient.offsets[segment.line] + segment.start;
  std::memset(tile.gradient.as<std::byte>() + offset * element_size, 0,
              tile.written(segment) * element_size);
}

template <CpuIsa kIsa, typename Program>
void run_row(const Program& program, Pass pass, const Segments& segments, int64_t line) {
  using Loops = RowLoops<kIsa, Program>;
  const RowTile& tile = program.tile;
  const int64_t row = tile.first_row + line;
  const int64_t begin = line * segments.per_line();
  const int64_t end = begin + segments.per_line();
  const bool is_dropped = tile.is_dropped(row);
  const auto sum_with = [&]<typename Sums>(Sums (*loop)(const Program&, Segment)) {
    const auto part = [&](int64_t index) { return loop(program, segments[index]); };
    return is_dropped ? Sums{} : merge_range(program, begin, end, part);
  };
  if (pass == Pass::kFirst || pass == Pass::kAll) {
    program.first[row] = sum_with(Loops::find_first);
  }
  if constexpr (kHasSecond<Program>) {
    if (pass == Pass::kSecond || pass == Pass::kAll) {
      program.second[row] = sum_with(Loops::find_second);
    }
  }
  if (pass == Pass::kGradient || pass == Pass::kAll) {
    for (int64_t index = begin; index < end && tile.written(segments[index]) > 0; ++index) {
      is_dropped ? clear(tile, segments[index]) : Loops::write_gradient(program, segments[index]);
    }
  }
}

}  // namespace

template <typename Program>
void run_rows(const CpuContext& context, const Program& program, Pass pass) {
  constexpr int64_t kLogitsPerThread = 32768;
  const RowsView<const void>& logits = program.tile.student;
  const Segments segments(logits.rows, logits.columns, kHeldLogits, Segments::kUnlimited);
  const auto run = with_isa(context.isa, [](auto isa) { return run_row<isa, Program>; });
  context.threads.for_each(logits.rows, ceil_div(kLogitsPerThread, logits.columns),
                           [&](int64_t line) { run(program, pass, segments, line); });
}

template <typename Program>
void merge_ranks(const CpuContext& /*context*/, const Program& program, Pass pass,
                 const void* gathered, int64_t ranks) {
  const int64_t rows = program.tile.student.rows;
  const auto merge_into = [&]<typename Sums>(Sums* sums) {
    for (int64_t line = 0; line < rows; ++line) {
      sums[program.tile.first_row + line] = merge_range(program, 0, ranks, [&](int64_t rank) {
        return static_cast<const Sums*>(gathered)[rank * rows + line];
      });
    }
  };
  if (pass == Pass::kFirst) {
    merge_into(program.first);
  } else if constexpr (kHasSecond<Program>) {
    merge_into(program.second);
  }
}

template void run_rows(const CpuContext&, const DivergenceProgram&, Pass);
template void run_rows(const CpuContext&, const SoftmaxProgram&, Pass);
template void run_rows(const CpuContext&, const StatisticsProgram&, Pass);
template void merge_ranks(const CpuContext&, const DivergenceProgram&, Pass, const void*, int64_t);
template void merge_ranks(const CpuContext&, const SoftmaxProgram&, Pass, const void*, int64_t);
template void merge_ranks(const CpuContext&, const StatisticsProgram&, Pass, const void*, int64_t);

}  // namespace onepass::losses
