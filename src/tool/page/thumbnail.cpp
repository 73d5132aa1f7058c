#include "tool/page/thumbnail.h"

#include <cstdio>  // jpeglib.h needs it first
// clang-format off
#include <jpeglib.h>
// clang-format on

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <exiv2/futils.hpp>
#include <memory>
#include <opencv2/imgproc.hpp>
#include <stdexcept>

#include "tool/look/color_space.h"

namespace onepass::tool {
namespace {

// The same as OpenCV's two steps below, for the usual photo, in less time and with no threads.
cv::Mat shrunk_rgb_bytes(const cv::Mat& pixels, cv::Size size) {
  const auto place = [](int64_t sample, int64_t side, int64_t length) {
    return static_cast<int>(sample * length / (2 * side));
  };
  std::vector<int> starts(size_t{2} * size.width);
  for (int sample = 0; int& start : starts) {
    start = 3 * place(sample++, size.width, pixels.cols);
  }
  cv::Mat result(size, CV_8UC3);
  for (int y = 0; y < size.height; ++y) {
    const uint8_t* upper = pixels.ptr(place(int64_t{2} * y, size.height, pixels.rows));
    const uint8_t* lower = pixels.ptr(place(int64_t{2} * y + 1, size.height, pixels.rows));
    uint8_t* mean = result.ptr(y);
    for (size_t sample = 0; sample < starts.size(); sample += 2) {
      const int left = starts[sample];
      const int right = starts[sample + 1];
      for (int c = 0; c < 3; ++c) {
        *mean++ = (upper[left + c] + upper[right + c] + lower[left + c] + lower[right + c] + 2) / 4;
      }
    }
  }
  return result;
}

// Averages four samples for each pixel. Averaging all of a large photo would take a good part of
// the time that decoding it does.
cv::Mat shrunk(const cv::Mat& pixels, int side) {
  const double scale = static_cast<double>(side) / std::max(pixels.cols, pixels.rows);
  if (scale >= 1 || pixels.empty()) {
    return pixels.clone();
  }
  const cv::Size size(std::max(1, cvRound(pixels.cols * scale)),
                      std::max(1, cvRound(pixels.rows * scale)));
  if (pixels.type() == CV_8UC3) {
    return shrunk_rgb_bytes(pixels, size);
  }
  cv::Mat result;
  cv::resize(pixels, result, size * 2, 0, 0, cv::INTER_NEAREST);
  cv::resize(result, result, size, 0, 0, cv::INTER_AREA);
  return result;
}

void lay_over_grey(cv::Mat& shown, const cv::Mat& alpha) {
  cv::Mat opacity;
  alpha.convertTo(opacity, CV_32F, 1 / full_scale(alpha.depth()));
  const cv::Mat grey(shown.size(), shown.type(), cv::Scalar::all(128));
  cv::blendLinear(shown, grey, opacity, 1 - opacity, shown);
}

// EXIF's orientations 5 to 8 are 1 to 4 of the transposed picture.
cv::Mat upright(const cv::Mat& stored, int orientation) {
  cv::Mat picture = orientation > 4 ? cv::Mat(stored.t()) : stored;
  const int turn = (orientation - 1) % 4;
  if (turn == 1 || turn == 2) {
    cv::flip(picture, picture, 1);
  }
  if (turn == 2 || turn == 3) {
    cv::flip(picture, picture, 0);
  }
  return picture;
}

// Not through the tool's own writer, whose quality and metadata would triple the page.
std::string jpeg_in_base64(cv::Mat rgb) {
  constexpr int kQuality = 78;
  jpeg_error_mgr errors{};
  jpeg_compress_struct codec{};
  codec.err = jpeg_std_error(&errors);
  errors.error_exit = [](j_common_ptr) { throw std::runtime_error("cannot make its thumbnail"); };
  jpeg_create_compress(&codec);
  const std::unique_ptr<jpeg_compress_struct, void (*)(j_compress_ptr)> closer(
      &codec, jpeg_destroy_compress);

  // No JPEG of this quality is as large as this, so libjpeg never replaces the buffer.
  std::vector<uint8_t> buffer(2048 + 4 * static_cast<size_t>(rgb.cols + 16) * (rgb.rows + 16));
  uint8_t* bytes = buffer.data();
  unsigned long length = buffer.size();
  jpeg_mem_dest(&codec, &bytes, &length);
  codec.image_width = rgb.cols;
  codec.image_height = rgb.rows;
  codec.input_components = 3;
  codec.in_color_space = JCS_RGB;
  jpeg_set_defaults(&codec);
  jpeg_set_quality(&codec, kQuality, TRUE);
  jpeg_start_compress(&codec, TRUE);
  for (int y = 0; y < rgb.rows; ++y) {
    JSAMPROW row = rgb.ptr(y);
    jpeg_write_scanlines(&codec, &row, 1);
  }
  jpeg_finish_compress(&codec);

  std::string text((length + 2) / 3 * 4, '\0');
  Exiv2::base64encode(bytes, length, text.data(), text.size() + 1);
  return text;
}

}  // namespace

int thumbnail_side(int64_t photos) {
  constexpr double kSidesSquared = 64e6;  // of the whole set
  constexpr int kSmallest = 48;
  constexpr int kLargest = 480;
  return std::clamp(cvRound(std::sqrt(kSidesSquared / static_cast<double>(photos))), kSmallest,
                    kLargest);
}

Photo thumbnail_of(const Photo& photo, int side) {
  Photo thumbnail;
  thumbnail.pixels = shrunk(photo.pixels, side);
  thumbnail.alpha = shrunk(photo.alpha, side);
  thumbnail.is_srgb_converted = photo.is_srgb_converted;
  return thumbnail;
}

std::string shown_as_text(const Photo& thumbnail, const Description& description) {
  cv::Mat shown = ColorSpace::of(description.profile)->shown_in_srgb(thumbnail.pixels).clone();
  if (!thumbnail.alpha.empty()) {
    lay_over_grey(shown, thumbnail.alpha);
  }
  return jpeg_in_base64(upright(shown, description.orientation));
}

}  // namespace onepass::tool
