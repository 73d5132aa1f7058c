// Between the samples that a file stores and a Photo's straight colour.
#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "tool/files/codec.h"

namespace onepass::tool {
namespace {

constexpr double kLeastAlpha = 1e-12;  // dividing by less could overflow
constexpr float kLargestHalf = 65504;

bool is_divisor(double alpha) { return alpha >= kLeastAlpha && std::isfinite(alpha); }

template <typename Sample, typename Change>
void change_colours_as(cv::Mat& samples, Change change) {
  const int colours = samples.channels() - 1;
  const double opaque = full_scale(samples.depth());
  for (int y = 0; y < samples.rows; ++y) {
    auto* pixel = samples.ptr<Sample>(y);
    for (int x = 0; x < samples.cols; ++x, pixel += colours + 1) {
      for (int c = 0; c < colours; ++c) {
        pixel[c] = cv::saturate_cast<Sample>(change(pixel[c], pixel[colours] / opaque));
      }
    }
  }
}

// Replaces each colour sample by change(sample, alpha), where an alpha of 1 is opaque.
template <typename Change>
void change_colours(cv::Mat& samples, Change change) {
  if (samples.depth() == CV_8U) {
    change_colours_as<uint8_t>(samples, change);
  } else if (samples.depth() == CV_16U) {
    change_colours_as<uint16_t>(samples, change);
  } else {
    change_colours_as<float>(samples, change);
  }
}

// For cv::mixChannels, which numbers channels straight through a list of matrices.
std::vector<int> channels_in_order(int count) {
  std::vector<int> pairs;
  for (int channel = 0; channel < count; ++channel) {
    pairs.insert(pairs.end(), 2, channel);
  }
  return pairs;
}

}  // namespace

cv::Size checked_size(int64_t width, int64_t height) {
  const std::string size = std::to_string(width) + " x " + std::to_string(height);
  if (width <= 0 || height <= 0) {
    throw std::runtime_error("damaged: its size is given as " + size);
  }
  if (width > kMaxPixels / height) {
    throw std::runtime_error(size + " is over the limit of " + std::to_string(kMaxPixels) +
                             " pixels");
  }
  return {static_cast<int>(width), static_cast<int>(height)};
}

void split_alpha(const cv::Mat& samples, Photo& photo) {
  if (!has_alpha(samples)) {
    photo.pixels = samples;
    return;
  }
  photo.pixels.create(samples.size(), CV_MAKETYPE(samples.depth(), samples.channels() - 1));
  photo.alpha.create(samples.size(), samples.depth());
  std::vector<cv::Mat> parts{photo.pixels, photo.alpha};
  cv::mixChannels(samples, parts, channels_in_order(samples.channels()));
}

cv::Mat joined_with_alpha(const Photo& photo) {
  if (photo.alpha.empty()) {
    return photo.pixels;
  }
  CV_Assert(photo.alpha.size() == photo.pixels.size() && photo.alpha.channels() == 1);
  const int depth = photo.pixels.depth();
  cv::Mat alpha;
  photo.alpha.convertTo(alpha, depth, full_scale(depth) / full_scale(photo.alpha.depth()));
  cv::Mat samples(alpha.size(), CV_MAKETYPE(depth, photo.pixels.channels() + 1));
  cv::mixChannels(std::vector<cv::Mat>{photo.pixels, alpha}, samples,
                  channels_in_order(samples.channels()));
  return samples;
}

void divide_by_alpha(cv::Mat& samples, Notices& notices) {
  const double ceiling = samples.depth() == CV_32F ? std::numeric_limits<double>::infinity()
                                                   : full_scale(samples.depth()) + 0.5;
  bool clips = false;
  change_colours(samples, [&](double colour, double alpha) {
    const double straight = is_divisor(alpha) ? colour / alpha : colour;
    clips = clips || straight > ceiling;
    return straight;
  });
  if (clips) {
    notices.emplace_back("premultiplied colour above its alpha was clipped");
  }
}

void multiply_by_alpha(cv::Mat& samples, bool keeps_emission) {
  change_colours(samples, [&](double colour, double alpha) {
    return keeps_emission && !is_divisor(alpha) ? colour : colour * alpha;
  });
}

cv::Mat to_half(const cv::Mat& samples, Notices& notices) {
  cv::Mat_<float> limited = samples.clone().reshape(1);
  bool overflows = false;
  for (float& value : std::span(limited[0], limited.total())) {
    if (std::isfinite(value) && std::abs(value) > kLargestHalf) {
      overflows = overflows || std::abs(value) >= 65520;  // anything less rounds down anyway
      value = std::copysign(kLargestHalf, value);
    }
  }
  const std::string notice = "values too large for half floats were clipped to 65504";
  if (overflows && std::ranges::find(notices, notice) == notices.end()) {
    notices.push_back(notice);
  }
  cv::Mat half;
  limited.convertTo(half, CV_16F);
  return half.reshape(samples.channels());
}

}  // namespace onepass::tool
