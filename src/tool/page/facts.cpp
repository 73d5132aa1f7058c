#include "tool/page/facts.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "onepass/calibration/fit/median.h"
#include "tool/name_index.h"
#include "tool/page/curves.h"

namespace onepass::tool {
namespace {

using calibration::Disagreement;
using Json = nlohmann::json;

constexpr double kHarmfulShare = 0.005;
constexpr double kLargeStops = 2.5;
constexpr double kOutlyingRatio = 2.5;  // over the median photo's disagreement
constexpr double kVisibleDisagreement = 0.1;

// A float's seventeen digits would double the page's text.
double rounded(double value) { return std::round(value * 1e4) / 1e4; }

std::string with_one_decimal(double value) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(1) << value;
  return text.str();
}

Json to_json(const Curves& curves) {
  Json channels;
  for (const std::vector<float>& curve : curves) {
    std::vector<double> values(curve.size());
    std::ranges::transform(curve, values.begin(), rounded);
    channels.push_back(values);
  }
  return channels;
}

class Facts {
 public:
  explicit Facts(Run& run) : run_(&run) {
    const NameIndex names(run.calibration->images);
    for (const ShownPhoto& photo : run.photos) {
      const auto image = names.find(photo.input->name);
      CV_Assert(image);  // or it could not have been corrected
      images_.push_back(*image);
    }
    find_tag_offsets();
    find_usual_disagreement();
  }

  Json whole() {
    Json summary = Json::parse(run_->summary);
    std::map<std::string, std::vector<std::string>> notices;
    for (const Json& notice : summary["notices"]) {
      notices[notice["photo"]].push_back(notice["message"]);
    }
    Json photos = Json::array();
    for (size_t index = 0; index < images_.size(); ++index) {
      photos.push_back(photo_facts(index));
      photos.back()["notices"] = notices[run_->photos[index].input->name];
    }
    // Paths say where the user keeps things, and the page may be passed on.
    summary.erase("written");
    summary.erase("notices");
    return {{"title", run_->title},          {"is_preview", run_->is_preview},
            {"summary", std::move(summary)}, {"photos", std::move(photos)},
            {"cameras", cameras_},           {"overlaps", overlaps()}};
  }

 private:
  [[nodiscard]] const calibration::Image& image_of(size_t index) const {
    return run_->calibration->images[images_[index]];
  }

  [[nodiscard]] std::optional<Disagreement> disagreement_of(size_t index) const {
    return run_->fitted != nullptr ? run_->fitted->disagreements.photos[images_[index]]
                                   : std::nullopt;
  }

  // EXIF's exposures and the fit's differ by a constant in each group.
  void find_tag_offsets() {
    std::map<int64_t, std::vector<float>> differences;
    for (size_t index = 0; index < images_.size(); ++index) {
      if (const auto& stops = run_->photos[index].input->description.stops) {
        differences[image_of(index).group].push_back(image_of(index).exposure - *stops);
      }
    }
    for (auto& [group, values] : differences) {
      tag_offsets_[group] = calibration::median(values);
    }
  }

  void find_usual_disagreement() {
    std::vector<float> values;
    for (size_t index = 0; index < images_.size(); ++index) {
      if (const auto disagreement = disagreement_of(index)) {
        values.push_back(static_cast<float>(disagreement->after));
      }
    }
    usual_disagreement_ = values.empty() ? 0 : calibration::median(values);
  }

