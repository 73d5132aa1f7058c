#include "tool/files/profiles.h"

#include <lcms2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <stdexcept>
#include <vector>

#include "tool/files/bytes.h"

namespace onepass::tool {
namespace {

// The x and y of white, red, green and blue.
using Chromaticities = std::array<double, 8>;

constexpr Chromaticities kSrgbPrimaries{0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06};

using Curve = std::unique_ptr<cmsToneCurve, decltype(&cmsFreeToneCurve)>;

Curve power_curve(double gamma) { return {cmsBuildGamma(nullptr, gamma), cmsFreeToneCurve}; }

Curve srgb_curve() {
  constexpr std::array kParameters{2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045};
  return {cmsBuildParametricToneCurve(nullptr, 4, kParameters.data()), cmsFreeToneCurve};
}

// Both give light in units of diffuse white, which ITU-R BT.2408 puts at 203 cd/m² and at 75%.
double light_of_pq(double signal) {
  const double root = std::pow(signal, 1 / 78.84375);
  const double ratio = std::max(root - 0.8359375, 0.0) / (18.8515625 - 18.6875 * root);
  return 10000 * std::pow(ratio, 1 / 0.1593017578125) / 203;
}

double light_of_hlg(double signal) {
  const double scene = signal <= 0.5
                           ? signal * signal / 3
                           : (std::exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12;
  return scene / 0.26496256;
}

// Middle grey stays where it is, and the peak becomes 1.
Curve rolled_off(double (*light_of)(double)) {
  constexpr double kGrey = 0.18;
  const double peak = light_of(1);
  const double slope = (1 - kGrey / peak) / (1 - kGrey);
  std::vector<uint16_t> table(4096);
  for (size_t i = 0; i < table.size(); ++i) {
    const double light = light_of(static_cast<double>(i) / static_cast<double>(table.size() - 1));
    table[i] = static_cast<uint16_t>(
        std::lround(65535 * slope * light / (1 + (slope - 1 / peak) * light)));
  }
  return {cmsBuildTabulatedToneCurve16(nullptr, table.size(), table.data()), cmsFreeToneCurve};
}

// Viewers show stills that name one of television's curves as they show sRGB.
bool is_shown_as_srgb(int transfer) {
  return std::ranges::count(std::array{0, 1, 2, 6, 7, 11, 12, 13, 14, 15}, transfer) != 0;
}

Curve curve_of(int transfer) {
  if (is_shown_as_srgb(transfer)) {
    return srgb_curve();
  }
  switch (transfer) {
    case 4:
      return power_curve(2.2);
    case 5:
      return power_curve(2.8);
    case 8:
      return power_curve(1);
    case 16:
      return rolled_off(light_of_pq);
    case 17:
      return power_curve(2.6);
    case 18:
      return rolled_off(light_of_hlg);
    default:
      throw std::runtime_error("its transfer curve, number " + std::to_string(transfer) +
                               " of H.273, is not supported");
  }
}

Chromaticities chromaticities_of(int primaries) {
  switch (primaries) {
    case 0:
    case 1:
    case 2:
      return kSrgbPrimaries;
    case 4:
      return {0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08};
    case 5:
      return {0.3127, 0.329, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06};
    case 6:
    case 7:
      return {0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07};
    case 8:
      // NOLINTNEXTLINE(modernize-use-std-numbers): 0.319 is not 1/pi
      return {0.31, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049};
    case 9:
      return {0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046};
    case 11:
      return {0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06};
    case 12:
      return {0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06};
    case 22:
      return {0.3127, 0.329, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077};
    default:
      throw std::runtime_error("its primaries, number " + std::to_string(primaries) +
                               " of H.273, are not supported");
  }
}

std::string saved_profile(const Chromaticities& xy, const Curve& curve) {
  const cmsCIExyY white{xy[0], xy[1], 1};
  const cmsCIExyYTRIPLE primaries{{xy[2], xy[3], 1}, {xy[4], xy[5], 1}, {xy[6], xy[7], 1}};
  const std::array curves{curve.get(), curve.get(), curve.get()};
  const std::unique_ptr<void, decltype(&cmsCloseProfile)> profile(
      cmsCreateRGBProfile(&white, &primaries, curves.data()), cmsCloseProfile);
  cmsUInt32Number size = 0;
  if (profile == nullptr || cmsSaveProfileToMem(profile.get(), nullptr, &size) == 0) {
    throw std::invalid_argument("its chromaticities describe no colour space");
  }
  std::string bytes(size, '\0');
  cmsSaveProfileToMem(profile.get(), bytes.data(), &size);
  // A fixed date in place of the present one, so that equal colour spaces have equal bytes.
  constexpr size_t kDatePlace = 24;
  return bytes.replace(kDatePlace, 12, "\x07\xd0\0\1\0\1\0\0\0\0\0\0", 12);
}

}  // namespace

std::string profile_of_codes(int primaries, int transfer) {
  const Chromaticities xy = chromaticities_of(primaries);
  return xy == kSrgbPrimaries && is_shown_as_srgb(transfer) ? ""
                                                            : saved_profile(xy, curve_of(transfer));
}

std::string profile_of_png(const std::map<std::string, std::string>& chunks, bool has_profile) {
  const auto chunk = [&](const char* name, size_t size) {
    return chunks.contains(name) && chunks.at(name).size() == size ? chunks.at(name) : "";
  };
  const auto number = [](const std::string& data, size_t index) {
    return static_cast<double>(load_integer(data, 4 * index, 4, Endian::kBig)) / 100000;
  };
  if (const std::string codes = chunk("cICP", 4); !codes.empty()) {
    return profile_of_codes(static_cast<uint8_t>(codes[0]), static_cast<uint8_t>(codes[1]));
  }
  if (has_profile || chunks.contains("sRGB")) {
    return {};
  }
  Chromaticities xy = kSrgbPrimaries;
  const std::string stated = chunk("cHRM", 32);
  for (size_t index = 0; index < stated.size() / 4; ++index) {
    // Writers round sRGB's own, and put zeros for what they do not know.
    if (number(stated, index) > 0 && std::abs(number(stated, index) - xy.at(index)) > 0.002) {
      xy.at(index) = number(stated, index);
    }
  }
  // Writers put 1/2.2 for sRGB's curve.
  const double exponent = chunk("gAMA", 4).empty() ? 0 : number(chunks.at("gAMA"), 0);
  if (exponent < 0.1 || exponent > 10 || std::abs(exponent - 1 / 2.2) < 0.01) {
    return xy == kSrgbPrimaries ? "" : saved_profile(xy, srgb_curve());
  }
  return saved_profile(xy, power_curve(1 / exponent));
}

std::string adobe_rgb_profile() {
  return saved_profile({0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06},
                       power_curve(563.0 / 256));
}

}  // namespace onepass::tool
