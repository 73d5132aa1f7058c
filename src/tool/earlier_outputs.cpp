#include "tool/earlier_outputs.h"

#include <algorithm>
#include <map>
#include <set>

#include "tool/files/mapped_file.h"
#include "tool/frames.h"
#include "tool/lut.h"
#include "tool/names.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const Input& input) { return input.relative.parent_path(); }

int64_t depth_of(const Input& input) {
  return std::distance(input.relative.begin(), input.relative.end());
}

bool may_come_from(const Input& output, const Input& namesake) {
  return namesake.description.passes < output.description.passes &&
         (namesake.video || namesake.description.size == output.description.size);
}

class Lineage {
 public:
  explicit Lineage(const std::vector<Input>& inputs) {
    for (const Input& input : inputs) {
      if (!input.is_skipped) {
        // The output of a.dng is a.tif or a.dng.tif, and a video lends its name in the same ways.
        for (const fs::path& name : {input.relative.stem(), input.relative.filename()}) {
          (input.video ? videos_ : stills_).emplace(name, &input);
        }
      }
    }
    // Cameras reuse names, and photos get deleted, so a folder is judged by most of its outputs.
    std::map<fs::path, int64_t> votes;
    for (const Input& input : inputs) {
      if (input.description.passes > 0 && depth_of(input) > 1) {
        votes[folder_of(input)] += has_forerunner(input) ? 1 : -1;
      }
    }
    for (const auto& [folder, balance] : votes) {
      if (balance >= 0) {
        output_folders_.insert(folder);
      }
    }
  }

  [[nodiscard]] bool is_earlier_output(const Input& input) const {
    const bool is_marked = input.description.passes > 0;
    return !input.is_skipped && !input.video &&
           ((is_marked && (is_in_output_folder(input) || is_beside_forerunner(input) ||
                           input.name.ends_with(kVignettingSuffix))) ||
            is_copy(input));
  }

 private:
  [[nodiscard]] std::vector<const Input*> namesakes_of(const Input& input) const {
    const std::string stem = input.relative.stem();
    std::vector<const Input*> namesakes;
    for (auto [one, end] :
         {stills_.equal_range(stem), videos_.equal_range(prefix_of_frame(stem))}) {
      for (; one != end; ++one) {
        namesakes.push_back(one->second);
      }
    }
    return namesakes;
  }

  [[nodiscard]] bool is_in_output_folder(const Input& input) const {
    return output_folders_.contains(folder_of(input));
  }

  [[nodiscard]] bool has_forerunner(const Input& input) const {
    return std::ranges::any_of(namesakes_of(input),
                               [&](const Input* other) { return may_come_from(input, *other); });
  }

  // An output in another format can share its photo's folder.
  [[nodiscard]] bool is_beside_forerunner(const Input& input) const {
    return std::ranges::any_of(namesakes_of(input), [&](const Input* other) {
      return may_come_from(input, *other) && folder_of(*other) == folder_of(input);
    });
  }

  // A photo that was left alone has no mark.
  [[nodiscard]] bool is_copy(const Input& input) const {
    return std::ranges::any_of(namesakes_of(input), [&](const Input* other) {
      return !other->video && !is_in_output_folder(*other) &&
             (is_in_output_folder(input) || depth_of(*other) < depth_of(input)) &&
             have_same_bytes(input.path, other->path);
    });
  }

  std::multimap<std::string, const Input*> stills_, videos_;
  std::set<fs::path> output_folders_;
};

}  // namespace

void pass_over_earlier_outputs(std::vector<Input>& inputs, Report& report) {
  const Lineage lineage(inputs);
  std::vector<Input> photos;
  std::vector<std::string> outputs;
  for (const Input& input : inputs) {
    if (lineage.is_earlier_output(input)) {
      outputs.push_back(input.name);
    } else {
      photos.push_back(input);
    }
  }
  if (!outputs.empty() && !photos.empty()) {
    report.warn("these are earlier outputs or copies of the other photos, and are passed over: " +
                listed(outputs));
    inputs = std::move(photos);
  }
}

}  // namespace onepass::tool
