// What a correction cost a photo, and a set.
#pragma once

#include <cstdint>
#include <string>

namespace onepass::tool {

struct Harm {
  // Shares of its pixels: those whose strongest channel newly reaches 254 of 255, and those where
  // it falls from above 8 to 2 or less. Floats have neither.
  double clipped = 0, crushed = 0;
  // Its mean level, where white is 1.
  double level_before = 0, level_after = 0;
};

struct WorstPhoto {
  std::string name;  // empty while the share is 0
  double share = 0;
};

struct SetHarm {
  WorstPhoto clipped, crushed;
  double level_before = 0, level_after = 0;  // means over the photos
  int64_t photos = 0;

  void add(const std::string& name, const Harm& harm) {
    const auto consider = [&](WorstPhoto& worst, double share) {
      worst = share > worst.share ? WorstPhoto{name, share} : worst;
    };
    consider(clipped, harm.clipped);
    consider(crushed, harm.crushed);
    ++photos;
    level_before += (harm.level_before - level_before) / static_cast<double>(photos);
    level_after += (harm.level_after - level_after) / static_cast<double>(photos);
  }
};

}  // namespace onepass::tool
