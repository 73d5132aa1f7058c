#include "tool/look/choice.h"

namespace onepass::tool {

using calibration::Look;

Looks::Looks(const calibration::Calibration& calibration, const Options& options)
    : calibration_(&calibration), images_(calibration.images) {
  if (!options.frame.empty()) {
    chosen_ = look_of(calibration, named(calibration.images, options.frame, "--frame"));
  } else if (!options.camera.empty()) {
    const auto& camera = named(calibration.cameras, options.camera, "--camera");
    chosen_ = Look{camera, {}};
    // The name of one of its photos tells whether they hold linear light.
    const auto image = std::ranges::find(calibration.images, &camera - calibration.cameras.data(),
                                         &calibration::Image::camera);
    chosen_->frame.name = image != calibration.images.end() ? image->name : "";
  }
}

Look Looks::of(const std::string& name) const {
  if (chosen_) {
    return *chosen_;
  }
  const auto place = images_.find(name);
  if (!place) {
    stop("it is not in the calibration, which has names such as ", calibration_->images[0].name);
  }
  return look_of(*calibration_, calibration_->images[*place]);
}

}  // namespace onepass::tool
