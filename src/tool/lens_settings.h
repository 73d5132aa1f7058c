// The settings of one lens, pooled so that a zoom does not leave each photo a camera of its own.
#pragma once

#include <optional>
#include <vector>

namespace onepass::tool {

struct LensSetting {
  std::optional<float> focal_length;
  std::optional<float> aperture;  // the stops of light that it adds

  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the comparison with 0 for a pointer's
  auto operator<=>(const LensSetting&) const = default;
};

// About how much the vignetting may differ: 1 for a stop, or for a quarter more focal length.
// Infinite if only one of them has a value.
float distance_between(const LensSetting& a, const LensSetting& b);

// For each photo's setting, the one among them that stands for it.
std::vector<LensSetting> pooled(std::vector<LensSetting> settings);

}  // namespace onepass::tool
