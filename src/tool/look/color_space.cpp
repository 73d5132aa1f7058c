#include "tool/look/color_space.h"

#include <lcms2.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <opencv2/imgproc.hpp>

#include "tool/files/photo.h"

namespace onepass::tool {
namespace {

constexpr int kCurveSteps = 4096;
// Profiles of one space from different makers differ by less than these.
constexpr float kSameValue = 0.5F / 255;
constexpr float kSamePrimary = 0.004F;

// False for NaN too.
bool is_between_ends(float value) { return value > 0 && value < 1; }

using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;

Profile linear_srgb() {
  const cmsCIExyY daylight{0.3127, 0.3290, 1};
  const cmsCIExyYTRIPLE primaries{{0.64, 0.33, 1}, {0.30, 0.60, 1}, {0.15, 0.06, 1}};
  const std::unique_ptr<cmsToneCurve, decltype(&cmsFreeToneCurve)> line(cmsBuildGamma(nullptr, 1),
                                                                        cmsFreeToneCurve);
  const std::array curves{line.get(), line.get(), line.get()};
  return {cmsCreateRGBProfile(&daylight, &primaries, curves.data()), cmsCloseProfile};
}

// Asking for the light of chosen colours works for every kind of profile, tables included.
class Probe {
 public:
  explicit Probe(std::string_view bytes) {
    const Profile profile(cmsOpenProfileFromMem(bytes.data(), bytes.size()), cmsCloseProfile);
    if (profile != nullptr) {
      is_grey_ = cmsGetColorSpace(profile.get()) == cmsSigGrayData;
      transform_.reset(cmsCreateTransform(profile.get(), is_grey_ ? TYPE_GRAY_FLT : TYPE_RGB_FLT,
                                          linear_srgb().get(), TYPE_RGB_FLT,
                                          INTENT_RELATIVE_COLORIMETRIC, cmsFLAGS_NOOPTIMIZE));
    }
  }

  [[nodiscard]] bool works() const { return transform_ != nullptr; }
  [[nodiscard]] bool is_grey() const { return is_grey_; }

  // In sRGB's primaries. A grey profile reads the first channel.
  [[nodiscard]] cv::Vec3f light(const cv::Vec3f& color) const {
    cv::Vec3f light;
    cmsDoTransform(transform_.get(), color.val, light.val, 1);
    return light;
  }

  // Scaled so that white stays white.
  [[nodiscard]] cv::Matx33f primaries() const {
    cv::Matx33f columns;
    for (int c = 0; c < 3; ++c) {
      cv::Vec3f pure;
      pure[c] = 1;
      const cv::Vec3f primary = light(pure) - light({});
      for (int row = 0; row < 3; ++row) {
        columns(row, c) = primary[row];
      }
    }
    return columns * cv::Matx33f::diag(columns.inv() * cv::Vec3f::ones());
  }

