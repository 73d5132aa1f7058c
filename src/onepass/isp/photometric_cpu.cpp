// Spreads the photometric loss over threads.
#include <algorithm>
#include <atomic>
#include <cstdint>

#include "onepass/isp/mask_survey.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_finish.h"
#include "onepass/isp/photometric_simd.h"

namespace onepass::isp {
namespace {

constexpr int64_t kElementsPerThread = 1 << 16;
constexpr int64_t kPatchesPerThread = 256;

Counted run_survey(const CpuContext& context, const MaskSurvey& survey) {
  std::atomic<int64_t> pixels = 0;
  std::atomic<int64_t> windows = 0;
  context.threads.for_each(ceil_div(survey.tasks(), kPatchesPerThread), 1, [&](int64_t group) {
    const int64_t end = std::min((group + 1) * kPatchesPerThread, survey.tasks());
    Counted own{};
    for (int64_t task = group * kPatchesPerThread; task < end; ++task) {
      own = own + survey(task);
    }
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
    const MaskSurvey survey(inputs, context.scratch);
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
