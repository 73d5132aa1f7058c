// Levenberg-Marquardt over photos and cameras. After each step the points are solved anew.
#include "onepass/calibration/fit/fit.h"

#include <algorithm>
#include <map>

#include "onepass/calibration/fit/levels.h"
#include "onepass/calibration/fit/parts.h"
#include "onepass/calibration/fit/power.h"
#include "onepass/calibration/fit/scene.h"
#include "onepass/calibration/fit/survey.h"

namespace onepass::calibration {
namespace {

constexpr int kMostIterations = 30;
constexpr double kIndependentPerPhoto = 50;

void hold_what_is_undetermined(const PhotoSet& set, const Gaps& gaps, Priors& priors) {
  for (int32_t camera = 0; camera < std::ssize(set.cameras); ++camera) {
    if (!set.cameras[camera].has_vignetting ||
        std::ranges::binary_search(gaps.cameras_without_vignetting, camera)) {
      priors.hold(block_of_camera(set, camera), 0, kResponse);
    }
    if (set.body_of(camera) != camera || !gaps.fits_response(set, camera)) {
      priors.hold(block_of_camera(set, camera), kResponse, isp::kCrfValues);
    }
  }
}

// Returns the number of iterations.
int minimise(const PhotoSet& set, const Priors& priors, const PowerPrior& power,
             BlockVectors& unknowns, ThreadPool& threads,
             const std::function<void(int)>& on_iteration) {
  constexpr double kLeastDamping = 1e-7;
  constexpr double kMostDamping = 10;
  // The cost is a log-likelihood, so this is well inside the uncertainty of a photo's unknowns.
  const double negligible = 0.01 * static_cast<double>(unknowns.cols());
  const auto observations = static_cast<double>(set.fitted.observations().size());
  Scene scene(set, unknowns, threads);
  Loss loss{
      scene.noise(),
      std::min(1.0, kIndependentPerPhoto * static_cast<double>(set.photos.size()) / observations)};
  scene = scene.refitted(unknowns, loss);

  double damping = 1e-4;
  for (int iteration = 1;; ++iteration) {
    if (on_iteration) {
      on_iteration(iteration);
    }
    BlockSystem system = scene.reduced_system(loss);
    priors.add_to(system, unknowns);
    power.add_to(system, unknowns);
    const double cost = scene.cost(loss) + priors.cost(unknowns) + power.cost(unknowns);
    double gain = 0;
    while (!(gain > 0) && damping < kMostDamping) {
      const BlockVectors trial = unknowns + system.solve(damping, threads);
      Scene moved = scene.refitted(trial, loss);
      gain = cost - moved.cost(loss) - priors.cost(trial) - power.cost(trial);
      if (gain > 0) {
        unknowns = trial;
        scene = std::move(moved);
      }
      damping = gain > 0 ? std::max(damping / 10, kLeastDamping) : damping * 20;
    }
    // The noise only ever falls, and not by a trifle, so that the cost stays comparable.
    const float noise = scene.noise();
    const bool is_quieter = noise < 0.95F * loss.noise;
    if (iteration == kMostIterations || !(gain > 0) || (gain < negligible && !is_quieter)) {
      return iteration;
    }
    loss.noise = is_quieter ? noise : loss.noise;
  }
}

Fit fit_part(const PhotoSet& set, ThreadPool& threads,
             const std::function<void(int)>& on_iteration) {
  Priors priors(set);
  BlockVectors unknowns = starting_point(set, priors);
  Fit result{{}, find_gaps(set, unknowns)};
  hold_what_is_undetermined(set, result.gaps, priors);
  const PowerPrior power(set, result.gaps, unknowns);
  result.gaps.is_power_assumed = power.is_assumed();
  if (set.fitted.points() > 0) {
    result.iterations = minimise(set, priors, power, unknowns, threads, on_iteration);
  }
  const std::vector<int64_t> groups = settle_levels(set, result.gaps, unknowns);
  result.calibration = to_calibration(set, unknowns);
  for (size_t photo = 0; photo < groups.size(); ++photo) {
    result.calibration.images[photo].group = groups[photo];
  }
  return result;
}

void add_part(const Part& part, const Fit& own, Fit& whole) {
  for (size_t camera = 0; camera < part.cameras.size(); ++camera) {
    whole.calibration.cameras[part.cameras[camera]] = own.calibration.cameras[camera];
  }
  for (size_t photo = 0; photo < part.photos.size(); ++photo) {
    Image& image = whole.calibration.images[part.photos[photo]] = own.calibration.images[photo];
    image.camera = part.cameras[image.camera];
    image.group = part.photos[image.group];
  }
  const auto add = [&](std::vector<int32_t> Gaps::* list, const std::vector<int32_t>& places) {
    std::vector<int32_t>& all = whole.gaps.*list;
    for (const int32_t index : own.gaps.*list) {
      all.insert(std::ranges::lower_bound(all, places[index]), places[index]);
    }
  };
  add(&Gaps::lone_photos, part.photos);
  add(&Gaps::photos_set_from_exif, part.photos);
  add(&Gaps::cameras_without_vignetting, part.cameras);
  add(&Gaps::cameras_without_response, part.cameras);
  whole.gaps.groups += own.gaps.groups;
  whole.gaps.is_power_assumed = whole.gaps.is_power_assumed || own.gaps.is_power_assumed;
  whole.iterations += own.iterations;
}

}  // namespace

Fit fit(const PhotoSet& set, ThreadPool& threads, const std::function<void(int)>& on_iteration) {
  Fit whole;
  whole.calibration.cameras.resize(set.cameras.size());
  whole.calibration.images.resize(set.photos.size());
  for (const Part& part : independent_parts(set)) {
    add_part(part, fit_part(part.set, threads, on_iteration), whole);
  }
  std::map<int64_t, int64_t> numbers;
  for (Image& image : whole.calibration.images) {
    image.group = numbers.emplace(image.group, numbers.size()).first->second;
  }
  return whole;
}

}  // namespace onepass::calibration
