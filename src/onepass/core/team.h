// Small work whose steps depend on each other, written once for both devices.
//
// A team runs one task: on a CPU it is one thread, and on a GPU one block (cuda/block_team.cuh).
// Every member must make the same calls in the same order, and a call's writes are visible to the
// whole team when it returns.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/context.h"

// These mark a function that takes a team, and a local variable that the members share.
#ifdef __CUDACC__
#define ONEPASS_TEAM_CODE __device__ __forceinline__
#define ONEPASS_TEAM_SHARED __shared__
#else
#define ONEPASS_TEAM_CODE inline
#define ONEPASS_TEAM_SHARED
#endif

namespace onepass {

struct SerialTeam {
  template <typename Body>
  void for_each(int64_t count, const Body& body) const {
    for (int64_t index = 0; index < count; ++index) {
      body(index);
    }
  }

  // Calls `body(index, rank)` where `is_chosen(index)`; `rank` counts the chosen ones before it.
  template <typename Test, typename Body>
  void for_each_chosen(int64_t count, const Test& is_chosen, const Body& body) const {
    for (int64_t index = 0, rank = 0; index < count; ++index) {
      if (is_chosen(index)) {
        body(index, rank++);
      }
    }
  }

  // Every member gets the sum of `term(index)`, by its type's own operator+.
  template <typename Term>
  [[nodiscard]] auto sum(int64_t count, const Term& term) const {
    decltype(term(count)) total{};
    for (int64_t index = 0; index < count; ++index) {
      total = total + term(index);
    }
    return total;
  }

  // A hint that the values will be read soon.
  void prefetch(const float* /*values*/, int /*count*/) const {}

  // For a matrix of `term(row, column)`, calls `store(row, sum)` for each row. The two forms of
  // sum differ in speed alone: choose the one in which the columns are adjacent in memory.
  template <int kRows, int kColumns, typename Term, typename Store>
  void sum_rows(const Term& term, const Store& store) const {
    for (int row = 0; row < kRows; ++row) {
      double sum = 0;
      for (int column = 0; column < kColumns; ++column) {
        sum += term(row, column);
      }
      store(row, static_cast<float>(sum));
    }
  }

  // Calls `store(column, sum)` for each column. A GPU thread works on `kBatch` terms at once.
  template <int kColumns, int kBatch = 8, typename Term, typename Store>
  void sum_columns(int64_t rows, const Term& term, const Store& store) const {
    std::array<double, kColumns> sums{};
    for (int64_t row = 0; row < rows; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        sums[column] += term(row, column);
      }
    }
    for (int column = 0; column < kColumns; ++column) {
      store(column, static_cast<float>(sums[column]));
    }
  }
};

// Calls `step(team, task)` for each task. `Step::kThreads` is the size of a GPU's team.
template <typename Step>
void run_teams(const CpuContext& context, int64_t tasks, const Step& step) {
  context.threads.for_each(tasks, 1, [&](int64_t task) { step(SerialTeam{}, task); });
}

}  // namespace onepass
