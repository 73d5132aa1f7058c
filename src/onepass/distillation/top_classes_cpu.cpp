#include <algorithm>
#include <array>
#include <functional>
#include <span>

#include "onepass/distillation/softmax_programs.h"
#include "onepass/distillation/top_classes.h"

namespace onepass::losses {
namespace {

// A cap keeps the classes' order, so only the chosen ones need their levels.
void choose_in_row(const TopClasses& top, int64_t line, int64_t token) {
  const float* logits = top.tile.student.row<float>(line);
  const int columns = narrow(top.tile.student.columns);
  const Levels& levels = top.tile.student_levels;
  std::array<ClassKey, size_t{2} * kMostTopClasses> room;
  const std::span heap(room.data(), std::min(top.count, columns));
  int column = 0;
  for (ClassKey& key : heap) {
    key = {logits[column] * levels.sign(), column};
    ++column;
  }
  std::ranges::make_heap(heap, std::greater<>());
  for (float least = heap.front().level(); column < columns; ++column) {
    if (const float value = logits[column] * levels.sign(); value > least) {
      std::ranges::pop_heap(heap, std::greater<>());
      heap.back() = {value, column};
      std::ranges::push_heap(heap, std::greater<>());
      least = heap.front().level();
    }
  }
  for (ClassKey& key : heap) {
    key = top.key(levels(logits[key.column()]), key.column());
  }
  const std::span both(room.data(), heap.size() + top.found());
  for (int place = 0; place < top.found(); ++place) {
    both[heap.size() + place] = top.load(token, place);
  }
  std::ranges::sort(both, std::greater<>());
  for (int place = 0; place < std::min(top.count, narrow(std::ssize(both))); ++place) {
    top.store(token, place, both[place]);
  }
}

}  // namespace

void find_top_classes(const CpuContext& context, const TopClasses& top) {
  const RowTile& tile = top.tile;
  narrow(tile.first_class + tile.student.columns);  // a key holds a class as an int
  auto* sums = context.scratch.array<RowSoftmaxSums>(tile.first_row + tile.student.rows);
  run_rows(context, SoftmaxProgram{tile, sums}, Pass::kFirst);
  context.threads.for_each(tile.student.rows, 1, [&](int64_t line) {
    if (const int64_t row = tile.first_row + line; !tile.is_dropped(row)) {
      top.add_sums(tile.token(row), {sums[row].max, sums[row].sum});
      choose_in_row(top, line, tile.token(row));
    }
  });
}

}  // namespace onepass::losses
