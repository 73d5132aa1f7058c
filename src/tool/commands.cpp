#include "tool/commands.h"

#include <algorithm>
#include <set>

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

// A folder of photos on its way to another. Its outputs are checked as it is made.
class Batch {
 public:
  Batch(const Options& options, Encoding encoding, Report& report)
      : inputs(find_photos(options.photos, options.output, report)),
        folder_(options.output),
        encoding_(std::move(encoding)),
        report_(&report) {
    OutputGuard guard(options, inputs);
    for (const Input& input : inputs) {
      if (!input.is_skipped) {
        guard.claim(output_of(input));
      }
    }
  }

  void write(const Looks& looks, const std::function<void(Photo&, const Look&)>& change) {
    for_each_photo(inputs, "Writing photos", *report_, [&](int32_t index) {
      const Input& input = inputs[index];
      const Look look = looks.of(input.name);
      Photo photo = read_photo(input.path);
      change(photo, look);
      write_file(output_of(input), text_of(encode(photo, encoding_)));
      for (const std::string& notice : photo.notices) {
        report_->notice(input.name, notice);
      }
      report_->wrote(as_text(output_of(input)));
    });
  }

  std::vector<Input> inputs;

 private:
  [[nodiscard]] fs::path output_of(const Input& input) const {
    fs::path file = folder_ / input.relative;
    const auto format = encoding_.format;
    if (format && format_of_name(file) != format) {
      file.replace_extension(extension_of(*format));
    }
    return file;
  }

  fs::path folder_;
  Encoding encoding_;
  Report* report_;
};

int depth_in(Format format) { return format == Format::kExr ? CV_32F : CV_16U; }

}  // namespace

void run_correct(const Options& options, Report& report) {
  Calibration calibration;
  if (!options.calibration.empty()) {
    calibration = read_calibration(options.calibration);
  }
  Batch batch(options, {std::nullopt, "correct"}, report);
  std::set<std::string> lone_photos;
  if (options.calibration.empty()) {
    if (!options.reference.empty()) {
      named(batch.inputs, options.reference, "--reference");  // before the fit takes its time
    }
    calibration::Fit fit = fit_photos(batch.inputs, options, report);
    calibration = std::move(fit.calibration);
    for (const int32_t photo : fit.gaps.lone_photos) {
      lone_photos.insert(calibration.images[photo].name);
    }
  }
  const Look wanted =
      options.reference.empty()
          ? average_look(calibration)
          : look_of(calibration, named(calibration.images, options.reference, "--reference"));
  batch.write(Looks(calibration, options), [&](Photo& photo, const Look& own) {
    correct(photo, own, lone_photos.contains(own.frame.name) ? own : shared_look(own, wanted));
  });
}

void run_fit(const Options& options, Report& report) {
  std::vector<Input> inputs = find_photos(options.photos, options.output, report);
  OutputGuard(options, inputs).claim(options.output);
  write_file(options.output, calibration_text(fit_photos(inputs, options, report).calibration));
  report.wrote(as_text(options.output));
}

void run_apply(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  Batch batch(options, {options.format, "apply", false}, report);
  batch.write(looks, [&](Photo& photo, const Look& look) {
    apply(photo, look, options.format ? depth_in(*options.format) : photo.pixels.depth());
  });
}

void run_undo(const Options& options, Report& report) {
  const Calibration calibration = read_calibration(options.calibration);
  const Looks looks(calibration, options);
  const Format format = options.format.value_or(Format::kExr);
  Batch batch(options, {format, "undo", false}, report);
  batch.write(looks, [&](Photo& photo, const Look& look) { undo(photo, look, depth_in(format)); });
}

void run_lut(const Options& options, Report& report) {
  constexpr double kVisibleError = 2.0 / 255;
  const Calibration calibration = read_calibration(options.calibration);
  const Look look = Looks(calibration, options).of({});
  const fs::path picture = fs::path(options.output).replace_extension(".vignetting.png");
  OutputGuard guard(options, {});
  guard.claim(options.output);
  guard.claim(picture);

  const Cube cube =
      cube_of(look, options.frame + options.camera, options.lut_size, options.lut_gamma);
  Photo vignetting = vignetting_of(look, options.resolution, options.lut_gamma);
  write_file(picture, text_of(encode(vignetting, {Format::kPng, "lut"})));
  report.wrote(as_text(picture));
  write_file(options.output, cube.text);
  report.wrote(as_text(options.output));
  report.measured_lut(cube.largest_error);
  if (cube.largest_error > kVisibleError) {
    report.warn(std::string("the table's steps may show; try a larger --size") +
                (options.lut_gamma == 1 ? ", or --gamma 2.2 for finer steps near black" : ""));
  }
}

}  // namespace onepass::tool
