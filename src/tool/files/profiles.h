// ICC profiles for the files that describe their colour in another way.
#pragma once

#include <array>
#include <string>

namespace onepass::tool {

// The x and y of white, red, green and blue.
using Chromaticities = std::array<double, 8>;

inline constexpr Chromaticities kSrgbPrimaries{0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06};

// For the codes of ITU-T H.273, which HEIC, AVIF, PNG and video use. It is empty for sRGB. A
// profile ends at white, so the curve for PQ or HLG also rolls the highlights off, reversibly.
// Throws for a code that it does not know.
std::string profile_of_codes(int primaries, int transfer);

// Light is the stored value to the power `gamma`. A gamma of 0 stands for sRGB's curve. Throws for
// numbers that describe no colour space.
std::string profile_of_gamma(const Chromaticities& primaries, double gamma);

std::string adobe_rgb_profile();

}  // namespace onepass::tool
