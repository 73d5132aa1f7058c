// ICC profiles for the files that describe their colour in another way.
#pragma once

#include <map>
#include <string>

namespace onepass::tool {

// For the codes of ITU-T H.273, which HEIC, AVIF, PNG and video use. It is empty for sRGB. A
// profile ends at white, so the curve for PQ or HLG also rolls the highlights off, reversibly.
// Throws for a code that it does not know.
std::string profile_of_codes(int primaries, int transfer);

// For a PNG's cICP, sRGB, gAMA and cHRM chunks, by name. It is empty for sRGB, and where the file's
// own profile holds.
std::string profile_of_png(const std::map<std::string, std::string>& chunks, bool has_profile);

std::string adobe_rgb_profile();

}  // namespace onepass::tool
