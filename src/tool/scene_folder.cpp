#include "tool/scene_folder.h"

#include <map>
#include <regex>
#include <set>

#include "tool/names.h"

namespace onepass::tool {
namespace {

namespace fs = std::filesystem;

// "normal" alone may be the middle of a bracket, and depth_of_field may hold photos.
bool names_maps(const std::string& folder) {
  static const std::regex kMaps(
      R"((^|[-_. ])(depths?|masks?|normals|disparity|confidence|segmentations?|semantics?|)"
      R"((depth|normal)[-_ ]?maps?)([-_]\d+)?$)");
  return std::regex_search(lower_case(folder), kMaps);
}

// For a_mask or r_0_depth_0001, the stem of the photo that it would belong to.
std::optional<std::string> stem_of_mapped(const std::string& stem) {
  static const std::regex kMap(R"([-_.](depth|mask|normals?)([-_]\d+)?$)", std::regex::icase);
  std::smatch ending;
  return std::regex_search(stem, ending, kMap) ? std::optional(ending.prefix().str())
                                               : std::nullopt;
}

bool is_present(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path, unreadable);
}

bool has_model(const fs::path& folder) {
  return is_present(folder / "sparse") || is_present(folder / "colmap") ||
         is_present(folder / "transforms.json");
}

class Layout {
 public:
  Layout(const std::vector<Input>& inputs, const fs::path& root) {
    for (const Input& input : inputs) {
      stems_.insert(fs::path(input.relative).replace_extension());
      fs::path above;
      for (const fs::path& folder : input.relative.parent_path()) {
        if (const auto reduction = reduction_of(folder)) {
          image_folders_[above].emplace(*reduction, folder);
        }
        above /= folder;
      }
    }
    for (const auto& [folder, images] : image_folders_) {
      // Beside an images_1, images_2 is a second set and no reduction.
      if (has_model(root / folder) && !is_present(root / folder / "images_1")) {
        scenes_.insert(folder);
      }
    }
  }

  // The file, or the folder above it, to pass over. Empty for a photo.
  [[nodiscard]] fs::path other_data(const fs::path& file) const {
    fs::path above;
    for (const fs::path& folder : file.parent_path()) {
      if (is_beside_photos(above, folder) || is_reduced_copy(file, above, folder) ||
          names_maps(folder)) {
        return above / folder / "";
      }
      above /= folder;
    }
    return scenes_.contains(above) || is_map_of_a_neighbour(file) ? file : fs::path();
  }

 private:
  [[nodiscard]] bool is_beside_photos(const fs::path& above, const fs::path& folder) const {
    return scenes_.contains(above) && folder != image_folders_.at(above).begin()->second;
  }

  [[nodiscard]] bool is_reduced_copy(const fs::path& file, const fs::path& above,
                                     const fs::path& folder) const {
    const fs::path within = file.lexically_relative(above / folder).replace_extension();
    return reduction_of(folder) > 1 && stems_.contains(above / "images" / within);
  }

  [[nodiscard]] bool is_map_of_a_neighbour(const fs::path& file) const {
    const auto format = format_of_name(file);
    if (format != Format::kPng && format != Format::kExr && format != Format::kTiff) {
      return false;
    }
    const auto stem = stem_of_mapped(file.stem());
    return stem && (stems_.contains(file.parent_path() / *stem) ||
                    stems_.contains(file.parent_path() / (*stem + ".color")));
  }

  std::set<fs::path> stems_, scenes_;
  std::map<fs::path, std::map<int, fs::path>> image_folders_;  // in each folder, by reduction
};

}  // namespace

std::optional<int> reduction_of(const std::string& folder) {
  for (const int reduction : {1, 2, 3, 4, 6, 8, 16, 32}) {
    if (folder == (reduction == 1 ? "images" : "images_" + std::to_string(reduction))) {
      return reduction;
    }
  }
  return std::nullopt;
}

void pass_over_scene_data(std::vector<Input>& inputs, const fs::path& root, Report& report) {
  const Layout layout(inputs, root);
  std::vector<Input> photos;
  std::set<std::string> others;
  for (const Input& input : inputs) {
    if (const fs::path other = layout.other_data(input.relative); other.empty()) {
      photos.push_back(input);
    } else {
      others.insert(as_text(other));
    }
  }
  if (!others.empty() && !photos.empty()) {
    report.warn(
        "these seem to be a scene's depth maps, masks or copies, and are passed over; to work on "
        "one, give it by itself: " +
        listed({others.begin(), others.end()}));
    inputs = std::move(photos);
  }
}

}  // namespace onepass::tool
