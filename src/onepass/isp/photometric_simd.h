// The photometric loss's CPU loops over one tile of one image.
#pragma once

#include <cstdint>

#include "onepass/core/cpu_isa.h"
#include "onepass/isp/mask_survey.h"
#include "onepass/isp/photometric.h"
#include "onepass/isp/photometric_math.h"

namespace onepass::isp {

// The rows that a tile keeps fit in a core's second-level cache.
inline constexpr int kTileSide = 128;

struct Tile {
  int64_t image, row, column;
  int rows, columns;
};

template <CpuIsa kIsa>
struct PhotometricLoops {
  // `counts_for` is what one sample and one window count for in their means.
  static LossShare walk(const PhotometricInputs& inputs, const WindowBoosts& boosts,
                        const Tile& tile, LossShare counts_for, float* gradient);
  static void scale(const float* gradient, float factor, const FlatView<void>& out);
};

}  // namespace onepass::isp
