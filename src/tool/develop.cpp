#include "tool/develop.h"

#include <algorithm>
#include <cmath>
#include <opencv2/imgproc.hpp>
#include <utility>

#include "onepass/isp/recast.h"
#include "tool/context.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

using calibration::Look;

Look suited_to(const cv::Mat& pixels, Look look) {
  if (pixels.channels() == 1) {
    look.frame.color = {};
  }
  return look;
}

template <typename Change>
void change_as_rgb(cv::Mat& pixels, const Change& change) {
  const bool is_grey = pixels.channels() == 1;
  if (is_grey) {
    cv::cvtColor(pixels, pixels, cv::COLOR_GRAY2RGB);
  }
  change(pixels);
  if (is_grey) {
    cv::extractChannel(pixels, pixels, 1);
  }
}

void convert(cv::Mat& pixels, int depth) {
  if (pixels.depth() != depth) {
    pixels.convertTo(pixels, depth, full_scale(depth) / full_scale(pixels.depth()));
  }
}

isp::Matrix rows_of(const cv::Matx33f& matrix) {
  const auto row = [&](int at) {
    return isp::Rgb<float>{matrix(at, 0), matrix(at, 1), matrix(at, 2)};
  };
  return {row(0), row(1), row(2)};
}

bool needs_primaries(const cv::Mat& pixels, const ColorSpace& space) {
  return pixels.channels() == 3 && !space.has_srgb_primaries();
}

// These two work on linear light in CV_32F.
void to_srgb_primaries(cv::Mat& pixels, const ColorSpace& space) {
  if (needs_primaries(pixels, space)) {
    cv::transform(pixels, pixels, space.to_srgb());
  }
}

void from_srgb_primaries(cv::Mat& pixels, const ColorSpace& space) {
  if (needs_primaries(pixels, space)) {
    cv::transform(pixels, pixels, space.from_srgb());
  }
}

isp::PhotoTraits traits_of(const cv::Mat& pixels, const Reading& reading, const Look& own) {
  isp::PhotoTraits traits{.black = reading.black.level, .ceiling = reading.ceiling};
  if (needs_primaries(pixels, *reading.space)) {
    traits.to_shared = rows_of(reading.space->to_srgb());
    traits.from_shared = rows_of(reading.space->from_srgb());
  }
  // Nothing was measured past the rim, where a polynomial soon falls to 0. The half allows for a
  // vignetting that is off centre.
  if (const auto& rim = reading.black.rim) {
    const isp::Falloff lens = isp::channel_constants(own.tables(), 0, 1).falloff;
    const float share = isp::VignettingStage<float>(lens, *rim).factor;
    traits.least_share = std::max(traits.least_share, share / 2);
  }
  return traits;
}

// Bytes are the file's. Other depths are the model's values.
void recast(cv::Mat& pixels, const Reading& reading, const Look& from, const Look& to,
            bool has_limits) {
  const isp::RecastConstants constants(suited_to(pixels, from).tables(),
                                       suited_to(pixels, to).tables(), has_limits,
                                       traits_of(pixels, reading, from));
  change_as_rgb(pixels, [&](cv::Mat& rgb) {
    CV_Assert(rgb.isContinuous());
    Borrowed borrowed;
    const auto run = [&]<typename T>(T* data, const isp::ByteLevels* levels) {
      isp::recast(borrowed.context(), constants, isp::Raster<T>{data, rgb.cols, rgb.rows, levels});
    };
    if (rgb.depth() == CV_8U) {
      const isp::ByteLevels levels = reading.space->byte_levels();
      run(rgb.ptr<uint8_t>(), &levels);
    } else if (rgb.depth() == CV_16U) {
      run(rgb.ptr<uint16_t>(), nullptr);
    } else {
      run(rgb.ptr<float>(), nullptr);
    }
  });
}

