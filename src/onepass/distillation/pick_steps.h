// Log-probabilities of a few classes of each row, its *picks*, and of all the others together, its
// *rest*. These are steps like those of row_steps.h, with a team for each row.
//
// The picks are taken out of the row before its softmax is summed. So the rest's probability is
// never found by subtraction, and stays accurate however little is left for it.
#pragma once

#include <cmath>
#include <cstdint>

#include "onepass/distillation/row_steps.h"

namespace onepass::losses {

// Each array has `count` entries for each token, in order of class.
struct Picks {
  int64_t count;
  const int64_t* classes;
  const int64_t* places;  // where the caller had each
  float* logits;          // as they were stored
  int64_t ignore_index;   // which is padding, as -1 is
  bool may_repeat;
  bool has_rest;  // otherwise the softmax is over the picks alone

  [[nodiscard]] ONEPASS_INLINE bool is_padding(int64_t index) const {
    return index == -1 || index == ignore_index;
  }
  [[nodiscard]] ONEPASS_INLINE bool is_repeat(int64_t token, int64_t pick) const {
    return pick > 0 && classes[token * count + pick] == classes[token * count + pick - 1];
  }
  [[nodiscard]] ONEPASS_INLINE bool is_wrong(const Labels& labels, int64_t token,
                                             int64_t pick) const {
    const int64_t index = classes[token * count + pick];
    return !is_padding(index) &&
           (!labels.is_class(index) || (!may_repeat && is_repeat(token, pick)));
  }
  // Whether it is the one entry that stands for its class.
  [[nodiscard]] ONEPASS_INLINE bool counts(int64_t token, int64_t pick) const {
    return !is_padding(classes[token * count + pick]) && !is_repeat(token, pick);
  }
};

struct ForEachPick {
  static constexpr int kThreads = 64;
  int64_t rows;
  RowTile tile;
  Picks picks;

  [[nodiscard]] int64_t tasks() const { return rows; }

  // Calls `body(entry, column)` for the picks that are among a tile's classes.
  template <typename Team, typename Body>
  ONEPASS_TEAM_CODE void for_each_within(const Team& team, int64_t token, int64_t columns,
                                         const Body& body) const {
    team.for_each(picks.count, [&](int64_t pick) {
      const int64_t entry = token * picks.count + pick;
      const int64_t index = picks.classes[entry];
      if (index >= tile.first_class && index < tile.first_class + columns &&
          picks.counts(token, pick)) {
        body(entry, index - tile.first_class);
      }
    });
  }
};

// Moves the picks' logits out of a float32 tile. The other entries of `picks.logits` are left
// alone.
struct TakePicks : ForEachPick {
  RowsView<void> logits;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t line) const {
    if (const int64_t row = tile.first_row + line; !tile.is_dropped(row)) {
      float* values = logits.row<float>(line);
      for_each_within(team, tile.token(row), logits.columns, [&](int64_t entry, int64_t column) {
        picks.logits[entry] = values[column];
        values[column] = tile.student_levels.absent();
      });
    }
  }
};

// A row's softmax over its picks and its rest, in double precision: there are few of them, and a
// confident pick's log-probability is what little the others leave.
class PickedSoftmax {
 public:
  template <typename Team>
  ONEPASS_TEAM_CODE PickedSoftmax(const Team& team, const ForEachPick& step,
                                  const RowSoftmaxSums* rests, int64_t row)
      : picks_(step.picks),
        levels_(step.tile.student_levels),
        token_(step.tile.token(row)),
        rest_(picks_.has_rest ? SoftmaxSums(rests[row]) : SoftmaxSums{-kLargestFinite, 0}) {
    const Survey survey = team.sum(picks_.count, [&](int64_t pick) {
      const bool counts = picks_.counts(token_, pick);
      return Survey{counts ? level(pick) : -kLargestFinite, counts ? 1 : 0,
                    picks_.is_wrong(step.tile.labels, token_, pick) ? 1 : 0};
    });
    if (!picks_.has_rest && survey.picks == 0) {
      rest_ = {0, 1};  // a softmax over nothing leaves all to the rest
    }
    max_ = survey.picks > 0 ? fmaxf(survey.max, rest_.max) : rest_.max;
    const double of_picks = team.sum(picks_.count, [&](int64_t pick) {
      return picks_.counts(token_, pick) ? exp(from_max(level(pick))) : 0.0;
    });
    log_total_ = survey.wrong > 0 ? kNaN : log(of_picks + exp(log_rest()));
  }

  [[nodiscard]] ONEPASS_INLINE float level(int64_t pick) const {
    return levels_(picks_.logits[token_ * picks_.count + pick]);
  }
  [[nodiscard]] ONEPASS_INLINE double of_pick(int64_t pick) const {
    return from_max(level(pick)) - log_total_;
  }
  [[nodiscard]] ONEPASS_INLINE double of_rest() const { return log_rest() - log_total_; }
  [[nodiscard]] ONEPASS_INLINE float rest_sum() const { return rest_.sum; }

  // Calls `body(place)` for the pick and its repeats.
  template <typename Body>
  ONEPASS_TEAM_CODE void for_each_place(int64_t pick, const Body& body) const {
    body(picks_.places[token_ * picks_.count + pick]);
    for (++pick; pick < picks_.count && picks_.is_repeat(token_, pick); ++pick) {
      body(picks_.places[token_ * picks_.count + pick]);
    }
  }