 private:
  std::unique_ptr<void, decltype(&cmsDeleteTransform)> transform_{nullptr, cmsDeleteTransform};
  bool is_grey_ = false;
};

// Each runs from exactly 0 to exactly 1, and never falls.
std::array<std::vector<float>, 3> curves_of(const Probe& probe, const cv::Matx33f& from_srgb) {
  const auto grey = [&](float value) { return from_srgb * probe.light(cv::Vec3f::all(value)); };
  const cv::Vec3f black = grey(0);
  const cv::Vec3f range = grey(1) - black;
  std::array<std::vector<float>, 3> curves{{{0}, {0}, {0}}};
  for (int step = 1; step <= kCurveSteps; ++step) {
    const cv::Vec3f light = grey(static_cast<float>(step) / kCurveSteps) - black;
    for (int c = 0; c < 3; ++c) {
      const float value = step == kCurveSteps ? 1 : srgb_encoded(light[c] / range[c]);
      curves[c].push_back(std::min(1.0F, std::max(curves[c].back(), value)));
    }
  }
  return curves;
}

// Whether curves and primaries give a few mixed colours as the profile does.
bool follows(const ColorSpace& space, const Probe& probe) {
  constexpr float kVisible = 0.02F;
  const std::array<cv::Vec3f, 3> colors{
      {{0.7F, 0.5F, 0.3F}, {0.3F, 0.6F, 0.4F}, {0.4F, 0.5F, 0.8F}}};
  return std::ranges::all_of(colors, [&](const cv::Vec3f& color) {
    cv::Vec3f light;
    for (int c = 0; c < 3; ++c) {
      light[c] = srgb_decoded(space.to_model(color[c], c));
    }
    return cv::norm(space.to_srgb() * light - probe.light(color), cv::NORM_INF) < kVisible;
  });
}

// A grey photo takes the green channel's curve.
template <typename Curve>
void change_values(cv::Mat& pixels, const Curve& curve) {
  constexpr int kWhite = 65535;
  CV_Assert(pixels.isContinuous() && (pixels.depth() == CV_16U || pixels.depth() == CV_32F));
  const size_t channels = pixels.channels();
  const size_t count = pixels.total() * channels;
  for (size_t first = 0; first < channels; ++first) {
    const int channel = channels == 1 ? 1 : static_cast<int>(first);
    if (pixels.depth() == CV_32F) {
      auto* values = pixels.ptr<float>();
      for (size_t index = first; index < count; index += channels) {
        values[index] = curve(values[index], channel);
      }
      continue;
    }
    std::vector<uint16_t> table(kWhite + 1);
    for (int word = 0; word <= kWhite; ++word) {
      table[word] =
          cv::saturate_cast<uint16_t>(kWhite * curve(static_cast<float>(word) / kWhite, channel));
    }
    auto* words = pixels.ptr<uint16_t>();
    for (size_t index = first; index < count; index += channels) {
      words[index] = table[words[index]];
    }
  }
}

}  // namespace

float srgb_encoded(float light) {
  return light <= 0.0031308F ? light * 12.92F : 1.055F * std::pow(light, 1 / 2.4F) - 0.055F;
}

float srgb_decoded(float value) {
  return value <= 0.04045F ? value / 12.92F : std::pow((value + 0.055F) / 1.055F, 2.4F);
}

std::shared_ptr<const ColorSpace> ColorSpace::of(std::string_view profile) {
  constexpr size_t kMostKept = 16;
  static std::mutex mutex;
  static std::map<std::string, std::shared_ptr<const ColorSpace>, std::less<>> kept;
  const std::scoped_lock lock(mutex);
  if (const auto found = kept.find(profile); found != kept.end()) {
    return found->second;
  }
  if (kept.size() == kMostKept) {
    kept.clear();
  }
  return kept.emplace(profile, std::make_shared<const ColorSpace>(profile)).first->second;
}

ColorSpace::ColorSpace(std::string_view profile) {
  if (profile.empty()) {
    return;
  }
  const Probe probe(profile);
  const cv::Matx33f primaries = !probe.works() || probe.is_grey() ? to_srgb_ : probe.primaries();
  if (!probe.works() || !std::isnormal(cv::determinant(primaries))) {
    problem_ = "its colour profile cannot be read as one for RGB or grey, so it was taken as sRGB";
    return;
  }
  if (cv::norm(primaries - to_srgb_, cv::NORM_INF) > kSamePrimary) {
    to_srgb_ = primaries;
  }
  curves_ = curves_of(probe, primaries.inv());
  if (is_like(*with_srgb_curves())) {
    curves_ = {};
  }
  if (!probe.is_grey() && !follows(*this, probe)) {
    problem_ = "its colour profile is a table, which was followed only in its greys and primaries";
  }
}

std::shared_ptr<const ColorSpace> ColorSpace::with_srgb_curves() const {
  const auto plain = std::make_shared<ColorSpace>("");
  plain->to_srgb_ = to_srgb_;
  return plain;
}

bool ColorSpace::is_like(const ColorSpace& other) const {
  for (int step = 0; step < 3 * 256; ++step) {
    const int byte = step / 3;
    const float value = static_cast<float>(byte) / 255;
    if (std::abs(to_model(value, step % 3) - other.to_model(value, step % 3)) > kSameValue) {
      return false;
    }
  }
  return cv::norm(to_srgb_ - other.to_srgb_, cv::NORM_INF) <= kSamePrimary;
}

float ColorSpace::to_model(float value, int channel) const {
  if (has_srgb_curves() || !is_between_ends(value)) {
    return value;
  }
  const float place = value * kCurveSteps;
  const auto step = static_cast<size_t>(place);
  return std::lerp(curves_[channel][step], curves_[channel][step + 1],
                   place - static_cast<float>(step));
}

float ColorSpace::from_model(float value, int channel) const {
  if (has_srgb_curves() || !is_between_ends(value)) {
    return value;
  }
  const auto above = std::ranges::upper_bound(curves_[channel], value);
  const auto below = above - 1;
  const auto step = static_cast<float>(below - curves_[channel].begin());
  return (step + (value - *below) / (*above - *below)) / kCurveSteps;
}

void ColorSpace::to_model(cv::Mat& pixels) const {
  if (!has_srgb_curves()) {
    change_values(pixels, [this](float value, int channel) { return to_model(value, channel); });
  }
}

void ColorSpace::from_model(cv::Mat& pixels) const {
  if (!has_srgb_curves()) {
    change_values(pixels, [this](float value, int channel) { return from_model(value, channel); });
  }
}

isp::ByteLevels ColorSpace::byte_levels() const {
  isp::ByteLevels levels{};
  for (int c = 0; c < 3; ++c) {
    for (int byte = 0; byte < 256; ++byte) {
      levels[c][byte] = to_model(static_cast<float>(byte) / 255, c);
    }
  }
  return levels;
}

cv::Vec3f ColorSpace::in_srgb(cv::Vec3f color) const {
  if (!has_srgb_primaries()) {
    std::ranges::transform(color.val, color.val, srgb_decoded);
    color = to_srgb_ * color;
    std::ranges::transform(color.val, color.val, srgb_encoded);
  }
  return color;
}

cv::Mat ColorSpace::shown_in_srgb(const cv::Mat& pixels) const {
  if (pixels.type() == CV_8UC3 && has_srgb_curves() && has_srgb_primaries()) {
    return pixels;
  }
  cv::Mat values;
  pixels.convertTo(values, CV_32F, 1 / full_scale(pixels.depth()));
  if (pixels.depth() == CV_32F) {
    change_values(values, [](float light, int /*channel*/) { return srgb_encoded(light); });
  } else {
    to_model(values);
  }
  if (values.channels() == 1) {
    cv::cvtColor(values, values, cv::COLOR_GRAY2RGB);
  }
  for (cv::Vec3f& color : cv::Mat_<cv::Vec3f>(values)) {
    color = in_srgb(color);
  }
  values.convertTo(values, CV_8U, 255);
  return values;
}

}  // namespace onepass::tool
