#include "tool/files/previews.h"

#include <algorithm>
#include <opencv2/imgproc.hpp>

#include "tool/files/codec.h"
#include "tool/files/libjpeg.h"
#include "tool/files/tag_directory.h"

namespace onepass::tool {
namespace {

using namespace std::string_view_literals;

// Empty for what is no JPEG.
cv::Size size_of(std::string_view file) {
  Notices unused;
  JpegCoder<jpeg_decompress_struct> jpeg(unused);
  try {
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, bytes_of(file), file.size());
    jpeg_read_header(&jpeg, TRUE);
    return checked_size(jpeg.image_width, jpeg.image_height);
  } catch (const std::runtime_error&) {
    return {};
  }
}

Bytes bare_jpeg(const cv::Mat& rgb, int quality) {
  Notices unused;
  JpegDestination destination;
  JpegCoder<jpeg_compress_struct> jpeg(unused);
  prepare(jpeg, destination, rgb);
  jpeg.optimize_coding = TRUE;
  jpeg_set_quality(&jpeg, quality, TRUE);
  jpeg_start_compress(&jpeg, TRUE);
  finish(jpeg, rgb);
  return std::move(destination.bytes);
}

// As large as fits in `frame`, and as good as fits in `room` bytes, or nothing.
std::string jpeg_within(const cv::Mat& samples, cv::Size frame, size_t room) {
  const double scale =
      std::min({1.0, 1.0 * frame.width / samples.cols, 1.0 * frame.height / samples.rows});
  const cv::Mat rgb = preview_of(samples, {std::max(1, cvRound(scale * samples.cols)),
                                           std::max(1, cvRound(scale * samples.rows))});
  for (const int quality : {85, 70, 50, 25, 5}) {
    if (const Bytes jpeg = bare_jpeg(rgb, quality); jpeg.size() <= room) {
      return std::string(text_of(jpeg));
    }
  }
  return {};
}

}  // namespace

cv::Mat shrunk(const cv::Mat& samples, cv::Size size) {
  // Averaging every pixel for a thumbnail would take a good part of the time to correct the photo.
  constexpr int kSamples = 4;
  cv::Mat source = samples;
  if (samples.cols > kSamples * size.width && samples.rows > kSamples * size.height) {
    cv::resize(samples, source, size * kSamples, 0, 0, cv::INTER_NEAREST);
  }
  cv::Mat result;
  cv::resize(source, result, size, 0, 0, cv::INTER_AREA);
  return result;
}

cv::Mat preview_of(const cv::Mat& samples, cv::Size size) {
  Photo small;
  split_alpha(shrunk(samples, size), small);
  cv::Mat rgb = small.pixels;
  if (rgb.depth() == CV_32F) {
    cv::patchNaNs(rgb);
    cv::pow(cv::min(cv::max(rgb, 0), 1), 1 / 2.2, rgb);
  }
  rgb.convertTo(rgb, CV_8U, 255 / full_scale(rgb.depth()));
  if (rgb.channels() == 1) {
    cv::cvtColor(rgb, rgb, cv::COLOR_GRAY2RGB);
  }
  return rgb;
}

void renew_preview(std::span<char> jpeg, const cv::Mat& samples) {
  if (const cv::Size frame = size_of({jpeg.data(), jpeg.size()}); !frame.empty()) {
    std::string renewed = jpeg_within(samples, frame, jpeg.size());
    renewed.resize(jpeg.size());
    std::ranges::copy(renewed, jpeg.begin());
  }
}

void renew_exif_thumbnail(std::string& block, const cv::Mat& samples) {
  // A JPEG's segment holds 65,527 bytes of EXIF, and the first directory has yet to be copied.
  constexpr size_t kBlockLimit = 64000;
  const std::optional<Thumbnail> old = thumbnail_of(block);
  std::string jpeg;
  if (const cv::Size frame = old ? size_of(block.substr(old->start, old->length)) : cv::Size();
      old && !frame.empty()) {
    const size_t spare = kBlockLimit - std::min(block.size(), kBlockLimit);
    jpeg = jpeg_within(samples, frame, std::max(old->length, spare));
  }
  set_thumbnail(block, jpeg);
}

void renew_photoshop_thumbnail(std::span<char> resources, const cv::Mat& samples) {
  // A resource with no name, whose length is followed by a header and then the JPEG.
  constexpr auto kStart = "8BIM\x04\x0c\0\0"sv;
  constexpr size_t kHeader = 28;
  const std::string_view data(resources.data(), resources.size());
  const size_t found = data.find(kStart);
  const size_t start = found + kStart.size() + 4;
  if (found == std::string_view::npos || start > data.size()) {
    return;
  }
  const size_t length = load_integer(data, start - 4, 4, Endian::kBig);
  if (length > kHeader && length <= data.size() - start) {
    renew_preview(resources.subspan(start + kHeader, length - kHeader), samples);
  }
}

}  // namespace onepass::tool
