// AVIF's pixels, through libavif.
#include <avif/avif.h>

#include <array>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <utility>

#include "tool/files/heif.h"

namespace onepass::tool {
namespace {

using heif::Chroma;
using heif::Colour;
using heif::Sampling;

constexpr int kQuantizer = 8;  // from 0, which is lossless, to 63
constexpr int kSpeed = 9;

void require_memory(avifResult result) {
  if (result == AVIF_RESULT_OUT_OF_MEMORY) {
    throw std::bad_alloc();
  }
}

void require_read(avifResult result) {
  require_memory(result);
  if (result != AVIF_RESULT_OK) {
    heif::fail(avifResultToString(result));
  }
}

void require(avifResult result) {
  require_memory(result);
  if (result != AVIF_RESULT_OK) {
    throw std::runtime_error(std::string("libavif could not encode it: ") +
                             avifResultToString(result));
  }
}

avifRGBImage view_of(const cv::Mat& rgb, const avifImage* image) {
  avifRGBImage view;
  avifRGBImageSetDefaults(&view, image);
  view.format = AVIF_RGB_FORMAT_RGB;
  // Repeating colour here and averaging it when encoding gives back what was stored, unblurred.
  view.chromaUpsampling = AVIF_CHROMA_UPSAMPLING_NEAREST;
  view.pixels = rgb.data;
  view.rowBytes = rgb.step;
  return view;
}

Sampling sampling_of(std::string_view settings) {
  const uint64_t flags = heif::Fields(settings).number(3);
  const auto has = [&](uint64_t flag) { return (flags & flag) != 0; };
  const int bits = 8 + (has(0x40) ? 2 : 0) + (has(0x20) ? 2 : 0);
  if (has(0x10) || has(0x04)) {
    return {bits, has(0x10) ? Chroma::kGrey : Chroma::k420};
  }
  return {bits, has(0x08) ? Chroma::k422 : Chroma::k444};
}

cv::Mat decode(const heif::Container& container, Sampling sampling, cv::Size tile, Colour& colour) {
  const std::string file = container.bytes();
  const std::unique_ptr<avifDecoder, decltype(&avifDecoderDestroy)> decoder(avifDecoderCreate(),
                                                                            avifDecoderDestroy);
  decoder->strictFlags = AVIF_STRICT_DISABLED;  // it refuses many files that other readers show
  decoder->imageDimensionLimit = 0;
  // This also limits the size that the AV1 data states for itself.
  const int64_t padded = int64_t{tile.width + 128} * (tile.height + 128);
  decoder->imageSizeLimit = std::min(padded * std::ssize(container.items), kMaxPixels);
  require_read(avifDecoderSetIOMemory(decoder.get(), bytes_of(file), file.size()));
  require_read(avifDecoderParse(decoder.get()));
  require_read(avifDecoderNextImage(decoder.get()));
  const avifImage* image = decoder->image;
  if (std::cmp_not_equal(image->depth, sampling.bits)) {
    heif::fail("its samples are not of the depth that its header says");
  }
  colour.primaries = image->colorPrimaries;
  colour.transfer = image->transferCharacteristics;
  cv::Mat samples(checked_size(image->width, image->height), image->depth > 8 ? CV_16UC3 : CV_8UC3);
  avifRGBImage view = view_of(samples, image);
  require_read(avifImageYUVToRGB(image, &view));
  if (sampling.chroma == Chroma::kGrey) {
    cv::extractChannel(samples, samples, 1);
  }
  return samples;
}

bool can_encode(cv::Size /*size*/) {
  return avifCodecName(AVIF_CODEC_CHOICE_AUTO, AVIF_CODEC_FLAG_CAN_ENCODE) != nullptr;
}

std::string encode(const cv::Mat& samples, Sampling sampling, const Colour& colour) {
  constexpr std::array kByChroma{AVIF_PIXEL_FORMAT_YUV400, AVIF_PIXEL_FORMAT_YUV420,
                                 AVIF_PIXEL_FORMAT_YUV422, AVIF_PIXEL_FORMAT_YUV444};
  const std::unique_ptr<avifImage, decltype(&avifImageDestroy)> image(
      avifImageCreate(samples.cols, samples.rows, sampling.bits,
                      kByChroma.at(static_cast<size_t>(sampling.chroma))),
      avifImageDestroy);
  image->colorPrimaries = colour.primaries;
  image->transferCharacteristics = colour.transfer;
  image->matrixCoefficients = colour.matrix;
  image->yuvRange = colour.is_full_range ? AVIF_RANGE_FULL : AVIF_RANGE_LIMITED;
  cv::Mat rgb = samples;
  if (samples.channels() == 1) {
    cv::cvtColor(samples, rgb, cv::COLOR_GRAY2RGB);
  }
  const avifRGBImage view = view_of(rgb, image.get());
  require(avifImageRGBToYUV(image.get(), &view));

  const std::unique_ptr<avifEncoder, decltype(&avifEncoderDestroy)> encoder(avifEncoderCreate(),
                                                                            avifEncoderDestroy);
  encoder->speed = kSpeed;
  encoder->minQuantizer = encoder->maxQuantizer =
      colour.matrix == 0 ? AVIF_QUANTIZER_LOSSLESS : kQuantizer;
  avifRWData file{};
  const std::unique_ptr<avifRWData, decltype(&avifRWDataFree)> owner(&file, avifRWDataFree);
  require(avifEncoderWrite(encoder.get(), image.get(), &file));
  return std::string(text_of({file.data, file.size}));
}

constexpr heif::Compression kAv1{"av01", "av1C", sampling_of, decode, can_encode, encode};

}  // namespace

cv::Mat read_avif(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  return heif::read(kAv1, file, extent, origin, notices);
}

Bytes write_avif(const Output& output, Notices& /*notices*/) { return heif::write(kAv1, output); }

}  // namespace onepass::tool
