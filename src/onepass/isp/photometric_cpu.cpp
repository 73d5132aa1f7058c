// Spreads the photometric loss over threads.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "onepass/isp/mask_survey.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_finish.h"
#include "onepass/isp/photometric_simd.h"

namespace onepass::isp {
namespace {

constexpr int64_t kElementsPerThread = 1 << 16;
constexpr int64_t kPatchesPerThread = 16;
constexpr int kPatchColumns = 64;

constexpr auto kKeptWeights = [] {
  std::array<float, 1U << kWindowSide> weights{};
  for (uint32_t kept_rows = 0; kept_rows < weights.size(); ++kept_rows) {
    weights[kept_rows] = kept_weight(kept_rows);
  }
  return weights;
}();

Counted survey_patch(const MaskSurvey& survey, const MaskSurvey::Patch& patch) {
  using Column = std::array<float, MaskSurvey::kRows>;
  std::array<uint32_t, kPatchColumns + 2 * kWindowReach> kept;
  std::array<Column, kept.size()> down;
  for (int column = 0; column < std::ssize(kept); ++column) {
    kept[column] = survey.kept_rows(patch, patch.left - kWindowReach + column);
    for (int row = 0; row < MaskSurvey::kRows; ++row) {
      down[column][row] = kKeptWeights[(kept[column] >> row) % kKeptWeights.size()];
    }
  }
  Counted counted{};
  for (int column = 0; column < kPatchColumns; ++column) {
    Column shares{};
    for (int tap = 0; tap < kWindowSide; ++tap) {
      for (int row = 0; row < MaskSurvey::kRows; ++row) {
        shares[row] += window_weight(tap) * down[column + tap][row];
      }
    }
    counted =
        counted + survey.finish(patch, patch.left + column, kept[column + kWindowReach], shares);
  }
  return counted;
}

Counted run_survey(const CpuContext& context, const MaskSurvey& survey) {
  std::atomic<int64_t> pixels = 0;
  std::atomic<int64_t> windows = 0;
  context.threads.for_each(survey.patches(), kPatchesPerThread, [&](int64_t index) {
    const Counted own = survey_patch(survey, survey.patch(index));
    pixels += own.pixels;
    windows += own.windows;
  });
  return {pixels, windows};
}

}  // namespace

void photometric_forward(const CpuContext& context, const PhotometricInputs& inputs,
                         const AddedRegularizer& regularizer, const PhotometricResults& results) {
  const auto walk = with_isa(context.isa, [](auto isa) { return PhotometricLoops<isa>::walk; });
  Counted counted{inputs.pixels(), inputs.windows()};
  WindowBoosts boosts;
  if (inputs.mask.data != nullptr && inputs.pixels() > 0) {
    const MaskSurvey survey(inputs, kPatchColumns, context.scratch);
    counted = run_survey(context, survey);
    boosts = survey.boosts();
  }
  const LossShare counts_for{share_of(counted.pixels), share_of(counted.windows)};
  const int64_t across = ceil_div(inputs.width, kTileSide);
  const int64_t down = ceil_div(inputs.height, kTileSide);
  const int64_t tiles = inputs.images * down * across;
  auto* shares = context.scratch.array<LossShare>(tiles);
  context.threads.for_each(tiles, 1, [&](int64_t index) {
    const int64_t row = index / across % down * kTileSide;
    const int64_t column = index % across * kTileSide;
    const Tile tile{index / across / down, row, column,
                    narrow(std::min<int64_t>(inputs.height - row, kTileSide)),
                    narrow(std::min<int64_t>(inputs.width - column, kTileSide))};
    shares[index] = walk(inputs, boosts, tile, counts_for, results.gradient);
  });
  const FinishLoss finish{shares, tiles, inputs.weights, regularizer, results};
  run_teams(context, finish.tasks(), finish);
}

void photometric_backward(const CpuContext& context, const float* gradient, const float* upstream,
                          const FlatView<void>& grad_pred) {
  const auto scale = with_isa(context.isa, [](auto isa) { return PhotometricLoops<isa>::scale; });
  const Segments chunks(1, grad_pred.size, kElementsPerThread, Segments::kUnlimited);
  context.threads.for_each(chunks.count(), 1, [&](int64_t index) {
    const Segment chunk = chunks[index];
    void* out = static_cast<char*>(grad_pred.data) + chunk.start * size_of(grad_pred.dtype);
    scale(gradient + chunk.start, *upstream, {{out, grad_pred.dtype}, chunk.length});
  });
}

}  // namespace onepass::isp