  [[nodiscard]] std::vector<std::string> concerns_of(size_t index) const {
    const Outcome& outcome = run_->photos[index].outcome;
    std::vector<std::string> concerns;
    if (outcome.harm.clipped > kHarmfulShare) {
      concerns.push_back(with_one_decimal(100 * outcome.harm.clipped) + "% of it is newly clipped");
    }
    if (outcome.harm.crushed > kHarmfulShare) {
      concerns.push_back(with_one_decimal(100 * outcome.harm.crushed) + "% of it is newly black");
    }
    if (outcome.stops > kLargeStops) {
      concerns.push_back("brightened by " + with_one_decimal(outcome.stops) +
                         " stops, so its noise may show");
    } else if (outcome.stops < -kLargeStops) {
      concerns.push_back("darkened by " + with_one_decimal(-outcome.stops) +
                         " stops, and what it had clipped cannot come back");
    }
    if (const auto own = disagreement_of(index);
        own && own->after > std::max(kOutlyingRatio * usual_disagreement_, kVisibleDisagreement)) {
      concerns.emplace_back(
          "it still disagrees with the photos that it overlaps, far more than most");
    }
    if (run_->fitted != nullptr) {
      const auto is_in = [&](const std::vector<int32_t>& photos) {
        return std::ranges::find(photos, static_cast<int32_t>(images_[index])) != photos.end();
      };
      if (is_in(run_->fitted->gaps.photos_set_from_exif)) {
        concerns.emplace_back("it overlaps no other photo, so its exposure comes from EXIF");
      } else if (is_in(run_->fitted->gaps.lone_photos)) {
        concerns.emplace_back("it overlaps no other photo");
      }
    }
    return concerns;
  }

  // Its place in the page's list, which has only the cameras that took these photos.
  size_t count_for_camera(int64_t camera, cv::Size size) {
    const auto [place, is_new] = camera_places_.emplace(camera, cameras_.size());
    if (is_new) {
      const calibration::Camera& own = run_->calibration->cameras[camera];
      cameras_.push_back({{"name", own.name},
                          {"photos", 0},
                          {"vignetting", to_json(vignetting_curves(own, size.width, size.height))},
                          {"response", to_json(response_curves(own))}});
    }
    Json& photos = cameras_[place->second]["photos"];
    photos = photos.get<int64_t>() + 1;
    return place->second;
  }

  Json photo_facts(size_t index) {
    ShownPhoto& photo = run_->photos[index];
    const calibration::Image& image = image_of(index);
    const Description& description = photo.input->description;
    const Harm& harm = photo.outcome.harm;
    const Cast cast = cast_of(image);
    Json tagged;
    if (description.stops) {
      tagged = rounded(*description.stops + tag_offsets_.at(image.group));
    }
    Json disagreement;
    if (const auto own = disagreement_of(index)) {
      disagreement = {{"before", rounded(own->before)}, {"after", rounded(own->after)}};
    }
    return {{"name", photo.input->name},
            {"camera", count_for_camera(image.camera, description.size)},
            {"group", image.group},
            {"exposure", rounded(image.exposure)},
            {"tagged", tagged},
            {"red", rounded(cast.red)},
            {"blue", rounded(cast.blue)},
            {"change", rounded(photo.outcome.stops)},
            {"clipped", rounded(harm.clipped)},
            {"crushed", rounded(harm.crushed)},
            {"level_before", rounded(harm.level_before)},
            {"level_after", rounded(harm.level_after)},
            {"disagreement", disagreement},
            {"concerns", concerns_of(index)},
            {"before", std::move(photo.before)},
            {"after", std::move(photo.after)}};
  }

  // Each as two places in the page's photos and a count of points.
  [[nodiscard]] Json overlaps() const {
    if (run_->fitted == nullptr) {
      return {};
    }
    std::map<int64_t, size_t> places;
    for (size_t index = 0; index < images_.size(); ++index) {
      places[images_[index]] = index;
    }
    Json pairs = Json::array();
    for (const auto& [first, second, points] : run_->fitted->pairs) {
      if (places.contains(first) && places.contains(second)) {
        pairs.push_back({places[first], places[second], points});
      }
    }
    return pairs;
  }

  Run* run_;
  std::vector<int64_t> images_;  // each photo's place in the calibration
  std::map<int64_t, double> tag_offsets_;
  double usual_disagreement_ = 0;
  std::map<int64_t, size_t> camera_places_;
  Json cameras_ = Json::array();
};

}  // namespace

std::string facts_as_json(Run run) {
  return Facts(run).whole().dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace onepass::tool
