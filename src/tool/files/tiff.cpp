// Through libtiff: OpenCV applies the orientation, mixes up planes and forgets the kind of alpha.
#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/no_data.h"

namespace onepass::tool {
namespace {

constexpr size_t kStripBytes = size_t{1} << 18;

struct Settings {
  uint16_t compression = COMPRESSION_ADOBE_DEFLATE;
  uint16_t alpha_kind = EXTRASAMPLE_UNASSALPHA;
  bool is_half = false;
  std::optional<NoData> no_data;
};

// A TIFF file in memory.
class Tiff {
 public:
  // Without a file to read, it writes one.
  explicit Tiff(std::string_view file = {}) : content_(file), writes_(file.empty()) {
    const std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> options(
        TIFFOpenOptionsAlloc(), TIFFOpenOptionsFree);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), on_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    handle_.reset(TIFFClientOpenExt(
        "TIFF", writes_ ? "w" : "r", this, read, write, seek, [](void*) { return 0; },
        [](void* self) -> toff_t { return of(self).content_.size(); }, nullptr, nullptr,
        options.get()));
    require(handle_ != nullptr);
  }
  Tiff(const Tiff&) = delete;
  Tiff& operator=(const Tiff&) = delete;

  [[nodiscard]] TIFF* get() const { return handle_.get(); }
  [[nodiscard]] std::string_view content() const { return content_; }

  void require(bool succeeded) const {
    if (!succeeded) {
      throw std::runtime_error((writes_ ? "" : "damaged or unsupported TIFF: ") +
                               printable(error_.data()));
    }
  }

  template <typename Value = uint16_t>
  [[nodiscard]] Value field(uint32_t tag, Value value = 0) const {
    TIFFGetFieldDefaulted(get(), tag, &value);
    return value;
  }

  [[nodiscard]] std::string block(uint32_t tag) const {
    uint32_t size = 0;
    const char* data = nullptr;
    return TIFFGetField(get(), tag, &size, &data) != 0 ? std::string(data, size) : "";
  }

  template <typename... Values>
  void set(uint32_t tag, Values... values) {
    require(TIFFSetField(get(), tag, values...) != 0);
  }

 private:
  static Tiff& of(void* self) { return *static_cast<Tiff*>(self); }

  static int on_error(TIFF* /*tiff*/, void* self, const char* /*module*/, const char* format,
                      va_list arguments) {
    std::vsnprintf(of(self).error_.data(), of(self).error_.size(), format, arguments);
    return 1;
  }

  static tmsize_t read(void* self, void* data, tmsize_t size) {
    Tiff& tiff = of(self);
    const size_t count = tiff.content_.copy(static_cast<char*>(data), size,
                                            std::min(tiff.at_, tiff.content_.size()));
    tiff.at_ += count;
    return static_cast<tmsize_t>(count);
  }

  static tmsize_t write(void* self, void* data, tmsize_t size) {
    Tiff& tiff = of(self);
    tiff.written_.resize(std::max(tiff.written_.size(), tiff.at_ + size));
    std::memcpy(tiff.written_.data() + tiff.at_, data, size);
    tiff.content_ = tiff.written_;
    tiff.at_ += size;
    return size;
  }

  static toff_t seek(void* self, toff_t offset, int whence) {
    Tiff& tiff = of(self);
    if (whence == SEEK_CUR) {
      return tiff.at_ += offset;
    }
    return tiff.at_ = offset + (whence == SEEK_END ? tiff.content_.size() : 0);
  }

