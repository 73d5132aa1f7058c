// Camera raw and DNG, through LibRaw. Every photo is developed alike, to sRGB in the sensor's
// layout, so that a set differs afterwards only as its exposures did.
#include <libraw/libraw.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <exiv2/exiv2.hpp>
#include <numeric>
#include <stdexcept>

#include "tool/files/codec.h"
#include "tool/files/exiv2_lock.h"

// Of the OpenMP library that LibRaw runs on. Its header belongs to one compiler.
extern "C" void omp_set_num_threads(int count);

namespace onepass::tool {
namespace {

// Cameras expose middle grey below where sRGB shows it: by about this much, and by a further
// amount that a DNG states.
constexpr double kLiftStops = 0.75;
constexpr float kUsualBaselineStops = 0.25;
// Light is left as it is up to this share of white.
constexpr double kKnee = 0.5;

void require(int status) {
  if (status == LIBRAW_UNSUFFICIENT_MEMORY) {
    throw std::bad_alloc();
  }
  if (status != LIBRAW_SUCCESS) {
    throw std::runtime_error(std::string("damaged or unsupported raw file: ") +
                             libraw_strerror(status < 0 ? status : LIBRAW_IO_ERROR));
  }
}

class Developer : public LibRaw {
 public:
  explicit Developer(std::string_view file) {
    set_dataerror_handler(nullptr, nullptr);  // its own prints
    callbacks.pre_scalecolors_cb = [](void* self) {
      static_cast<Developer*>(static_cast<LibRaw*>(self))->find_saturation();
    };
    auto& settings = imgdata.params;
    settings.output_bps = 16;
    settings.gamm[0] = settings.gamm[1] = 1;
    settings.no_auto_bright = 1;
    settings.adjust_maximum_thr = 0;
    settings.highlight = 2;  // where one channel has clipped, the others give the detail, unhued
    settings.use_camera_wb = 1;
    require(open_buffer(const_cast<char*>(file.data()), file.size()));
    settings.user_flip = 0;
    // Without a white balance from the camera it would guess one for each photo.
    settings.use_camera_wb = static_cast<int>(imgdata.color.cam_mul[0] > 0);
    // For X-Trans sensors, the default takes three passes.
    settings.user_qual = imgdata.idata.filters == LIBRAW_XTRANS ? 2 : 3;
  }

  // By linear value, once it has developed the photo.
  [[nodiscard]] std::vector<uint16_t> tone_curve() const {
    const std::span balance(imgdata.color.pre_mul, std::min(imgdata.idata.colors, 3));
    const float baseline = imgdata.color.dng_levels.baseline_exposure;
    const double stops = kLiftStops + (std::abs(baseline) < 10 ? baseline : kUsualBaselineStops);
    // What a pixel has in which every channel has clipped.
    const double blown = 65535 * std::reduce(balance.begin(), balance.end(), 0.0) /
                         static_cast<double>(balance.size());
    const double gain =
        std::max(std::exp2(stops) * saturation_ / (65535 * std::ranges::min(balance)), 1 / blown);
    if (!std::isfinite(gain) || !(blown > 0)) {
      require(LIBRAW_DATA_ERROR);
    }
    const double range = (0.995 * blown * gain - kKnee) / (1 - kKnee);
    std::vector<uint16_t> curve(65536);
    for (int value = 0; uint16_t& encoded : curve) {
      double light = gain * value++;
      if (light > kKnee) {
        const double above = std::min((light - kKnee) / (1 - kKnee), range);
        light = kKnee + (1 - kKnee) * above / (1 + above - above / range);
      }
      encoded = cv::saturate_cast<uint16_t>(
          65535 * (light <= 0.0031308 ? 12.92 * light : 1.055 * std::pow(light, 1 / 2.4) - 0.055));
    }
    return curve;
  }

 private:
  // Many sensors clip below their stated maximum, and highlights not known to be clipped turn
  // pink. The tone curve undoes the brightening that a lower maximum brings.
  void find_saturation() {
    auto& levels = imgdata.color;
    const auto& stored = imgdata.rawdata.color;
    const double stated = std::max(levels.maximum, 1U);
    const double linear_limit =
        static_cast<double>(stored.linear_max[0]) - stored.black - stored.cblack[0];
    for (const double limit : {static_cast<double>(levels.data_maximum), linear_limit}) {
      if (limit > 0.7 * stated) {
        saturation_ = std::min(saturation_, limit / stated);
      }
    }
    saturation_ *= 0.98;  // each channel and column clips at a level of its own
    levels.maximum = static_cast<unsigned>(std::ceil(saturation_ * stated));
  }

