// Tabulates the responses for bytes, and spreads a photo's rows over threads.
#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>

#include "onepass/isp/recast.h"

namespace onepass::isp {
namespace {

constexpr int64_t kPixelsPerThread = 1 << 16;

void tabulate(const RecastConstants& constants, ByteResponses& responses) {
  constexpr uint32_t kMiddle = 1U << (ByteResponses::kDroppedBits - 1);
  for (int c = 0; c < 3; ++c) {
    for (int byte = 0; byte < 256; ++byte) {
      const float photo = static_cast<float>(byte) / 255;
      responses.linear[c][byte] = InverseResponse<float>(constants.source[c].curve, photo).output();
    }
    responses.bytes[c][0] = 0;
    for (uint32_t entry = 1; entry < ByteResponses::kEntries; ++entry) {
      const uint32_t bits = (entry + ByteResponses::kFirstEntry) << ByteResponses::kDroppedBits;
      const ResponseStage<float> response(constants.target[c],
                                          std::bit_cast<float>(bits | kMiddle));
      responses.bytes[c][entry] = static_cast<uint8_t>(std::lround(255 * response.output()));
    }
  }
}

void condense(ByteResponses& responses) {
  constexpr uint32_t kHalf = 1U << (ByteResponses::kCodeDroppedBits - 1);
  for (int c = 0; c < 3; ++c) {
    std::ranges::transform(responses.linear[c], responses.linear_codes[c].begin(), [](float light) {
      const uint32_t above = std::bit_cast<uint32_t>(light + ByteResponses::kDarkest) -
                             std::bit_cast<uint32_t>(ByteResponses::kDarkest);
      return (above + kHalf) >> ByteResponses::kCodeDroppedBits;
    });
    const auto& bytes = responses.bytes[c];
    responses.tree[c][0] = 0;
    for (uint32_t node = 1; node < 256; ++node) {
      const uint32_t least_byte_above = ((2 * node + 1) << (8 - std::bit_width(node))) - 256;
      const auto below = std::ranges::lower_bound(bytes, least_byte_above) - bytes.begin();
      responses.tree[c][node] = ByteResponses::kFirstEntry + below - 1;
    }
  }
}

}  // namespace

template <typename T>
void recast(const CpuContext& context, const RecastConstants& constants, const Raster<T>& photo) {
  ByteResponses* responses = nullptr;
  if constexpr (std::is_same_v<T, uint8_t>) {
    responses = context.scratch.array<ByteResponses>(1);
    tabulate(constants, *responses);
    condense(*responses);
  }
  const auto loop = with_isa(context.isa, [](auto isa) { return RecastLoops<isa, T>::row; });
  context.threads.for_each(photo.height, kPixelsPerThread / (photo.width + 1) + 1,
                           [&](int64_t row) { loop(constants, responses, photo, row); });
}

template void recast(const CpuContext&, const RecastConstants&, const Raster<uint8_t>&);
template void recast(const CpuContext&, const RecastConstants&, const Raster<uint16_t>&);
template void recast(const CpuContext&, const RecastConstants&, const Raster<float>&);

}  // namespace onepass::isp