  std::string_view content_;
  std::string written_;
  bool writes_;
  size_t at_ = 0;
  std::array<char, 256> error_{"its pixels cannot be read"};
  std::unique_ptr<TIFF, decltype(&TIFFClose)> handle_{nullptr, TIFFClose};
};

int depth_of(const Tiff& tiff) {
  const int bits = tiff.field(TIFFTAG_BITSPERSAMPLE);
  const int format = tiff.field(TIFFTAG_SAMPLEFORMAT);
  if (format == SAMPLEFORMAT_IEEEFP && (bits == 16 || bits == 32)) {
    return bits == 16 ? CV_16F : CV_32F;
  }
  if ((format == SAMPLEFORMAT_UINT || format == SAMPLEFORMAT_VOID) && (bits <= 8 || bits == 16)) {
    return bits == 16 ? CV_16U : CV_8U;
  }
  throw std::runtime_error("TIFF with " + std::string(format == SAMPLEFORMAT_INT ? "signed " : "") +
                           std::to_string(bits) + "-bit samples is not supported");
}

// Strips are read as tiles of the picture's width.
cv::Mat read_plane(const Tiff& tiff, cv::Size size, int type, int plane) {
  const bool is_tiled = TIFFIsTiled(tiff.get()) != 0;
  const cv::Size step =
      is_tiled
          ? checked_size(tiff.field<uint32_t>(TIFFTAG_TILEWIDTH),
                         tiff.field<uint32_t>(TIFFTAG_TILELENGTH))
          : checked_size(size.width, std::min<int64_t>(size.height,
                                                       tiff.field<uint32_t>(TIFFTAG_ROWSPERSTRIP)));
  cv::Mat samples(size, type);
  const cv::Mat tile(step, type);
  for (int y = 0; y < size.height; y += step.height) {
    for (int x = 0; x < size.width; x += step.width) {
      const cv::Rect place = cv::Rect({x, y}, step) & cv::Rect({}, size);
      const auto bytes = static_cast<tmsize_t>(tile.step * (is_tiled ? step.height : place.height));
      const uint32_t index = is_tiled ? TIFFComputeTile(tiff.get(), x, y, 0, plane)
                                      : TIFFComputeStrip(tiff.get(), y, plane);
      const auto decode = is_tiled ? TIFFReadEncodedTile : TIFFReadEncodedStrip;
      tiff.require(decode(tiff.get(), index, tile.data, bytes) == bytes);
      tile(cv::Rect({}, place.size())).copyTo(samples(place));
    }
  }
  return samples;
}

cv::Mat read_as_stored(const Tiff& tiff, cv::Size size, int depth, int channels) {
  if (tiff.field(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_CONTIG) {
    return read_plane(tiff, size, CV_MAKETYPE(depth, channels), 0);
  }
  std::vector<cv::Mat> planes(channels);
  for (int plane = 0; plane < channels; ++plane) {
    planes[plane] = read_plane(tiff, size, depth, plane);
  }
  cv::Mat samples;
  cv::merge(planes, samples);
  return samples;
}

// Palettes, inks, YCbCr and packed grey, which libtiff expands to 8 bits.
cv::Mat read_expanded(const Tiff& tiff, cv::Size size, int channels) {
  std::vector<uint32_t> packed(size.area());
  // Asking for the file's own orientation leaves the layout as it is stored.
  tiff.require(TIFFReadRGBAImageOriented(tiff.get(), size.width, size.height, packed.data(),
                                         tiff.field(TIFFTAG_ORIENTATION), 1) != 0);
  cv::Mat samples(size, CV_8UC(channels));
  for (uint8_t* sample = samples.data; const uint32_t pixel : packed) {
    for (int c = 0; c < channels; ++c) {
      *sample++ = static_cast<uint8_t>(pixel >> 8 * c);
    }
  }
  return samples;
}

cv::Mat read_samples(const Tiff& tiff, Origin& origin, Notices& notices) {
  const int depth = depth_of(tiff);
  const int bits = tiff.field(TIFFTAG_BITSPERSAMPLE);
  const int channels = tiff.field(TIFFTAG_SAMPLESPERPIXEL);
  const int model = tiff.field<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
  const bool is_grey = model == PHOTOMETRIC_MINISBLACK || model == PHOTOMETRIC_MINISWHITE;
  const int extra = channels - (is_grey ? 1 : 3);
  if ((model == PHOTOMETRIC_MINISBLACK || model == PHOTOMETRIC_RGB) && bits >= 8 &&
      (extra == 0 || extra == 1)) {
    return read_as_stored(tiff, origin.size, depth, channels);
  }
  if (is_grey && channels == 1 && depth == CV_16U) {
    return ~read_as_stored(tiff, origin.size, depth, channels);
  }
  if (is_grey && channels == 1 && depth == CV_8U) {
    if (bits < 8) {
      notices.push_back(std::to_string(bits) + "-bit grey became 8-bit");
    }
    return read_expanded(tiff, origin.size, 1);
  }
  if (model == PHOTOMETRIC_PALETTE && channels == 1 && depth == CV_8U) {
    notices.emplace_back("its palette became 8-bit RGB");
  } else if (model == PHOTOMETRIC_SEPARATED && channels == 4 && depth == CV_8U) {
    notices.emplace_back("CMYK became RGB");
    if (!origin.metadata.profile.empty()) {
      origin.unkeepable.insert("CMYK profile");
    }
  } else if (model != PHOTOMETRIC_YCBCR || channels != 3 || depth != CV_8U) {
    throw std::runtime_error("TIFF with " + std::to_string(channels) + " channels of " +
                             std::to_string(bits) + " bits in colour model " +
                             std::to_string(model) + " is not supported");
  }
  return read_expanded(tiff, origin.size, 3);
}

void read_metadata(const Tiff& tiff, Origin& origin, Notices& notices) {
  Metadata& metadata = origin.metadata;
  const bool is_big = TIFFIsBigTIFF(tiff.get()) != 0;
  read_tiff_tags(tiff.content(), is_big, metadata, origin.unkeepable);
  if (is_big) {
    notices.emplace_back("BigTIFF became TIFF, with the same tags");
  }
  if (const uint16_t orientation = tiff.field(TIFFTAG_ORIENTATION); orientation > 1) {
    metadata.exif["Exif.Image.Orientation"] = orientation;
  }
  metadata.xmp = tiff.block(TIFFTAG_XMLPACKET);
  metadata.profile = tiff.block(TIFFTAG_ICCPROFILE);
  if (!metadata.iptc.empty()) {
    origin.unportable.insert("IPTC");
  }
  uint16_t count = 0;
  const toff_t* offsets = nullptr;
  if (TIFFLastDirectory(tiff.get()) == 0 ||
      TIFFGetField(tiff.get(), TIFFTAG_SUBIFD, &count, &offsets) != 0) {
    origin.unkeepable.insert("further pages or previews");
  }
}

Settings settings_of(const Tiff& tiff) {
  Settings settings;
  const int compression = tiff.field(TIFFTAG_COMPRESSION);
  for (const int lossless : {COMPRESSION_NONE, COMPRESSION_LZW, COMPRESSION_PACKBITS,
                             COMPRESSION_LZMA, COMPRESSION_ZSTD}) {
    if (compression == lossless) {
      settings.compression = compression;
    }
  }
  uint16_t count = 0;
  const uint16_t* kinds = nullptr;
  if (TIFFGetField(tiff.get(), TIFFTAG_EXTRASAMPLES, &count, &kinds) != 0 && count > 0) {
    settings.alpha_kind = kinds[0];
  }
  settings.is_half = depth_of(tiff) == CV_16F;
  return settings;
}

// Exiv2 counts these among a file's layout, and will not add them afterwards.
void set_layout_tags(Tiff& tiff, const Output& output) {
  const auto numbers = [&](const char* name) { return exif_numbers(output.metadata, name); };
  const auto across = numbers("XResolution");
  const auto down = numbers("YResolution");
  if (!across.empty() && !down.empty()) {
    TIFFSetField(tiff.get(), TIFFTAG_XRESOLUTION, across[0]);
    TIFFSetField(tiff.get(), TIFFTAG_YRESOLUTION, down[0]);
  }
  if (const auto unit = numbers("ResolutionUnit"); !unit.empty()) {
    TIFFSetField(tiff.get(), TIFFTAG_RESOLUTIONUNIT, cv::saturate_cast<uint16_t>(unit[0]));
  }
  if (const auto page = numbers("PageNumber"); page.size() == 2) {
    tiff.set(TIFFTAG_PAGENUMBER, cv::saturate_cast<uint16_t>(page[0]),
             cv::saturate_cast<uint16_t>(page[1]));
  }
  if (const auto white = numbers("WhitePoint"); white.size() == 2) {
    tiff.set(TIFFTAG_WHITEPOINT, white.data());
  }
  if (const auto primaries = numbers("PrimaryChromaticities"); primaries.size() == 6) {
    tiff.set(TIFFTAG_PRIMARYCHROMATICITIES, primaries.data());
  }
  if (const std::string& profile = output.metadata.profile; !profile.empty()) {
    tiff.set(TIFFTAG_ICCPROFILE, static_cast<uint32_t>(profile.size()), profile.data());
  }
}

}  // namespace

cv::Mat read_tiff(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  const Tiff tiff(file);
  origin.size = checked_size(tiff.field<uint32_t>(TIFFTAG_IMAGEWIDTH),
                             tiff.field<uint32_t>(TIFFTAG_IMAGELENGTH));
  origin.is_float = tiff.field(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_IEEEFP;
  Settings settings = settings_of(tiff);
  read_metadata(tiff, origin, notices);
  if (extent == Extent::kHeader) {
    return {};
  }
  cv::Mat samples = read_samples(tiff, origin, notices);
  if (settings.is_half) {
    samples.convertTo(samples, CV_32F);
  }
  origin.is_premultiplied = has_alpha(samples) && settings.alpha_kind == EXTRASAMPLE_ASSOCALPHA;
  settings.no_data = NoData::find(origin.metadata, samples);
  origin.settings = settings;
  return samples;
}

Bytes write_tiff(const Output& output, Notices& notices) {
  const auto& settings = output.settings<Settings>();
  const bool is_float = output.samples.depth() == CV_32F;
  const cv::Mat marked =
      settings.no_data ? settings.no_data->marked(output.samples) : output.samples;
  const cv::Mat samples = is_float && settings.is_half ? to_half(marked, notices) : marked;
  const auto strip_rows = static_cast<int>(kStripBytes / (samples.cols * samples.elemSize()) + 1);
  Tiff tiff;
  tiff.set(TIFFTAG_IMAGEWIDTH, samples.cols);
  tiff.set(TIFFTAG_IMAGELENGTH, samples.rows);
  tiff.set(TIFFTAG_SAMPLESPERPIXEL, samples.channels());
  tiff.set(TIFFTAG_BITSPERSAMPLE, static_cast<int>(8 * samples.elemSize1()));
  tiff.set(TIFFTAG_SAMPLEFORMAT, is_float ? SAMPLEFORMAT_IEEEFP : SAMPLEFORMAT_UINT);
  tiff.set(TIFFTAG_PHOTOMETRIC, samples.channels() >= 3 ? PHOTOMETRIC_RGB : PHOTOMETRIC_MINISBLACK);
  tiff.set(TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
  tiff.set(TIFFTAG_ROWSPERSTRIP, std::min(strip_rows, samples.rows));
  tiff.set(TIFFTAG_COMPRESSION, settings.compression);
  if (settings.compression != COMPRESSION_NONE && settings.compression != COMPRESSION_PACKBITS) {
    tiff.set(TIFFTAG_PREDICTOR, is_float ? PREDICTOR_FLOATINGPOINT : PREDICTOR_HORIZONTAL);
  }
  if (has_alpha(samples)) {
    tiff.set(TIFFTAG_EXTRASAMPLES, 1, &settings.alpha_kind);
  }
  set_layout_tags(tiff, output);
  cv::Mat strip;  // a copy, since libtiff may apply the predictor in place
  for (int y = 0; y < samples.rows; y += strip_rows) {
    samples.rowRange(y, std::min(y + strip_rows, samples.rows)).copyTo(strip);
    tiff.require(TIFFWriteEncodedStrip(tiff.get(), y / strip_rows, strip.data,
                                       static_cast<tmsize_t>(strip.total() * strip.elemSize())) >=
                 0);
  }
  tiff.require(TIFFFlush(tiff.get()) != 0);
  Notices losses;
  Bytes file = marked_tiff(tiff.content(), output.metadata, output.encoding.operation, losses);
  if (output.origin != nullptr && !losses.empty()) {
    throw std::runtime_error(losses.front());
  }
  notices.insert(notices.end(), losses.begin(), losses.end());
  return file;
}

}  // namespace onepass::tool
