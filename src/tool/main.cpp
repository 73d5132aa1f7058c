// onepass-isp's command line. docs/photo-tool.md is its manual.
#include <CLI/CLI.hpp>
#include <opencv2/core/utility.hpp>

#include "tool/commands.h"
#include "tool/machine.h"
#include "tool/pending_file.h"

namespace onepass::tool {
namespace {

constexpr const char* kFooter = R"(Examples:
  onepass-isp correct photos -o corrected
  onepass-isp correct scene/images -o corrected --colmap scene/sparse/0
  onepass-isp fit photos -o calibration.json
  onepass-isp undo photos -o linear --calibration calibration.json

It reads JPEG, PNG, TIFF, WebP, EXR, HEIC, AVIF, camera raw and DNG files of up to 268 megapixels,
and takes frames from videos such as MP4, MOV and MKV.
`onepass-isp COMMAND --help` lists a command's options.

Exit codes: 0 done; 1 failed; 2 bad arguments; 3 done, but some photos were skipped.)";

// An unset shell variable must not pass for an option left out, or for the current folder.
std::string refuse_empty(const std::string& value) {
  return value.empty() ? "it is empty" : std::string();
}

cv::Size parse_resolution(const std::string& text) {
  std::istringstream stream(text);
  cv::Size size;
  char times = 0;
  stream >> size.width >> times >> size.height;
  if (!stream || !stream.eof() || (times != 'x' && times != 'X') || size.empty() ||
      size.width > kMaxPixels / size.height) {
    throw CLI::ValidationError("--resolution", "expected WIDTHxHEIGHT, of up to 268 megapixels");
  }
  return size;
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "onepass-isp " ONEPASS_VERSION);
    app_.require_subcommand(0, 1);
    add_correct();
    add_fit();
    add_apply_and_undo();
    add_lut();
    for (CLI::App* command : app_.get_subcommands({})) {
      command->add_flag("--force", options_.force, "Replace earlier outputs, and nothing else");
      command->add_flag("--json", as_json_, "Print the summary as JSON");
      command->add_option("-j,--jobs", jobs_, "Threads; by default one for each core")
          ->check(CLI::Range(1, 1024));
    }
    app_.footer(kFooter);
  }

  int run(int count, char** arguments) {
    try {
      app_.parse(count, arguments);
      if (command_ == nullptr) {
        std::cerr << app_.help();
        return kBadArguments;
      }
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? kDone : kBadArguments;
    }
    protect_writes();
    if (jobs_ > 0) {
      cv::setNumThreads(std::min(jobs_, cv::getNumberOfCPUs()));
    }
    Report report;
    try {
      command_(options_, report);
    } catch (const std::exception& error) {
      report.fail(message_of(error));
    }
    return report.finish(as_json_);
  }

 private:
  using Command = void (*)(const Options&, Report&);

  CLI::App* add_command(const char* name, Command command, const char* description) {
    return app_.add_subcommand(name, description)->callback([this, command] {
      command_ = command;
    });
  }

  static CLI::Option* add_text(CLI::App* command, const char* name, std::string& value,
                               const char* kind, const char* description) {
    return command->add_option(name, value, description)->type_name(kind)->check(refuse_empty);
  }

  void add_photos(CLI::App* command, const char* name) {
    add_text(command, name, options_.photos, "PATH",
             "A folder, with its subfolders, or one photo or video")
        ->required();
    command
        ->add_option("--fps", options_.fps,
                     "Take the sharpest frame of each 1/FPS seconds of a video")
        ->check(CLI::Range(0.001, 1000.0))
        ->capture_default_str();
  }

  void add_output_folder(CLI::App* command) {
    add_text(command, "-o,--output", options_.output, "FOLDER", "Where to write them")->required();
  }

  void add_correspondences(CLI::App* command) {
    auto* colmap =
        add_text(command, "--colmap", options_.colmap, "MODEL",
                 "Compare the photos at this COLMAP model's points, and match no features");
    command
        ->add_flag("--tripod", options_.is_tripod,
                   "Compare them pixel by pixel, without checking that the camera stood still")
        ->excludes(colmap);
  }

  void add_report(CLI::App* command) {
    auto* report = add_text(command, "--report", options_.report, "FILE",
                            "Where to write the HTML report; by default beside the output");
    // So that it cannot take the name of a photo that is still to be written.
    report->check([](const std::string& name) {
      return name.ends_with(".html") ? "" : std::string("its name must end in .html");
    });
    command
        ->add_flag_callback(
            "--no-report", [this] { options_.writes_report = false; }, "Write no HTML report")
        ->excludes(report);
  }

  void add_choice_of_look(CLI::App* command) {
    auto* frame = add_text(command, "--frame", options_.frame, "NAME", "Use this photo's look");
    add_text(command, "--camera", options_.camera, "NAME",
             "Use this camera, with no change of exposure or colour")
        ->excludes(frame);
  }

  void add_correct() {
    CLI::App* command = add_command(
        "correct", run_correct, "Write each photo as one camera with no vignetting would take it");
    add_photos(command, "PHOTOS");
    add_output_folder(command);
    add_correspondences(command);
    add_report(command);
    add_text(command, "--reference", options_.reference, "NAME",
             "The photo whose look all get; by default the set's average, at the set's brightness");
    add_text(command, "--calibration", options_.calibration, "FILE", "Use this, and fit nothing")
        ->excludes("--colmap", "--tripod");
  }

  void add_fit() {
    CLI::App* command =
        add_command("fit", run_fit, "Write only the calibration, which onepass.isp.PPISP loads");
    add_photos(command, "PHOTOS");
    add_text(command, "-o,--output", options_.output, "FILE", "The JSON file")->required();
    add_correspondences(command);
    add_report(command);
  }

  void add_apply_and_undo() {
    CLI::App* apply =
        add_command("apply", run_apply, "Give each render the look of the photo of the same name");
    CLI::App* undo = add_command("undo", run_undo, "Turn each photo back into linear radiance");
    for (CLI::App* command : {apply, undo}) {
      add_photos(command, command == apply ? "RENDERS" : "PHOTOS");
      add_output_folder(command);
      add_text(command, "--calibration", options_.calibration, "FILE", "From fit, or a trainer")
          ->required();
      add_choice_of_look(command);
      command
          ->add_option_function<std::string>(
              "--format",
              [this](const std::string& name) { options_.format = format_of_name("_." + name); },
              std::string("Floats in EXR, or else 16 bits; by default ") +
                  (command == apply ? "each render's own format and depth" : "exr"))
          ->check(CLI::IsMember({"exr", "png", "tiff", "tif"}, CLI::ignore_case));
    }
  }

  void add_lut() {
    CLI::App* command =
        add_command("lut", run_lut, "Write a look as a .cube table and a vignetting image");
    add_text(command, "--calibration", options_.calibration, "FILE", "From fit, or a trainer")
        ->required();
    add_text(command, "-o,--output", options_.output, "FILE",
             "Such as look.cube; the image is then look.vignetting.png")
        ->required();
    add_choice_of_look(command);
    command
        ->add_option("--size", options_.lut_size,
                     "Entries along each side; by default 65, or 129 if that is too coarse")
        ->check(CLI::Range(2, 129));
    command->add_option("--gamma", options_.lut_gamma, "Both take radiance ^ (1 / gamma)")
        ->check(CLI::Range(1.0, 4.0))
        ->capture_default_str();
    command
        ->add_option_function<std::string>(
            "--resolution",
            [this](const std::string& text) { options_.resolution = parse_resolution(text); },
            "The image's size, which must have the photos' shape; by default theirs")
        ->type_name("WxH");
    command->parse_complete_callback([this] {
      if (options_.frame.empty() && options_.camera.empty()) {
        throw CLI::RequiredError("--frame or --camera");
      }
    });
  }

  CLI::App app_{"Makes a set of photos agree in exposure, colour and vignetting.", "onepass-isp"};
  Options options_;
  Command command_ = nullptr;
  bool as_json_ = false;
  int jobs_ = 0;
};

}  // namespace
}  // namespace onepass::tool

// NOLINTNEXTLINE(bugprone-exception-escape): only a mistake in the declarations above could
int main(int count, char** arguments) { return onepass::tool::CommandLine().run(count, arguments); }