 private:
  struct Survey {
    float max;
    int picks, wrong;  // only whether there are any

    ONEPASS_INLINE friend Survey operator+(const Survey& a, const Survey& b) {
      const bool has_both = a.picks > 0 && b.picks > 0;
      const float of_one = a.picks > 0 ? a.max : b.max;
      return {has_both ? fmaxf(a.max, b.max) : of_one, a.picks | b.picks, a.wrong | b.wrong};
    }
  };

  [[nodiscard]] ONEPASS_INLINE double from_max(float value) const {
    return (double{value} - max_) * levels_.gain();
  }
  [[nodiscard]] ONEPASS_INLINE double log_rest() const {
    return from_max(rest_.max) + log(double{rest_.sum});
  }

  const Picks& picks_;
  const Levels& levels_;
  int64_t token_;
  SoftmaxSums rest_;
  float max_;
  double log_total_;
};

// `logprobs` has the picks of each token in the caller's order, and then its rest. Padding and
// dropped tokens are left alone.
struct FinishPicks : ForEachPick {
  const RowSoftmaxSums* rests;
  float* logprobs;

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t row) const {
    if (tile.is_dropped(row)) {
      return;
    }
    const int64_t token = tile.token(row);
    const PickedSoftmax softmax(team, *this, rests, row);
    float* out = logprobs + token * (picks.count + 1);
    team.for_each(picks.count + 1, [&](int64_t pick) {
      if (pick == picks.count) {
        out[pick] = static_cast<float>(softmax.of_rest());
      } else if (picks.counts(token, pick)) {
        softmax.for_each_place(
            pick, [&](int64_t place) { out[place] = static_cast<float>(softmax.of_pick(pick)); });
      }
    });
  }
};

// Finds each row's coefficient, and its picks' entries in the gradient that the coefficient
// multiplies. The rest's entries are those of SoftmaxProgram.
struct FindPickCoefficients : ForEachPick {
  const RowSoftmaxSums* rests;
  const float* upstream;  // laid out like FinishPicks::logprobs
  // The rest's entries were kept, so every factor must be 1. That needs the range of a float32.
  bool is_kept;
  RowCoefficients found;
  float* entries;  // laid out like the picks

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t row) const {
    if (tile.is_dropped(row)) {
      team.for_each(1, [&](int64_t) { found.coefficients[row] = found.factors[row] = 0; });
      return;
    }
    const int64_t token = tile.token(row);
    const Levels& levels = tile.student_levels;
    const PickedSoftmax softmax(team, *this, rests, row);
    const float* given = upstream + token * (picks.count + 1);
    const auto upstream_of = [&](int64_t pick) {
      double sum = 0;
      if (picks.counts(token, pick)) {
        softmax.for_each_place(pick, [&](int64_t place) { sum += given[place]; });
      }
      return sum;
    };
    const double total = team.sum(picks.count, upstream_of) + given[picks.count];
    const double of_rest = given[picks.count] - exp(softmax.of_rest()) * total;
    const bool has_rest = picks.has_rest && softmax.rest_sum() != 0;
    const auto on_rest = static_cast<float>(has_rest ? of_rest / softmax.rest_sum() : of_rest * 0);

    float* own = entries + token * picks.count;
    const auto largest = team.sum(picks.count, [&](int64_t pick) {
      own[pick] = 0;
      if (picks.counts(token, pick)) {
        own[pick] = static_cast<float>(upstream_of(pick) - exp(softmax.of_pick(pick)) * total) *
                    (levels.is_capped() ? levels.cap_slope(softmax.level(pick)) : 1);
      }
      return ShareScale::Largest{fabsf(own[pick])};
    });

    // A rest that matters less than this beside the picks is taken to matter this much.
    const float least = largest.size * 0x1p-40F / fmaxf(softmax.rest_sum(), 1);
    float coefficient = roomy_unit(fmaxf(fabsf(on_rest), largest.size));
    if (is_kept) {
      coefficient = fabsf(on_rest) < least ? least : on_rest;
    }
    team.for_each(picks.count, [&](int64_t pick) {
      own[pick] = coefficient == 0 ? 0 : own[pick] / coefficient;
    });
    team.for_each(1, [&](int64_t) {
      found.coefficients[row] = std::isnan(on_rest) ? kNaN : coefficient * levels.factor();
      found.factors[row] = is_kept ? 1 : on_rest / coefficient;
    });
  }
};

// Writes the picks' entries into the tile's gradient, or zeros if there are none.
struct PlacePicks : ForEachPick {
  const float* entries;
  const float* row_scales;  // or null

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t line) const {
    if (const int64_t row = tile.first_row + line; !tile.is_dropped(row)) {
      const float scale = row_scales != nullptr ? row_scales[row] : 1;
      for_each_within(team, tile.token(row), tile.gradient.columns,
                      [&](int64_t entry, int64_t column) {
                        tile.gradient.set(tile.gradient.offsets[line] + column,
                                          entries != nullptr ? entries[entry] * scale : 0);
                      });
    }
  }
};

}  // namespace onepass::losses
