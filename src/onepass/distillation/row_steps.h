// Small kernels that see only each row's sums. Each is a step for the teams of core/team.h.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "onepass/core/team.h"
#include "onepass/distillation/divergence_program.h"
#include "onepass/distillation/softmax_programs.h"
#include "onepass/losses/token_math.h"

namespace onepass::losses {

// For these, and for the steps of pick_steps.h.
template <typename Step>
void run_row_step(const CpuContext& context, const Step& step);
template <typename Step>
void run_row_step(const CudaContext& context, const Step& step);

// One team sees all rows: that is little beside the work on their logits.
struct ForAllRows {
  static constexpr int kThreads = 512;
  int64_t rows;

  [[nodiscard]] static int64_t tasks() { return 1; }
};

// A team for each run of rows.
struct ForEachRow {
  static constexpr int kThreads = 128;
  int64_t rows;

  [[nodiscard]] int64_t tasks() const { return ceil_div(rows, kThreads); }

  template <typename Team, typename Body>
  ONEPASS_TEAM_CODE void for_each_row(const Team& team, int64_t task, const Body& body) const {
    const int64_t first = task * kThreads;
    team.for_each(std::min(rows - first, int64_t{kThreads}),
                  [&](int64_t index) { body(first + index); });
  }
};

// NaN for a target out of range.
ONEPASS_INLINE float weight_of(const Labels& labels, int64_t token) {
  return labels.token_weight(token) * labels.target_weight(token);
}

// The results for each token must be 0 beforehand, since dropped tokens have no row.
struct FinishDivergence : ForAllRows {
  DivergenceProgram program;
  float* loss;       // one per token for Reduction::kNone, or else one
  float* entropies;  // one per token, or null
  float* on_tokens;  // what the reduction multiplies each token's loss by

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t /*task*/) const {
    const RowTile& tile = program.tile;
    const Labels& labels = tile.labels;
    const bool is_per_token = labels.options.reduction == Reduction::kNone;
    const LossTotals totals = team.sum(rows, [&](int64_t row) {
      if (tile.is_dropped(row)) {
        return LossTotals{};
      }
      const int64_t token = tile.token(row);
      double value = program.divergence(program.second[row]);
      if (const float on_labels = program.options.on_cross_entropy; on_labels != 0) {
        value += on_labels * program.cross_entropy(program.first[row]);
      }
      value *= weight_of(labels, token);
      if (is_per_token) {
        loss[token] = static_cast<float>(value * reduction_factor(labels, 1));
      }
      if (entropies != nullptr) {
        entropies[token] = DivergenceProgram::entropy(program.first[row], program.second[row]);
      }
      const float weight = labels.token_weight(token);
      return LossTotals{value, 0, 0, {weight, weight, 1}, 0};
    });
    team.for_each(1, [&](int64_t) {
      const double factor = ReductionFactors(labels, totals.denominators).on_cross_entropy;
      *on_tokens = static_cast<float>(factor);
      if (!is_per_token) {
        *loss = static_cast<float>(totals.cross_entropy * factor);
      }
    });
  }
};

// A row's gradient by its stored logits is its *coefficient* times what its program writes with its
// factor. Forward can keep the latter, since only the coefficient depends on the upstream gradient.
struct RowCoefficients {
  float* coefficients;
  float* factors;
};

struct FindDivergenceCoefficients : ForEachRow {
  DivergenceProgram program;
  Upstream upstream;
  const float* on_tokens;
  RowCoefficients found;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const RowTile& tile = program.tile;
    for_each_row(team, task, [&](int64_t row) {
      const int64_t token = tile.token(row);
      const float unit = program.unit(program.second[row]);
      found.factors[row] = 1 / unit;
      found.coefficients[row] = tile.is_dropped(row) ? 0
                                                     : upstream.of_loss(token) * *on_tokens * unit *
                                                           weight_of(tile.labels, token) *
                                                           tile.student_levels.factor();
    });
  }
};

// Divides the largest size out of the coefficients, so that what they multiply in half precision
// stays in range. Equal ones become exactly 1, and so round nothing. Others are divided by a power
// of two, so that no row's rounding depends on another row.
struct ShareScale : ForAllRows {
  RowCoefficients rows_own;
  bool joins_factors;  // the factors are then multiplied by what is left of the coefficients
  float* scale;

  struct Largest {
    float size;
    ONEPASS_INLINE friend Largest operator+(Largest a, Largest b) {
      return {fmaxf(a.size, b.size)};
    }
  };

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t /*task*/) const {
    const auto size_at = [&](int64_t row) {
      const float size = fabsf(rows_own.coefficients[row]);
      return is_finite(size) ? size : 0;
    };
    const float largest = team.sum(rows, [&](int64_t row) { return Largest{size_at(row)}; }).size;
    const auto bits = std::bit_cast<uint32_t>(largest);
    const Largest unequal = team.sum(rows, [&](int64_t row) {
      const bool differs = ((std::bit_cast<uint32_t>(size_at(row)) ^ bits) & kMantissaBits) != 0;
      return Largest{differs ? size_at(row) : 0};
    });
    const float power = next_power_of_two(largest);
    const float chosen = unequal.size > 0 && is_finite(power) ? power : largest;
    const float shared = chosen > 0 ? chosen : 1;
    team.for_each(rows, [&](int64_t row) {
      rows_own.coefficients[row] /= shared;
      rows_own.factors[row] *= joins_factors ? rows_own.coefficients[row] : 1;
    });
    team.for_each(1, [&](int64_t) { *scale = shared; });
  }
};

// Each result has an entry for each token. Those of dropped tokens are left alone.
struct FinishStatistics : ForEachRow {
  StatisticsProgram program;
  float* entropy;
  float* mean_logit;
  float* log_sum_squares;
  int64_t* likeliest;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    const RowTile& tile = program.tile;
    for_each_row(team, task, [&](int64_t row) {
      if (!tile.is_dropped(row)) {
        const RowStatistics& found = program.first[row];
        const float sum = found.softmax.sum;
        const int64_t token = tile.token(row);
        entropy[token] = logf(sum) - kLn2 * found.exp_moment / sum;
        mean_logit[token] =
            found.level_sum / static_cast<float>(tile.labels.classes) * tile.student_levels.gain();
        log_sum_squares[token] = logf(found.square_sum / sum / sum);
        likeliest[token] = found.likeliest;
      }
    });
  }
};

}  // namespace onepass::losses