// The camera model with its response working in `space`, so that it clips only to that gamut.
// `radiance` has sRGB's primaries, and is used up.
cv::Mat wide_photo_of(cv::Mat& radiance, Look look, const ColorSpace& space) {
  const isp::SensorMapping to_sensor(radiance.cols, radiance.rows);
  const isp::FrameConstants frame = isp::frame_constants(look.tables(), 0);
  isp::Rgb<isp::Falloff> lens{};
  for (int c = 0; c < 3; ++c) {
    lens[c] = isp::channel_constants(look.tables(), 0, c).falloff;
  }
  radiance.forEach<cv::Vec3f>([&](cv::Vec3f& pixel, const int* place) {
    const auto position =
        to_sensor(static_cast<float>(place[1]) + 0.5F, static_cast<float>(place[0]) + 0.5F);
    isp::Rgb<float> lit{};
    for (int c = 0; c < 3; ++c) {
      lit[c] = pixel[c] * isp::VignettingStage<float>(lens[c], position).factor;
    }
    const auto [red, green, blue] = isp::mixed_by(frame, lit);
    pixel = cv::Vec3f(red, green, blue) *
            isp::scale_of(lit[0] + lit[1] + lit[2], red + green + blue, frame.gain, 1.0F);
  });
  from_srgb_primaries(radiance, space);
  look.frame = {};
  look.camera.vignetting = {};
  return photo_of(radiance, look);
}

// Whether the camera model's values for this look are linear light, as floats in files are. It
// gives what the calibration's own photos hold, which a name tells for every format but TIFF.
bool gives_linear_light(const Look& look) {
  const auto format = format_of_name(look.frame.name);
  return format == Format::kExr ||
         (format == Format::kTiff && look.camera.crf == calibration::linear_look().camera.crf);
}

bool needs_srgb_conversion(const Look& look, int depth) {
  return gives_linear_light(look) != (depth == CV_32F);
}

// The curve that viewers put on floats. It works on CV_32F values.
void convert_srgb(cv::Mat& pixels, bool to_linear) {
  pixels.reshape(1).forEach<float>([&](float& value, const int* /*place*/) {
    value = to_linear ? srgb_decoded(value) : srgb_encoded(value);
  });
}

// Between a file's values, scaled to CV_32F, and the model's. `depth` is the file's.
void to_model_values(cv::Mat& pixels, const Look& look, const Reading& reading, int depth) {
  if (depth != CV_32F) {
    reading.space->to_model(pixels);
  }
  if (reading.is_srgb_converted && needs_srgb_conversion(look, depth)) {
    convert_srgb(pixels, gives_linear_light(look));
  }
}

void from_model_values(cv::Mat& pixels, const Look& look, const Reading& reading, int depth) {
  if (reading.is_srgb_converted && needs_srgb_conversion(look, depth)) {
    convert_srgb(pixels, !gives_linear_light(look));
  }
  if (depth != CV_32F) {
    reading.space->from_model(pixels);
  }
}

void notice_narrower_alpha(Photo& photo, int depth) {
  if (!photo.alpha.empty() && photo.alpha.depth() == CV_32F && depth != CV_32F) {
    photo.notices.emplace_back("its floating-point alpha became 16-bit");
  }
}

void notice_radiance_in_words(Photo& photo, const ColorSpace& space) {
  const double rounding = 0.5 / full_scale(CV_16U);
  cv::Mat fits;
  cv::inRange(photo.pixels, cv::Scalar::all(-rounding), cv::Scalar::all(1 + rounding), fits);
  if (const int clipped = fits.size().area() - cv::countNonZero(fits); clipped > 0) {
    photo.notices.push_back("radiance outside 0 to 1 was clipped in " + counted(clipped, "pixel") +
                            "; --format exr keeps it");
  }
  if (needs_primaries(photo.pixels, space)) {
    photo.notices.emplace_back(
        "its radiance keeps the primaries of its colour profile; --format exr gives sRGB's");
  }
}

}  // namespace

