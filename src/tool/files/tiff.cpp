// Through libtiff: OpenCV applies the orientation, mixes up planes and forgets the kind of alpha.
#include <algorithm>
#include <bit>
#include <optional>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/libtiff.h"
#include "tool/files/no_data.h"
#include "tool/files/previews.h"

namespace onepass::tool {
namespace {

constexpr size_t kStripBytes = size_t{1} << 18;
constexpr int kMostChannels = 8;

struct Settings {
  uint16_t compression = COMPRESSION_ADOBE_DEFLATE;
  // Of each sample after the colours: alpha, or a band such as infrared.
  std::vector<uint16_t> extra_kinds;
  std::map<int, cv::Mat> bands;      // those that are not the alpha, by their place in a pixel
  bool calls_colours_bands = false;  // as GDAL does unless they have 8 bits
  bool is_half = false;
  std::optional<NoData> no_data;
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

// Leaves the colours and the first alpha.
cv::Mat without_bands(const cv::Mat& stored, int colours, Settings& settings) {
  std::vector<uint16_t>& kinds = settings.extra_kinds;
  kinds.insert(kinds.begin(), stored.channels(), EXTRASAMPLE_UNSPECIFIED);
  kinds.erase(kinds.begin(), kinds.end() - (stored.channels() - colours));
  if (kinds.empty() || (kinds.size() == 1 && kinds[0] != EXTRASAMPLE_UNSPECIFIED)) {
    return stored;
  }
  std::vector<cv::Mat> planes;
  cv::split(stored, planes);
  std::vector<cv::Mat> picture(planes.begin(), planes.begin() + colours);
  for (int place = colours; place < stored.channels(); ++place) {
    if (kinds[place - colours] != EXTRASAMPLE_UNSPECIFIED && std::ssize(picture) == colours) {
      picture.push_back(planes[place]);
    } else {
      settings.bands[place] = planes[place];
    }
  }
  cv::Mat samples;
  cv::merge(picture, samples);
  return samples;
}

cv::Mat with_bands(const cv::Mat& samples, const Settings& settings) {
  if (settings.bands.empty()) {
    return samples;
  }
  std::vector<cv::Mat> planes;
  cv::split(samples, planes);
  for (const auto& [place, band] : settings.bands) {
    if (CV_ELEM_SIZE1(band.depth()) > CV_ELEM_SIZE1(samples.depth()) ||
        (band.depth() == CV_16F) != (samples.depth() == CV_16F)) {
      throw std::runtime_error("an output of this depth would lose its further bands");
    }
    band.convertTo(*planes.emplace(planes.begin() + place), samples.depth());
  }
  cv::Mat stored;
  cv::merge(planes, stored);
  return stored;
}

cv::Mat read_samples(const Tiff& tiff, Origin& origin, Settings& settings, Notices& notices) {
  const int depth = depth_of(tiff);
  const int bits = tiff.field(TIFFTAG_BITSPERSAMPLE);
  const int channels = tiff.field(TIFFTAG_SAMPLESPERPIXEL);
  const int model = tiff.field<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK);
  const bool is_grey = model == PHOTOMETRIC_MINISBLACK || model == PHOTOMETRIC_MINISWHITE;
  settings.calls_colours_bands = model == PHOTOMETRIC_MINISBLACK && channels >= 3;
  const int colours = is_grey && !settings.calls_colours_bands ? 1 : 3;
  // With more bands and no colour model, nothing tells which of them are colours.
  const int most = model == PHOTOMETRIC_RGB ? kMostChannels : 4;
  if ((model == PHOTOMETRIC_MINISBLACK || model == PHOTOMETRIC_RGB) && bits >= 8 &&
      channels >= colours && channels <= most) {
    return without_bands(read_as_stored(tiff, origin.size, depth, channels), colours, settings);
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

// Some writers put each picture's own largest value in the tag, so only a whole number of bits
// counts.
std::optional<int> white_of(const Tiff& tiff, const Metadata& metadata) {
  if (tiff.field(TIFFTAG_BITSPERSAMPLE) != 16 ||
      tiff.field(TIFFTAG_SAMPLEFORMAT) == SAMPLEFORMAT_IEEEFP) {
    return 65535;
  }
  uint16_t most = 0;
  TIFFGetField(tiff.get(), TIFFTAG_MAXSAMPLEVALUE, &most);
  if (most >= 1023 && std::has_single_bit(most + 1U)) {
    return most;
  }
  return metadata.profile.empty() ? std::nullopt : std::optional(65535);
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
    settings.extra_kinds.assign(kinds, kinds + count);
  }
  settings.is_half = depth_of(tiff) == CV_16F;
  return settings;
}

void set_meanings(Tiff& tiff, const Output& output, int channels) {
  const auto& settings = output.settings<Settings>();
  const bool is_rgb = output.samples.channels() >= 3 && !settings.calls_colours_bands;
  tiff.set(TIFFTAG_PHOTOMETRIC, is_rgb ? PHOTOMETRIC_RGB : PHOTOMETRIC_MINISBLACK);
  std::vector<uint16_t> kinds = settings.extra_kinds;
  kinds.insert(kinds.begin(), settings.calls_colours_bands ? 2 : 0, EXTRASAMPLE_UNSPECIFIED);
  kinds.resize(channels - (is_rgb ? 3 : 1), EXTRASAMPLE_UNASSALPHA);
  if (!kinds.empty()) {
    tiff.set(TIFFTAG_EXTRASAMPLES, static_cast<int>(kinds.size()), kinds.data());
  }
  if (output.samples.depth() == CV_16U) {
    tiff.set(TIFFTAG_MAXSAMPLEVALUE, output.white);
  }
}

Metadata with_new_thumbnail(Metadata metadata, const cv::Mat& samples) {
  const auto tag = metadata.exif.findKey(Exiv2::ExifKey("Exif.Image.ImageResources"));
  if (tag != metadata.exif.end()) {
    Bytes resources(tag->size());
    tag->copy(resources.data(), Exiv2::bigEndian);
    renew_photoshop_thumbnail({reinterpret_cast<char*>(resources.data()), resources.size()},
                              samples);
    const Exiv2::DataValue value(resources.data(), std::ssize(resources), Exiv2::bigEndian,
                                 tag->typeId());
    tag->setValue(&value);
  }
  return metadata;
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
  origin.white = white_of(tiff, origin.metadata);
  if (extent == Extent::kHeader) {
    return {};
  }
  cv::Mat samples = read_samples(tiff, origin, settings, notices);
  if (!settings.bands.empty()) {
    origin.unportable.insert("further bands, such as infrared");
  }
  if (settings.is_half) {
    samples.convertTo(samples, CV_32F);
  }
  const auto alpha_kind = std::ranges::find_if(
      settings.extra_kinds, [](uint16_t kind) { return kind != EXTRASAMPLE_UNSPECIFIED; });
  origin.is_premultiplied = has_alpha(samples) && *alpha_kind == EXTRASAMPLE_ASSOCALPHA;
  settings.no_data = NoData::find(origin.metadata, samples);
  origin.settings = settings;
  return samples;
}

Bytes write_tiff(const Output& output, Notices& notices) {
  const auto& settings = output.settings<Settings>();
  const bool is_float = output.samples.depth() == CV_32F;
  const cv::Mat marked =
      settings.no_data ? settings.no_data->marked(output.samples) : output.samples;
  const cv::Mat samples =
      with_bands(is_float && settings.is_half ? to_half(marked, notices) : marked, settings);
  const auto strip_rows = static_cast<int>(kStripBytes / (samples.cols * samples.elemSize()) + 1);
  Tiff tiff;
  tiff.set(TIFFTAG_IMAGEWIDTH, samples.cols);
  tiff.set(TIFFTAG_IMAGELENGTH, samples.rows);
  tiff.set(TIFFTAG_SAMPLESPERPIXEL, samples.channels());
  tiff.set(TIFFTAG_BITSPERSAMPLE, static_cast<int>(8 * samples.elemSize1()));
  tiff.set(TIFFTAG_SAMPLEFORMAT, is_float ? SAMPLEFORMAT_IEEEFP : SAMPLEFORMAT_UINT);
  set_meanings(tiff, output, samples.channels());
  tiff.set(TIFFTAG_PLANARCONFIG, PLANARCONFIG_CONTIG);
  tiff.set(TIFFTAG_ROWSPERSTRIP, std::min(strip_rows, samples.rows));
  tiff.set(TIFFTAG_COMPRESSION, settings.compression);
  if (settings.compression != COMPRESSION_NONE && settings.compression != COMPRESSION_PACKBITS) {
    tiff.set(TIFFTAG_PREDICTOR, is_float ? PREDICTOR_FLOATINGPOINT : PREDICTOR_HORIZONTAL);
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
  Bytes file = marked_tiff(tiff.content(), with_new_thumbnail(output.metadata, output.samples),
                           output.encoding.operation, losses);
  if (output.origin != nullptr && !losses.empty()) {
    throw std::runtime_error(losses.front());
  }
  notices.insert(notices.end(), losses.begin(), losses.end());
  return file;
}

}  // namespace onepass::tool
