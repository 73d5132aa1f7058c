#include "tool/commands.h"

#include <algorithm>

#include "tool/batch.h"
#include "tool/calibration_file.h"
#include "tool/develop.h"
#include "tool/error.h"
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
      chosen_ = Look{named(calibration.cameras, options.camera, "--camera"), {}};
    }
  }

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
    calibration = fit_photos(batch.inputs, options, report).calibration;
  }
  auto wanted = average_looks(calibration);
  if (!options.reference.empty()) {
    const auto& reference = named(calibration.images, options.reference, "--reference");
    wanted[reference.group] = look_of(calibration, reference);
  }
  const Looks looks(calibration, options);
  batch.write([&](const Input& input, Photo& photo) {
    const Look own = looks.of(input.name);
    correct(photo, own, shared_look(own, wanted.at(own.frame.group)));
  });
}

void run_fit(const Options& options, Report& report) {
  std::vector<Input> inputs = find_photos(options.photos, options.output, report);
  Outputs outputs(options, inputs);
  const Destination output{options.output, OutputKind::kCalibration, {}};
  outputs.claim(output);
  outputs.write(output, calibration_text(fit_photos(inputs, options, report).calibration));
  report.wrote(as_text(options.output));
}

void run_apply(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  Batch batch(options, {options.format, "apply", false}, report);
  batch.write([&](const Input& input, Photo& photo) {
    apply(photo, looks.of(input.name),
          options.format ? depth_in(*options.format) : photo.pixels.depth());
  });
}

void run_undo(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  const Format format = options.format.value_or(Format::kExr);
  Batch batch(options, {format, "undo", false}, report);
  batch.write([&](const Input& input, Photo& photo) {
    undo(photo, looks.of(input.name), depth_in(format));
  });
}

void run_lut(const Options& options, Report& report) {
  constexpr double kVisibleError = 2.0 / 255;
  const Calibration calibration = read_calibration(options.calibration);
  const Look look = Looks(calibration, options).of({});
  const Destination table{options.output, OutputKind::kCube, {}};
  const Destination picture{
      fs::path(options.output).replace_extension(".vignetting.png"), OutputKind::kPhoto, {}};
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
