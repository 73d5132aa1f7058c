// Spreads the photometric loss over threads.
#include <algorithm>
#include <atomic>
#include <cstdint>

#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_finish.h"
#include "onepass/isp/photometric_simd.h"

namespace onepass::isp {
namespace {

constexpr int64_t kElementsPerThread = 1 << 16;

int64_t count_kept_pixels(const CpuContext& context, const PhotometricInputs& inputs) {
  const StridedBytes<3>& mask = inputs.mask;
  if (mask.data == nullptr || inputs.pixels() == 0) {
    return inputs.pixels();
  }
  std::atomic<int64_t> kept = 0;
  context.threads.for_each(
      inputs.images * inputs.height, ceil_div(kElementsPerThread, inputs.width), [&](int64_t line) {
        const uint8_t* row = mask.data + mask.offset(line / inputs.height, line % inputs.height, 0);
        int64_t in_row = 0;
        for (int64_t column = 0; column < inputs.width; ++column) {
          in_row += row[column * mask.strides[2]] != 0 ? 1 : 0;
        }
        kept += in_row;
      });
  return kept;
}

}  // namespace

void photometric_forward(const CpuContext& context, const PhotometricInputs& inputs,
                         const AddedRegularizer& regularizer, const PhotometricResults& results) {
  const auto walk = with_isa(context.isa, [](auto isa) { return PhotometricLoops<isa>::walk; });
  const LossShare counts_for{share_of(count_kept_pixels(context, inputs)),
                             share_of(inputs.windows())};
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
    shares[index] = walk(inputs, tile, counts_for, results.gradient);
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