  double saturation_ = 1;  // as a share of the stated maximum
};

// The first directory of a raw file mostly describes its sensor data or a preview.
bool describes_the_shot(const Exiv2::Exifdatum& tag) {
  if (tag.groupName() == "Image") {
    return is_one_of(tag.tagName(),
                     {"Make", "Model", "Software", "DateTime", "DateTimeOriginal", "Artist",
                      "Copyright", "ImageDescription", "Rating", "LensInfo", "CameraSerialNumber",
                      "ExposureTime", "FNumber", "FocalLength", "ISOSpeedRatings"});
  }
  return is_one_of(tag.groupName(), {"Photo", "GPSInfo"}) &&
         !is_one_of(tag.tagName(), {"MakerNote", "InteroperabilityTag", "ComponentsConfiguration",
                                    "CFAPattern", "PixelXDimension", "PixelYDimension"});
}

// LibRaw leaves a DNG's missing tiles black, and reports nothing.
bool is_cut_short(const Exiv2::ExifData& tags, size_t file_size) {
  for (const auto& starts : tags) {
    const std::string name = starts.tagName();
    if (name != "StripOffsets" && name != "TileOffsets") {
      continue;
    }
    const auto lengths = std::ranges::find_if(tags, [&](const auto& tag) {
      return tag.groupName() == starts.groupName() && tag.tagName().ends_with("ByteCounts");
    });
    for (int i = 0;
         lengths != tags.end() && i < static_cast<int>(std::min(starts.count(), lengths->count()));
         ++i) {
      if (starts.toFloat(i) + lengths->toFloat(i) > static_cast<float>(file_size) * (1 + 1e-6F)) {
        return true;
      }
    }
  }
  return false;
}

bool is_mask_or_depth(const Exiv2::Exifdatum& tag) {
  constexpr int kMaskOrDepth = 4 | 8;
  return tag.tagName() == "NewSubfileType" && tag.count() > 0 &&
         (cv::saturate_cast<int>(tag.toFloat(0)) & kMaskOrDepth) != 0;
}

// Returns all its tags, beside putting those that an output keeps in `metadata`.
Exiv2::ExifData read_tags(std::string_view file, Metadata& metadata, Notices& notices) {
  const Exiv2Lock lock;
#if defined(EXV_ENABLE_BMFF) && !EXIV2_TEST_VERSION(0, 28, 0)
  Exiv2::enableBMFF();  // for CR3
#endif
  try {
    const auto image = Exiv2::ImageFactory::open(bytes_of(file), static_cast<int64_t>(file.size()));
    image->readMetadata();
    for (const auto& tag : image->exifData()) {
      if (describes_the_shot(tag) &&
          metadata.exif.findKey(Exiv2::ExifKey(tag.key())) == metadata.exif.end()) {
        metadata.exif.add(tag);
      }
    }
    metadata.iptc = image->iptcData();
    Exiv2::XmpParser::encode(metadata.xmp, image->xmpData());
    return image->exifData();
  } catch (const std::exception&) {
    notices.emplace_back("of its metadata, only the camera, lens and exposure could be read");
    return {};
  }
}

// LibRaw finds these in the makers' own notes too, which are not carried over.
void add_missing_tags(const libraw_data_t& raw, Metadata& metadata) {
  const auto add = [&](const std::string& group, const std::string& name, const auto& value) {
    if (exif_text(metadata, name).empty()) {
      metadata.exif["Exif." + group + "." + name] = value;
    }
  };
  const auto add_fraction = [&](const std::string& name, float value) {
    if (value > 1e-6 && value < 4000) {
      add("Photo", name, Exiv2::URational(std::lround(value * 1e6), 1000000));
    }
  };
  add("Image", "Make", std::string(raw.idata.make));
  add("Image", "Model", std::string(raw.idata.model));
  if (const std::string lens = raw.lens.Lens[0] != 0 ? raw.lens.Lens : raw.lens.makernotes.Lens;
      !lens.empty()) {
    add("Photo", "LensModel", lens);
  }
  add_fraction("ExposureTime", raw.other.shutter);
  add_fraction("FNumber", raw.other.aperture);
  add_fraction("FocalLength", raw.other.focal_len);
  if (raw.other.iso_speed >= 1) {
    add("Photo", "ISOSpeedRatings",
        cv::saturate_cast<uint16_t>(std::min(raw.other.iso_speed, 1e6F)));
  }
  constexpr auto kOrientationByFlip = std::to_array<uint16_t>({1, 2, 4, 3, 5, 8, 6, 7});
  metadata.exif["Exif.Image.Orientation"] = kOrientationByFlip.at(raw.sizes.flip & 7);
  metadata.exif["Exif.Photo.ColorSpace"] = uint16_t{1};  // sRGB
}

}  // namespace

cv::Mat read_raw(std::string_view file, Extent extent, Origin& origin, Notices& notices) {
  auto raw = std::make_unique<Developer>(file);
  const auto& sizes = raw->imgdata.sizes;
  checked_size(sizes.raw_width, sizes.raw_height);
  const Exiv2::ExifData tags = read_tags(file, origin.metadata, notices);
  if (std::ranges::any_of(tags, is_mask_or_depth)) {
    origin.unportable.insert("masks or depth map");
  }
  add_missing_tags(raw->imgdata, origin.metadata);
  // Some sensors have oblong or diagonal pixels. Asking for the size leaves it unable to develop.
  require(raw->adjust_sizes_info_only());
  origin.size = checked_size(sizes.iwidth, sizes.iheight);
  if (raw->imgdata.idata.dng_version != 0 && is_cut_short(tags, file.size())) {
    throw std::runtime_error("damaged raw file: it is cut short");
  }
  if (extent == Extent::kHeader) {
    return {};
  }

  raw = std::make_unique<Developer>(file);
  if (raw->imgdata.idata.raw_count > 1) {
    notices.emplace_back("only the first of its raw pictures was developed");
  }
  omp_set_num_threads(1);  // the tool has a thread for each photo
  require(raw->unpack());
  require(raw->error_count() == 0 ? raw->dcraw_process() : LIBRAW_DATA_ERROR);
  int width = 0;
  int height = 0;
  int channels = 0;
  int bits = 0;
  raw->get_mem_image_format(&width, &height, &channels, &bits);
  require(channels == 1 || channels == 3 ? LIBRAW_SUCCESS : LIBRAW_FILE_UNSUPPORTED);
  origin.size = checked_size(width, height);
  cv::Mat samples(origin.size, CV_16UC(channels));
  require(raw->copy_mem_image(samples.data, static_cast<int>(samples.step), 0));
  const std::vector<uint16_t> curve = raw->tone_curve();
  for (uint16_t& value : std::span(samples.ptr<uint16_t>(), samples.total() * channels)) {
    value = curve[value];
  }
  return samples;
}

}  // namespace onepass::tool
