#include <Eigen/Core>
#include <cmath>

#include "onepass/calibration/fit/fit.h"
#include "onepass/calibration/look.h"
#include "onepass/isp/inverse_math.h"

namespace onepass::calibration {
namespace {

using Color = isp::Rgb<float>;

// One photo's camera model, in both directions.
class Rendering {
 public:
  Rendering(const Look& look, bool is_linear)
      : mix_(isp::frame_constants(look.tables(), 0)),
        unmix_(isp::ToRadiance::of_frame(look.tables(), 0)),
        is_linear_(is_linear) {
    for (int c = 0; c < 3; ++c) {
      channels_[c] = isp::channel_constants(look.tables(), 0, c);
    }
  }

  [[nodiscard]] Color radiance_behind(const Observation& seen) const {
    Color light = seen.color;
    for (int c = 0; c < 3 && !is_linear_; ++c) {
      light[c] = isp::InverseResponse<float>(channels_[c].curve, light[c]).output();
    }
    light = isp::InverseColour<float>(unmix_, light).output();
    for (int c = 0; c < 3; ++c) {
      light[c] /= gain_at(seen, c);
    }
    return light;
  }

  [[nodiscard]] Color color_at(const Observation& seen, Color radiance) const {
    for (int c = 0; c < 3; ++c) {
      radiance[c] *= gain_at(seen, c);
    }
    Color color = isp::ColourStage<float>(mix_, radiance).output();
    for (int c = 0; c < 3 && !is_linear_; ++c) {
      color[c] = isp::ResponseStage<float>(channels_[c].curve, color[c]).output();
    }
    return color;
  }

 private:
  [[nodiscard]] float gain_at(const Observation& seen, int channel) const {
    constexpr float kLeastShare = 1.0F / 256;
    const isp::VignettingStage<float> vignetting(channels_[channel].falloff, seen.position);
    return mix_.gain * std::max(vignetting.factor, kLeastShare);
  }

  isp::FrameConstants mix_, unmix_;
  isp::Rgb<isp::ChannelConstants> channels_{};
  bool is_linear_;
};

Eigen::Array3d as_shown(const Color& color, bool is_linear) {
  const Eigen::Array3d values = Eigen::Array3d(color[0], color[1], color[2]).max(0);
  return is_linear ? values.pow(1 / double{kUsualGamma}).eval() : values.min(1).eval();
}

// The variance between the points' mean colours, in the photos as they were taken.
double contrast_of(const PhotoSet& set) {
  Eigen::Array3Xd means = Eigen::Array3Xd::Zero(3, set.held_out.points());
  for (int64_t point = 0; point < means.cols(); ++point) {
    const auto track = set.held_out[point];
    for (const Observation& seen : track) {
      means.col(point) +=
          as_shown(seen.color, set.is_linear(seen)) / static_cast<double>(track.size());
    }
  }
  return (means.colwise() - means.rowwise().mean()).square().mean();
}

struct Errors {
  Eigen::Array2d squares = Eigen::Array2d::Zero();  // before and after
  double observations = 0;

  [[nodiscard]] std::optional<Disagreement> as_share_of(double contrast) const {
    constexpr double kFewest = 4;
    const Eigen::Array2d shares = (squares / (observations * contrast)).sqrt();
    if (observations < kFewest || !shares.allFinite()) {
      return std::nullopt;
    }
    return Disagreement{shares[0], shares[1]};
  }
};

std::vector<Errors> errors_by_photo(const PhotoSet& set, const Calibration& calibration) {
  std::vector<Rendering> renderings;
  renderings.reserve(calibration.images.size());
  for (const Image& image : calibration.images) {
    renderings.emplace_back(look_of(calibration, image), set.cameras[image.camera].is_linear);
  }
  std::vector<Errors> photos(set.photos.size());
  for (int64_t point = 0; point < set.held_out.points(); ++point) {
    const auto track = set.held_out[point];
    // So that the squares of all differences add up to those about the mean.
    const double weight = 1 / (2 * static_cast<double>(track.size()));
    for (const Observation& source : track) {
      const Color radiance = renderings[source.photo].radiance_behind(source);
      const Eigen::Array3d unchanged = as_shown(source.color, set.is_linear(source));
      for (const Observation& seen : track) {
        if (&seen != &source) {
          const Eigen::Array3d actual = as_shown(seen.color, set.is_linear(seen));
          const Eigen::Array3d predicted =
              as_shown(renderings[seen.photo].color_at(seen, radiance), set.is_linear(seen));
          photos[seen.photo].squares +=
              weight * Eigen::Array2d((unchanged - actual).square().mean(),
                                      (predicted - actual).square().mean());
        }
      }
      photos[source.photo].observations += 1;
    }
  }
  return photos;
}

}  // namespace

Disagreements disagreements(const PhotoSet& set, const Calibration& calibration) {
  Disagreements result;
  result.photos.resize(set.photos.size());
  if (set.held_out.points() < 2) {
    return result;
  }
  const double contrast = contrast_of(set);
  Errors all;
  for (size_t photo = 0; const Errors& own : errors_by_photo(set, calibration)) {
    result.photos[photo++] = own.as_share_of(contrast);
    all.squares += own.squares;
    all.observations += own.observations;
  }
  result.whole = all.as_share_of(contrast);
  return result;
}

}  // namespace onepass::calibration
