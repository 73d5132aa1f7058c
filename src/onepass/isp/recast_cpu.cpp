// Tabulates the responses for bytes, and spreads a photo's rows over threads.
#include <algorithm>
#include <bit>
#include <type_traits>

#include "onepass/isp/recast.h"

namespace onepass::isp {
namespace {

constexpr int64_t kPixelsPerThread = 1 << 16;

// The first entry whose middle is `light` or more. Entry 0 is kept for black, and that of 1
// for white.
uint32_t first_entry_from(float light) {
  constexpr uint32_t kMiddle = 1U << (ByteResponses::kDroppedBits - 1);
  if (!(light > ByteResponses::kDarkest)) {
    return 1;
  }
  const uint32_t bits = std::bit_cast<uint32_t>(std::min(light, 1.0F)) + kMiddle - 1;
  return std::max(1U, (bits >> ByteResponses::kDroppedBits) - ByteResponses::kFirstEntry);
}

void tabulate(const RecastConstants& constants, const ByteLevels* levels,
              ByteResponses& responses) {
  for (int c = 0; c < 3; ++c) {
    const auto level = [&](int byte) {
      return levels != nullptr ? (*levels)[c][byte] : static_cast<float>(byte) / 255;
    };
    auto& bytes = responses.bytes[c];
    uint32_t first = 0;
    for (int byte = 0; byte < 256; ++byte) {
      responses.linear[c][byte] =
          InverseResponse<float>(constants.source[c].curve, level(byte)).output();
      uint32_t end = ByteResponses::kEntries;
      if (byte < 255) {
        const float halfway = (level(byte) + level(byte + 1)) / 2;
        end = std::max(
            first, first_entry_from(InverseResponse<float>(constants.target[c], halfway).output()));
      }
      std::fill(bytes.begin() + first, bytes.begin() + end, static_cast<uint8_t>(byte));
      first = end;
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
    tabulate(constants, photo.levels, *responses);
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
