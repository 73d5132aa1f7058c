#include "tool/commands.h"

#include <algorithm>

#include "tool/batch.h"
#include "tool/calibration_file.h"
#include "tool/develop.h"
#include "tool/error.h"
#include "tool/exposures.h"
#include "tool/files/bytes.h"
#include "tool/fitting.h"
#include "tool/lut.h"
#include "tool/name_index.h"
#include "tool/names.h"
#include "tool/outputs.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;
using calibration::Calibration;
using calibration::Look;

template <typename Named>
const Named& named(const std::vector<Named>& items, const std::string& name, const char* option) {
  const auto place = NameIndex(items).find(as_text(name));
  if (!place) {
    std::vector<std::string> names(items.size());
    std::ranges::transform(items, names.begin(), &Named::name);
    stop(option, " ", name, " is not one of: ", listed(names));
  }
  return items[*place];
}

// The look of each photo in a calibration, unless --frame or --camera chooses one for all.
class Looks {
 public:
  Looks(const Calibration& calibration, const Options& options)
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

  [[nodiscard]] const std::optional<Look>& chosen() const { return chosen_; }

  [[nodiscard]] bool has(const std::string& name) const { return chosen_ || images_.find(name); }

  [[nodiscard]] Look of(const std::string& name) const {
    if (chosen_) {
      return *chosen_;
    }
    const auto place = images_.find(name);
    if (!place) {
      stop("it is not in the calibration, which has names such as ", calibration_->images[0].name);
    }
    return look_of(*calibration_, calibration_->images[*place]);
  }

 private:
  const Calibration* calibration_;
  NameIndex images_;
  std::optional<Look> chosen_;
};

// `wanted` has a look for each group.
void write_corrected(Batch& batch, const Looks& looks, const std::map<int64_t, Look>& wanted) {
  const auto wanted_for = [&](const Look& own) {
    return shared_look(own, wanted.at(own.frame.group));
  };
  std::vector<Brightening> changes(batch.inputs.size());
  for (size_t index = 0; index < changes.size(); ++index) {
    if (const Input& input = batch.inputs[index]; !input.is_skipped && looks.has(input.name)) {
      const Look own = looks.of(input.name);
      changes[index] = {input.description.exposure, own.frame.group,
                        wanted_for(own).frame.exposure - own.frame.exposure};
    }
  }
  const auto shutter_seconds = agreeing_shutter_seconds(changes);
  batch.write([&](int32_t index, Photo& photo) {
    const Look own = looks.of(batch.inputs[index].name);
    const Look shared = wanted_for(own);
    if (is_left_alone(photo, own, shared)) {
      return false;
    }
    correct(photo, own, shared);
    photo.shutter_seconds = shutter_seconds[index];
    return true;
  });
}

// Renders that all get one look agree as corrected photos do, so their tags should too.
std::vector<std::optional<double>> shutter_seconds_for(const Look& chosen, const Batch& batch,
                                                       const Calibration& calibration) {
  const Looks own(calibration, {});
  std::vector<Brightening> changes(batch.inputs.size());
  for (size_t index = 0; index < changes.size(); ++index) {
    if (const Input& input = batch.inputs[index]; !input.is_skipped) {
      changes[index].tags = input.description.exposure;
      if (own.has(input.name)) {
        changes[index].stops = chosen.frame.exposure - own.of(input.name).frame.exposure;
      }
    }
  }
  return agreeing_shutter_seconds(changes);
}

int depth_in(Format format) { return format == Format::kExr ? CV_32F : CV_16U; }

}  // namespace

void run_correct(const Options& options, Report& report) {
  Calibration calibration;
  if (!options.calibration.empty()) {
    calibration = read_calibration(options.calibration);
  }
  Batch batch(options, {std::nullopt, "correct"}, report);
  if (options.calibration.empty()) {
    if (!options.reference.empty()) {
      named(batch.inputs, options.reference, "--reference");  // before the fit takes its time
    }
    calibration =
        fit_photos(batch.inputs, options, [](int32_t, const Photo&) {}, report).calibration;
  }
  auto wanted = average_looks(calibration);
  if (!options.reference.empty()) {
    const auto& reference = named(calibration.images, options.reference, "--reference");
    wanted[reference.group] = look_of(calibration, reference);
  }
  write_corrected(batch, Looks(calibration, options), wanted);
}

void run_fit(const Options& options, Report& report) {
  std::vector<Input> inputs = find_photos(options, report);
  Outputs outputs(options, inputs);
  const Destination output{options.output, OutputKind::kCalibration, {}};
  outputs.claim(output);
  outputs.write(output,
                calibration_text(
                    fit_photos(inputs, options, [](int32_t, const Photo&) {}, report).calibration));
  report.wrote(as_text(options.output));
}

void run_apply(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  Batch batch(options, {options.format, "apply", false}, report);
  std::vector<std::optional<double>> shutter_seconds(batch.inputs.size());
  if (const auto& chosen = looks.chosen()) {
    shutter_seconds = shutter_seconds_for(*chosen, batch, calibration);
  }
  batch.write([&](int32_t index, Photo& photo) {
    photo.shutter_seconds = shutter_seconds[index];
    apply(photo, looks.of(batch.inputs[index].name),
          options.format ? depth_in(*options.format) : photo.pixels.depth());
    return true;
  });
}

void run_undo(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  const Format format = options.format.value_or(Format::kExr);
  Batch batch(options, {format, "undo", false}, report);
  batch.write([&](int32_t index, Photo& photo) {
    undo(photo, looks.of(batch.inputs[index].name), depth_in(format));
    return true;
  });
}

void run_lut(const Options& options, Report& report) {
  constexpr double kVisibleError = 2.0 / 255;
  const Calibration calibration = read_calibration(options.calibration);
  const Look look = Looks(calibration, options).of({});
  const Destination table{options.output, OutputKind::kCube, {}};
  const Destination picture{
      fs::path(options.output).replace_extension(kVignettingSuffix), OutputKind::kPhoto, {}};
  Outputs outputs(options, {});
  outputs.claim(table);
  outputs.claim(picture);

  const Cube cube =
      cube_of(look, options.frame + options.camera, options.lut_size, options.lut_gamma);
  Photo vignetting = vignetting_of(look, options.resolution, options.lut_gamma);
  outputs.write(picture, text_of(encode(vignetting, {Format::kPng, "lut"})));
  report.wrote(as_text(picture.file));
  outputs.write(table, cube.text);
  report.wrote(as_text(options.output));
  report.measured_lut(cube.largest_error);
  if (cube.largest_error > kVisibleError) {
    report.warn(std::string("the table's steps may show; try a larger --size") +
                (options.lut_gamma == 1 ? ", or --gamma 2.2 for finer steps near black" : ""));
  }
}

}  // namespace onepass::tool
