#include "tool/lut.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

#include "onepass/isp/pixel_math.h"
#include "tool/develop.h"
#include "tool/files/bytes.h"

namespace onepass::tool {
namespace {

using Colors = cv::Mat_<cv::Vec3f>;

// The photo's colours on a lattice of `size` inputs a side. Red runs along the rows.
Colors lattice(const calibration::Look& look, int size, float first, float step, float gamma) {
  const auto light = [&](int index) {
    return std::pow(first + step * static_cast<float>(index), gamma);
  };
  Colors radiance(size * size, size);
  for (int row = 0; row < radiance.rows; ++row) {
    for (int red = 0; red < size; ++red) {
      radiance(row, red) = {light(red), light(row % size), light(row / size)};
    }
  }
  return photo_of(radiance, look);
}

// The grey at which the last channel clips, unless the colour is so strong that one hardly
// responds.
float radiance_of_white(calibration::Look look) {
  constexpr float kGrey = 0.25F;
  const float exposure = std::exchange(look.frame.exposure, 0);
  look.camera.crf = calibration::linear_look().camera.crf;
  const cv::Vec3f light = lattice(look, 1, kGrey, 0, 1)(0, 0);
  return std::exp2(-exposure) * kGrey / std::max(kGrey / 4, std::ranges::min(light.val));
}

double largest_error(const Colors& entries, const Colors& centres) {
  const int cells = centres.cols;
  double largest = 0;
  for (int row = 0; row < centres.rows; ++row) {
    for (int red = 0; red < cells; ++red) {
      cv::Vec3f sum;
      for (int corner = 0; corner < 8; ++corner) {
        const int green = row % cells + corner / 2 % 2;
        const int blue = row / cells + corner / 4;
        sum += entries(blue * entries.cols + green, red + corner % 2);
      }
      largest = std::max(largest, cv::norm(sum / 8 - centres(row, red), cv::NORM_INF));
    }
  }
  return largest;
}

}  // namespace

Cube cube_of(calibration::Look look, const std::string& title, int size, float gamma) {
  constexpr size_t kLongestTitle = 200;  // readers need take no line over 250 bytes
  look.camera.vignetting = {};
  const float white = radiance_of_white(look);
  const float top = white > 1.001F ? std::pow(white, 1 / gamma) : 1;
  const float step = top / static_cast<float>(size - 1);
  const Colors entries = lattice(look, size, 0, step, gamma);

  std::string plain_title = printable(title).substr(0, kLongestTitle);
  std::ranges::replace(plain_title, '"', '\'');
  std::ostringstream text;
  text << "TITLE \"" << plain_title << "\"\n"
       << kCubeComment << ", to the power 1/" << gamma << "\n"
       << "LUT_3D_SIZE " << size << "\n"
       << std::fixed << std::setprecision(6);
  if (top > 1) {
    text << "DOMAIN_MIN 0 0 0\nDOMAIN_MAX " << top << " " << top << " " << top << "\n";
  }
  for (const cv::Vec3f& entry : entries) {
    text << entry[0] << " " << entry[1] << " " << entry[2] << "\n";
  }
  return {text.str(), largest_error(entries, lattice(look, size - 1, step / 2, step, gamma))};
}

Photo vignetting_of(const calibration::Look& look, cv::Size size, float gamma) {
  const isp::SensorMapping to_sensor(size.width, size.height);
  cv::Mat_<cv::Vec3w> image(size);
  for (int c = 0; c < 3; ++c) {
    const isp::ChannelConstants lens = isp::channel_constants(look.tables(), 0, c);
    image.forEach([&](cv::Vec3w& pixel, const int* place) {
      const auto position =
          to_sensor(static_cast<float>(place[1]) + 0.5F, static_cast<float>(place[0]) + 0.5F);
      const float share = isp::VignettingStage<float>(lens.falloff, position).factor;
      pixel[c] = cv::saturate_cast<uint16_t>(full_scale(CV_16U) * std::pow(share, 1 / gamma));
    });
  }
  Photo photo;
  photo.pixels = std::move(image);
  return photo;
}

}  // namespace onepass::tool
