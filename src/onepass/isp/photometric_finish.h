// Adds up the tiles' shares of the loss, and the regulariser.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/core/team.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_math.h"
#include "onepass/isp/regularizer_steps.h"

namespace onepass::isp {

struct FinishLoss {
  static constexpr int kThreads = RegularizerForward::kThreads;
  const LossShare* shares;
  int64_t tiles;
  PhotometricWeights weights;
  AddedRegularizer regularizer;
  PhotometricResults results;

  // A second team takes the regulariser's gradient.
  [[nodiscard]] int64_t tasks() const { return regularizer.wants_gradients ? 2 : 1; }

  template <typename Team>
  ONEPASS_TEAM_CODE void operator()(const Team& team, int64_t task) const {
    if (task == 1) {
      write_regularizer_gradients(team, regularizer.inputs, 1, regularizer.gradients);
      return;
    }
    ONEPASS_TEAM_SHARED std::array<float, 2> means;
    ONEPASS_TEAM_SHARED float penalty;
    team.template sum_columns<2>(
        tiles,
        [&](int64_t tile, int term) {
          return term == 0 ? shares[tile].l1 : shares[tile].dissimilarity;
        },
        [&](int term, float sum) { means[term] = sum; });
    if (regularizer.is_added) {
      write_regularizer(team, regularizer.inputs, &penalty);
    }
    team.for_each(1, [&](int64_t) {
      const float added = regularizer.is_added ? penalty : 0.0F;
      if (results.terms != nullptr) {
        *results.terms = {means[0], 1 - means[1], added};
      }
      const PhotometricWeights by = weights.resolved();
      *results.loss = by.l1 * means[0] + by.dissimilarity * means[1] + by.constant + added;
    });
  }
};

}  // namespace onepass::isp
