#include "tool/frames.h"

#include <algorithm>
#include <set>

#include "tool/file_kinds.h"
#include "tool/machine.h"
#include "tool/names.h"
#include "tool/output_names.h"
#include "tool/video/video.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLeastDigits = 6;

// What a frame's name would begin with, folder and all.
fs::path prefix_of(const fs::path& file) {
  return file.parent_path() / prefix_of_frame(file.stem());
}

// A phone records about three seconds around the photo. A longer namesake is a film.
void pass_over_live_photos(std::vector<Input>& inputs, Report& report) {
  constexpr double kLongest = 6;
  std::set<std::string> stills;
  for (const Input& input : inputs) {
    if (!is_video_name(input.relative)) {
      stills.insert(folded_stem(input.relative));
    }
  }
  std::vector<std::string> clips;
  std::erase_if(inputs, [&](const Input& input) {
    const bool is_live = input.video && input.video->extent().seconds <= kLongest &&
                         stills.contains(folded_stem(input.relative));
    if (is_live) {
      clips.push_back(input.name);
    }
    return is_live;
  });
  if (!clips.empty()) {
    report.warn("these are the clips of Live Photos, and are passed over for their photos: " +
                listed(clips));
  }
}

// A video's stem, unless other frames or photos could then have the same names.
class Prefixes {
 public:
  explicit Prefixes(const std::vector<Input>& inputs) {
    for (const Input& input : inputs) {
      uses_.insert(is_video_name(input.relative) ? folded_stem(input.relative)
                                                 : lower_case(prefix_of(input.relative)));
    }
  }

  std::string take(const fs::path& video) {
    if (uses_.count(folded_stem(video)) == 1) {
      return fs::path(video).replace_extension();
    }
    std::string prefix = video;
    for (int copy = 2; uses_.contains(lower_case(prefix)); ++copy) {
      prefix = video.string() + "." + std::to_string(copy);
    }
    uses_.insert(lower_case(prefix));
    return prefix;
  }

 private:
  std::multiset<std::string> uses_;
};

std::vector<Input> frames_of(const Input& whole, const std::string& prefix, Report& report) {
  Video& video = *whole.video;
  report.begin("Choosing frames of " + without_controls(whole.name));
  const Video::Choice choice = video.choose([&] { report.advance(); });
  const size_t digits = std::max(kLeastDigits, std::to_string(video.extent().frames).size());
  std::vector<Input> frames;
  for (const int64_t number : choice.numbers) {
    std::string text = std::to_string(number);
    text.insert(0, digits - std::min(digits, text.size()), '0');
    const fs::path name = prefix + "_" + text.append(extension_of(Format::kJpeg));
    frames.push_back(
        {whole.path, name, as_text(name), video.describe(number), false, whole.video, number});
  }
  report.notice(whole.name, "it is a video, and gives " + counted(std::ssize(frames), "frame") +
                                ", from " + frames[0].name + " on; --fps sets how many");
  for (const std::string& notice : choice.notices) {
    report.notice(whole.name, notice);
  }
  return frames;
}

}  // namespace

void take_frames(std::vector<Input>& inputs, Report& report) {
  pass_over_live_photos(inputs, report);
  Prefixes prefixes(inputs);
  std::vector<Input> all;
  for (Input& input : inputs) {
    if (input.video) {
      try {
        std::ranges::move(frames_of(input, prefixes.take(input.relative), report),
                          std::back_inserter(all));
        continue;
      } catch (const std::exception& error) {
        report.skip(input.name, message_of(error));
        input.is_skipped = true;
        input.video = nullptr;
      }
    }
    all.push_back(std::move(input));
  }
  std::ranges::sort(all, {}, &Input::name);
  inputs = std::move(all);
}

std::string prefix_of_frame(const std::string& stem) {
  const size_t last = stem.find_last_not_of("0123456789");
  const bool is_frame =
      last != std::string::npos && stem[last] == '_' && stem.size() - last > kLeastDigits;
  return is_frame ? stem.substr(0, last) : "";
}

void warn_of_other_frames(const std::vector<Input>& inputs, const std::vector<fs::path>& outputs,
                          const fs::path& folder, Report& report) {
  std::set<fs::path> own;
  std::set<fs::path> prefixes;
  std::set<fs::path> folders;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].video) {
      own.insert(fs::path(outputs[index]).replace_extension());
      prefixes.insert(prefix_of(outputs[index]));
      folders.insert(outputs[index].parent_path());
    }
  }
  std::set<std::string> others;
  for (const fs::path& within : folders) {
    std::error_code nothing_written;
    for (const auto& entry : fs::directory_iterator(folder / within, nothing_written)) {
      const fs::path name = within / entry.path().filename();
      if (prefixes.contains(prefix_of(name)) && !own.contains(within / name.stem())) {
        others.insert(as_text(name));
      }
    }
  }
  if (!others.empty()) {
    report.warn("the output folder also holds frames from another run, which may not agree: " +
                listed({others.begin(), others.end()}));
  }
}

}  // namespace onepass::tool
