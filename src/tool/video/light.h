// From a video's colours to sRGB, which every program that takes photos understands.
#pragma once

#include <cstdint>
#include <opencv2/core.hpp>

namespace onepass::tool {

// Ordinary video is shown as sRGB is, whichever of the similar curves it names.
enum class Transfer : uint8_t { kOrdinary, kLinear, kPq, kHlg };
enum class Primaries : uint8_t { kSrgb, kP3, kBt2020 };

inline bool is_hdr(Transfer transfer) {
  return transfer == Transfer::kPq || transfer == Transfer::kHlg;
}

// CV_16UC3 to CV_8UC3. HDR goes through one curve, whatever the picture or its metadata holds, so
// that all frames have one response.
cv::Mat to_srgb(const cv::Mat& signal, Transfer transfer, Primaries primaries);

}  // namespace onepass::tool
