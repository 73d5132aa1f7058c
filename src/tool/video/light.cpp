#include "tool/video/light.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace onepass::tool {
namespace {

// The nits that count as 1. Broadcasters put white paper at 203, and phones about a stop higher.
constexpr double kWhite = 300;
constexpr float kHlgPeak = 1000;  // of the display that HLG is defined for

// The curves of ITU-R BT.2100. HLG gives the scene's light, from 0 to 1, and PQ the display's.
double light_of(double signal, Transfer transfer) {
  if (transfer == Transfer::kHlg) {
    return signal <= 0.5 ? signal * signal / 3
                         : (std::exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12;
  }
  if (transfer == Transfer::kPq) {
    const double root = std::pow(signal, 1 / 78.84375);
    const double ratio = std::max(root - 0.8359375, 0.0) / (18.8515625 - 18.6875 * root);
    return 10000 / kWhite * std::pow(ratio, 1 / 0.1593017578125);
  }
  if (transfer == Transfer::kLinear) {
    return signal;
  }
  return signal <= 0.04045 ? signal / 12.92 : std::pow((signal + 0.055) / 1.055, 2.4);
}

cv::Vec3f displayed_hlg(const cv::Vec3f& scene) {
  const float luminance = scene.dot({0.2627F, 0.6780F, 0.0593F});
  return scene * (kHlgPeak / static_cast<float>(kWhite) * std::pow(luminance, 0.2F));
}

cv::Matx33f matrix_to_srgb(Primaries primaries) {
  if (primaries == Primaries::kBt2020) {
    return {1.6605F, -0.5877F, -0.0728F, -0.1246F, 1.1329F, -0.0083F, -0.0182F, -0.1006F, 1.1188F};
  }
  if (primaries == Primaries::kP3) {
    return {1.2249F, -0.2249F, 0, -0.0421F, 1.0421F, 0, -0.0196F, -0.0786F, 1.0982F};
  }
  return cv::Matx33f::eye();
}

// Shadows and mid-tones stay nearly as they are, and highlights approach 1 without clipping. Each
// channel takes it alone, as it does a camera's response.
float tone_mapped(float light) { return light / std::sqrt(1 + light * light); }

}  // namespace

cv::Mat to_srgb(const cv::Mat& signal, Transfer transfer, Primaries primaries) {
  constexpr int kTop = 65535;
  std::vector<float> lights(kTop + 1);
  std::vector<uint8_t> levels(kTop + 1);
  for (int step = 0; step <= kTop; ++step) {
    const double value = static_cast<double>(step) / kTop;
    lights[step] = static_cast<float>(light_of(value, transfer));
    levels[step] = cv::saturate_cast<uint8_t>(
        255 * (value <= 0.0031308 ? 12.92 * value : 1.055 * std::pow(value, 1 / 2.4) - 0.055));
  }
  const cv::Matx33f matrix = matrix_to_srgb(primaries);
  cv::Mat pixels(signal.size(), CV_8UC3);
  for (int y = 0; y < signal.rows; ++y) {
    const auto* from = signal.ptr<cv::Vec3w>(y);
    auto* to = pixels.ptr<cv::Vec3b>(y);
    for (int x = 0; x < signal.cols; ++x) {
      const cv::Vec3f own(lights[from[x][0]], lights[from[x][1]], lights[from[x][2]]);
      const cv::Vec3f light = matrix * (transfer == Transfer::kHlg ? displayed_hlg(own) : own);
      for (int c = 0; c < 3; ++c) {
        const float shown = is_hdr(transfer) ? tone_mapped(light[c]) : light[c];
        to[x][c] = levels[cv::saturate_cast<uint16_t>(shown * kTop)];
      }
    }
  }
  return pixels;
}

}  // namespace onepass::tool
