// Through libwebp: OpenCV does not say whether a file was lossless, and drops colour under alpha 0.
#include <webp/decode.h>
#include <webp/encode.h>
#include <webp/mux.h>

#include <algorithm>
#include <stdexcept>

#include "tool/files/codec.h"

namespace onepass::tool {
namespace {

constexpr float kLossyQuality = 98;
constexpr float kLosslessEffort = 25;

struct Settings {
  std::string other_chunks;  // as they are stored
  std::string trailer;
  bool is_lossless = true;
};

Settings read_chunks(std::string_view file, Origin& origin) {
  Settings settings;
  Metadata& metadata = origin.metadata;
  const size_t end = std::min<size_t>(load_integer(file, 4, 4, Endian::kLittle) + 8, file.size());
  settings.trailer = file.substr(end);
  if (!settings.trailer.empty()) {
    origin.unportable.insert("the data after the picture");
  }
  file = file.substr(0, end);
  for (size_t at = 12; at + 8 <= file.size();) {
    const std::string_view name = file.substr(at, 4);
    const size_t size = load_integer(file, at + 4, 4, Endian::kLittle);
    const std::string_view data = file.substr(at + 8, size);
    if (data.size() < size) {
      throw std::runtime_error("damaged WebP: the file is truncated");
    }
    const bool is_exif =
        name == "EXIF" && metadata.exif_block.empty() && read_exif_block(data, metadata);
    if (name == "XMP " && metadata.xmp.empty()) {
      metadata.xmp = data;
    } else if (name == "ICCP") {
      metadata.profile = data;
    } else if (name == "VP8 ") {
      settings.is_lossless = false;
    } else if (!is_exif && !name.starts_with("VP8") && name != "ALPH") {
      settings.other_chunks.append(file.substr(at, 8 + size)).append(size % 2, '\0');
      origin.unportable.insert(printable(name));
    }
    at += 8 + size + size % 2;
  }
  return settings;
}

void require(bool succeeded) {
  if (!succeeded) {
    throw std::runtime_error("libwebp could not encode it");
  }
}

Bytes encode_pixels(const cv::Mat& samples, bool is_lossless) {
  WebPConfig config;
  WebPPicture picture;
  require(samples.channels() >= 3 && WebPConfigInit(&config) != 0 &&
          WebPPictureInit(&picture) != 0);
  const std::unique_ptr<WebPPicture, decltype(&WebPPictureFree)> pixels(&picture, WebPPictureFree);
  config.lossless = static_cast<int>(is_lossless);
  config.quality = is_lossless ? kLosslessEffort : kLossyQuality;
  config.exact = 1;
  config.use_sharp_yuv = 1;
  picture.use_argb = 1;
  picture.width = samples.cols;
  picture.height = samples.rows;
  WebPMemoryWriter writer;
  WebPMemoryWriterInit(&writer);
  const std::unique_ptr<WebPMemoryWriter, decltype(&WebPMemoryWriterClear)> written(
      &writer, WebPMemoryWriterClear);
  picture.writer = WebPMemoryWrite;
  picture.custom_ptr = &writer;
  const auto load = has_alpha(samples) ? WebPPictureImportRGBA : WebPPictureImportRGB;
  const bool succeeded = load(&picture, samples.data, static_cast<int>(samples.step)) != 0 &&
                         WebPEncode(&config, &picture) != 0;
  if (picture.error_code == VP8_ENC_ERROR_OUT_OF_MEMORY ||
      picture.error_code == VP8_ENC_ERROR_BITSTREAM_OUT_OF_MEMORY) {
    throw std::bad_alloc();
  }
  require(succeeded);
  return {writer.mem, writer.mem + writer.size};
}

}  // namespace

cv::Mat read_webp(std::string_view file, Extent extent, Origin& origin, Notices& /*notices*/) {
  WebPBitstreamFeatures features;
  if (WebPGetFeatures(bytes_of(file), file.size(), &features) != VP8_STATUS_OK) {
    throw std::runtime_error("damaged WebP: its header cannot be read");
  }
  origin.size = checked_size(features.width, features.height);
  if (features.has_animation != 0) {
    throw std::runtime_error("animated WebP is not supported");
  }
  origin.settings = read_chunks(file, origin);
  if (extent == Extent::kHeader) {
    return {};
  }
  cv::Mat samples(origin.size, features.has_alpha != 0 ? CV_8UC4 : CV_8UC3);
  const auto decode = has_alpha(samples) ? WebPDecodeRGBAInto : WebPDecodeRGBInto;
  if (decode(bytes_of(file), file.size(), samples.data, samples.total() * samples.elemSize(),
             static_cast<int>(samples.step)) == nullptr) {
    throw std::runtime_error("damaged WebP: its pixels cannot be decoded");
  }
  return samples;
}

Bytes write_webp(const Output& output, Notices& /*notices*/) {
  const auto& settings = output.settings<Settings>();
  const Bytes bare = encode_pixels(output.samples, settings.is_lossless);
  const WebPData image{bare.data(), bare.size()};
  const std::unique_ptr<WebPMux, decltype(&WebPMuxDelete)> mux(WebPMuxCreate(&image, 0),
                                                               WebPMuxDelete);
  const auto add = [&](const std::string& name, const std::string& data) {
    const WebPData chunk{bytes_of(data), data.size()};
    require(data.empty() || WebPMuxSetChunk(mux.get(), name.c_str(), &chunk, 1) == WEBP_MUX_OK);
  };
  add("ICCP", output.metadata.profile);
  add("EXIF", marked_exif(output));
  add("XMP ", output.metadata.xmp);
  WebPData file{};
  const std::unique_ptr<WebPData, decltype(&WebPDataClear)> assembled(&file, WebPDataClear);
  require(WebPMuxAssemble(mux.get(), &file) == WEBP_MUX_OK);
  // libwebp would keep only the last chunk of each name.
  std::string whole = std::string(text_of({file.bytes, file.size})) + settings.other_chunks;
  whole.replace(4, 4, stored_integer(whole.size() - 8, 4, Endian::kLittle));
  whole += settings.trailer;
  return {whole.begin(), whole.end()};
}

}  // namespace onepass::tool