cv::Mat photo_of(const cv::Mat& radiance, const Look& look) {
  CV_Assert(radiance.type() == CV_32FC3 && radiance.isContinuous());
  const int64_t width = radiance.cols;
  const isp::RowChoice only_row{.rows = 1, .shared = 0};
  const isp::ApplyInputs inputs{
      .rgb = {{radiance.data}, {1, radiance.rows, width, 3}, {0, 3 * width, 3, 1}},
      .pixel_coords = {},
      .sensor_width = width,
      .sensor_height = radiance.rows,
      .tables = look.tables(),
      .camera = only_row,
      .frame = only_row};
  cv::Mat photo(radiance.size(), CV_32FC3);
  Borrowed borrowed;
  isp::apply_forward(borrowed.context(), inputs, photo.data);
  return photo;
}

void correct(cv::Mat& pixels, const Reading& reading, const Look& own, const Look& wanted) {
  const int depth = pixels.depth();
  if (reading.is_srgb_converted && needs_srgb_conversion(own, depth)) {
    convert(pixels, CV_32F);
    to_model_values(pixels, own, reading, depth);
    recast(pixels, reading, own, wanted, !gives_linear_light(own));
    from_model_values(pixels, own, reading, depth);
    convert(pixels, depth);
  } else if (depth == CV_16U) {
    reading.space->to_model(pixels);
    recast(pixels, reading, own, wanted, true);
    reading.space->from_model(pixels);
  } else {
    recast(pixels, reading, own, wanted, depth == CV_8U);
  }
}

void apply(Photo& photo, const Look& look, bool is_color_managed, int depth) {
  notice_narrower_alpha(photo, depth);
  cv::Mat& pixels = photo.pixels;
  photo.is_srgb_converted = needs_srgb_conversion(look, depth);
  const Reading reading{ColorSpace::of(is_color_managed ? recorded_profile_of(photo) : ""),
                        {},
                        photo.is_srgb_converted};
  const ColorSpace& space = *reading.space;
  const Look suited = suited_to(pixels, look);
  const bool is_wide = needs_primaries(pixels, space);
  if (pixels.depth() != CV_32F) {
    convert(pixels, CV_32F);
    to_srgb_primaries(pixels, space);
  }
  change_as_rgb(pixels, [&](cv::Mat& rgb) {
    rgb = is_wide ? wide_photo_of(rgb, suited, space) : photo_of(rgb, suited);
  });
  from_model_values(pixels, look, reading, depth);
  if (depth == CV_32F) {
    to_srgb_primaries(pixels, space);
  }
  convert(pixels, depth);
}

void undo(Photo& photo, const Look& look, bool is_color_managed, int depth) {
  notice_narrower_alpha(photo, depth);
  cv::Mat& pixels = photo.pixels;
  const int stored_depth = pixels.depth();
  // Floats from `apply` have sRGB's primaries, and their photo's profile is still set aside.
  const bool is_set_aside = stored_depth == CV_32F && profile_of(photo).empty();
  const std::string profile(is_set_aside ? recorded_profile_of(photo) : profile_of(photo));
  const Reading reading{ColorSpace::of(is_color_managed ? profile : ""),
                        {},
                        std::exchange(photo.is_srgb_converted, false)};
  const ColorSpace& space = *reading.space;
  convert(pixels, CV_32F);
  if (is_set_aside) {
    from_srgb_primaries(pixels, space);
  }
  to_model_values(pixels, look, reading, stored_depth);
  recast(pixels, reading, look, calibration::linear_look(), false);
  if (depth == CV_32F) {
    to_srgb_primaries(pixels, space);
  } else {
    notice_radiance_in_words(photo, space);
  }
  if (!space.problem().empty()) {
    photo.notices.push_back(space.problem());
  }
  convert(pixels, depth);
}

}  // namespace onepass::tool
