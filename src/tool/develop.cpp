#include "tool/develop.h"

#include <cmath>
#include <opencv2/imgproc.hpp>

#include "onepass/isp/recast.h"
#include "tool/context.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

using calibration::Look;

Look suited_to(const Photo& photo, Look look) {
  if (photo.pixels.channels() == 1) {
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

void recast(Photo& photo, const Look& from, const Look& to, bool keeps_white) {
  const isp::RecastConstants constants(suited_to(photo, from).tables(),
                                       suited_to(photo, to).tables(), keeps_white);
  change_as_rgb(photo.pixels, [&](cv::Mat& rgb) {
    CV_Assert(rgb.isContinuous());
    Borrowed borrowed;
    const auto run = [&]<typename T>(T* data) {
      isp::recast(borrowed.context(), constants, isp::Raster<T>{data, rgb.cols, rgb.rows});
    };
    if (rgb.depth() == CV_8U) {
      run(rgb.ptr<uint8_t>());
    } else if (rgb.depth() == CV_16U) {
      run(rgb.ptr<uint16_t>());
    } else {
      run(rgb.ptr<float>());
    }
  });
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
    if (to_linear) {
      value = value <= 0.04045F ? value / 12.92F : std::pow((value + 0.055F) / 1.055F, 2.4F);
    } else {
      value = value <= 0.0031308F ? value * 12.92F : 1.055F * std::pow(value, 1 / 2.4F) - 0.055F;
    }
  });
}

// From a file's values to the model's, as CV_32F, and back.
void to_model_values(cv::Mat& pixels, const Look& look, bool is_converted) {
  convert(pixels, CV_32F);
  if (is_converted) {
    convert_srgb(pixels, gives_linear_light(look));
  }
}

void from_model_values(cv::Mat& pixels, const Look& look, bool is_converted, int depth) {
  if (is_converted) {
    convert_srgb(pixels, !gives_linear_light(look));
  }
  convert(pixels, depth);
}

bool was_converted(const Photo& photo, const Look& look) {
  return photo.is_srgb_converted && needs_srgb_conversion(look, photo.pixels.depth());
}

void notice_narrower_alpha(Photo& photo, int depth) {
  if (!photo.alpha.empty() && photo.alpha.depth() == CV_32F && depth != CV_32F) {
    photo.notices.emplace_back("its floating-point alpha became 16-bit");
  }
}

// From a sample, since counting every pixel would take a good part of the time to correct it.
double percent_clipped(const cv::Mat& pixels) {
  cv::Mat sample;
  cv::resize(pixels, sample, {128, 128}, 0, 0, cv::INTER_NEAREST);
  cv::Mat unclipped;
  cv::inRange(sample, cv::Scalar::all(0), cv::Scalar::all(full_scale(pixels.depth()) - 1),
              unclipped);
  return 100 - 100.0 * cv::countNonZero(unclipped) / sample.size().area();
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

bool is_left_alone(const Photo& photo, const Look& own, const Look& wanted) {
  const auto stays = [&](const cv::Mat& pixels) {
    Photo trial;
    trial.pixels = pixels.clone();
    recast(trial, own, wanted, true);
    return cv::norm(trial.pixels, pixels, cv::NORM_INF) <= 1;
  };
  if (photo.pixels.depth() != CV_8U) {
    return false;
  }
  // A sample rules out nearly every photo, at no cost.
  constexpr int kStride = 32;
  cv::Mat sample;
  cv::resize(photo.pixels, sample, photo.pixels.size() / kStride + cv::Size(1, 1), 0, 0,
             cv::INTER_NEAREST);
  return stays(sample) && stays(photo.pixels);
}

void correct(Photo& photo, const Look& own, const Look& wanted) {
  constexpr float kNoisyStops = 4;
  if (was_converted(photo, own)) {
    const int depth = photo.pixels.depth();
    to_model_values(photo.pixels, own, true);
    recast(photo, own, wanted, !gives_linear_light(own));
    from_model_values(photo.pixels, own, true, depth);
    return;
  }
  if (photo.pixels.depth() == CV_32F) {
    recast(photo, own, wanted, false);
    return;
  }
  const double before = percent_clipped(photo.pixels);
  recast(photo, own, wanted, true);
  if (const double more = percent_clipped(photo.pixels) - before; more >= 1) {
    photo.notices.push_back("brightening clipped about " + std::to_string(std::lround(more)) +
                            "% of its pixels; a darker --reference keeps more");
  }
  if (const float stops = wanted.frame.exposure - own.frame.exposure; stops > kNoisyStops) {
    photo.notices.push_back("it was brightened by " + counted(std::lround(stops), "stop") +
                            ", so its noise will show");
  }
}

void apply(Photo& photo, const Look& look, int depth) {
  notice_narrower_alpha(photo, depth);
  const Look suited = suited_to(photo, look);
  convert(photo.pixels, CV_32F);
  change_as_rgb(photo.pixels, [&](cv::Mat& rgb) { rgb = photo_of(rgb, suited); });
  photo.is_srgb_converted = needs_srgb_conversion(look, depth);
  from_model_values(photo.pixels, look, photo.is_srgb_converted, depth);
}

void undo(Photo& photo, const Look& look, int depth) {
  notice_narrower_alpha(photo, depth);
  to_model_values(photo.pixels, look, was_converted(photo, look));
  photo.is_srgb_converted = false;
  recast(photo, look, calibration::linear_look(), false);
  if (depth != CV_32F) {
    const double rounding = 0.5 / full_scale(depth);
    cv::Mat fits;
    cv::inRange(photo.pixels, cv::Scalar::all(-rounding), cv::Scalar::all(1 + rounding), fits);
    if (const int clipped = fits.size().area() - cv::countNonZero(fits); clipped > 0) {
      photo.notices.push_back("radiance outside 0 to 1 was clipped in " +
                              counted(clipped, "pixel") + "; --format exr keeps it");
    }
  }
  convert(photo.pixels, depth);
}

}  // namespace onepass::tool
