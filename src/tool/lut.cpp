#include "tool/lut.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <sstream>
#include <utility>

#include "onepass/isp/pixel_math.h"
#include "tool/develop.h"
#include "tool/files/bytes.h"

namespace onepass::tool {
namespace {

constexpr float kPurest = 0.125F;  // a weakest channel over its strongest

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

// Of the radiance that the table's last entries stand for, where it is more than 1. Resolve's
// format has no DOMAIN_MAX, so the vignetting image divides by it.
float top_radiance(calibration::Look look) {
  look.camera.vignetting = {};
  const float white = radiance_of_white(look);
  return white > 1.001F ? white : 1;
}

// At the points that are `along` the diagonal of each cell, whose true colours are `inner`.
//
// A change of colour takes the purest colours out of gamut. Their weakest channel then drops to 0
// with an infinite slope, which no table follows, so those are left out.
double largest_error(const Colors& entries, const Colors& inner, float along) {
  const int cells = inner.cols;
  const float rest = 1 - along;
  const std::array weights{rest * rest * rest, rest * rest * along, rest * along * along,
                           along * along * along};
  double largest = 0;
  for (int row = 0; row < inner.rows; ++row) {
    for (int red = 0; red < cells; ++red) {
      cv::Vec3f sum;
      for (int corner = 0; corner < 8; ++corner) {
        const int green = row % cells + corner / 2 % 2;
        const int blue = row / cells + corner / 4;
        const int far_sides = std::popcount(static_cast<unsigned>(corner));
        sum += weights[far_sides] * entries(blue * entries.cols + green, red + corner % 2);
      }
      const cv::Vec3f& exact = inner(row, red);
      if (std::ranges::min(exact.val) >= kPurest * std::ranges::max(exact.val)) {
        largest = std::max(largest, cv::norm(sum - exact, cv::NORM_INF));
      }
    }
  }
  return largest;
}

struct Table {
  Colors entries;
  double error;
};

Table table_of(const calibration::Look& look, int size, float gamma) {
  const float step = std::pow(top_radiance(look), 1 / gamma) / static_cast<float>(size - 1);
  Table table{lattice(look, size, 0, step, gamma), 0};
  // The corner at white may lie anywhere in a cell, and the error is largest there.
  for (const float along : {0.2F, 0.5F, 0.8F}) {
    const Colors inner = lattice(look, size - 1, along * step, step, gamma);
    table.error = std::max(table.error, largest_error(table.entries, inner, along));
  }
  return table;
}

}  // namespace

Cube cube_of(calibration::Look look, const std::string& title, std::optional<int> size,
             float gamma) {
  constexpr size_t kLongestTitle = 200;  // readers need take no line over 250 bytes
  look.camera.vignetting = {};
  Table table = table_of(look, size.value_or(65), gamma);
  if (!size && table.error > kVisibleLutError) {
    table = table_of(look, 129, gamma);
  }

  // Comments and a size are all that Adobe's format and Resolve's have in common.
  std::ostringstream text;
  text << "# " << printable(title).substr(0, kLongestTitle) << "\n"
       << kCubeComment << ", to the power 1/" << gamma << "\n"
       << "LUT_3D_SIZE " << table.entries.cols << "\n"
       << std::fixed << std::setprecision(6);
  for (const cv::Vec3f& entry : table.entries) {
    text << entry[0] << " " << entry[1] << " " << entry[2] << "\n";
  }
  return {text.str(), table.error};
}

Photo vignetting_of(const calibration::Look& look, cv::Size size, float gamma) {
  const isp::SensorMapping to_sensor(size.width, size.height);
  const float top = top_radiance(look);
  cv::Mat_<cv::Vec3w> image(size);
  for (int c = 0; c < 3; ++c) {
    const isp::ChannelConstants lens = isp::channel_constants(look.tables(), 0, c);
    image.forEach([&](cv::Vec3w& pixel, const int* place) {
      const auto position =
          to_sensor(static_cast<float>(place[1]) + 0.5F, static_cast<float>(place[0]) + 0.5F);
      const float share = isp::VignettingStage<float>(lens.falloff, position).factor;
      pixel[c] = cv::saturate_cast<uint16_t>(full_scale(CV_16U) * std::pow(share / top, 1 / gamma));
    });
  }
  Photo photo;
  photo.pixels = std::move(image);
  return photo;
}

}  // namespace onepass::tool
