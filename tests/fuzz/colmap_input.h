// Reads a fuzzer's input as a COLMAP model's three files, with separators between them.
#pragma once

#include <algorithm>
#include <vector>

#include "harness.h"
#include "tool/tracks/colmap_model.h"

namespace onepass::fuzz {

using Model = std::optional<std::vector<tool::ColmapImage>>;

inline Model read_model(std::string_view input, const std::string& extension,
                        const std::string& ending = "") {
  constexpr std::string_view kSeparator = "<file>";  // as in make_seeds.py
  static const ScratchFolder folder;
  for (const char* name : {"cameras", "images", "points3D"}) {
    const std::string content(input.substr(0, input.find(kSeparator)));
    folder.write(name + extension, content + ending);
    input.remove_prefix(std::min(content.size() + kSeparator.size(), input.size()));
  }
  Model model = unless_refused([] { return tool::read_colmap_model(folder.path()); });
  if (model) {
    require(std::ranges::any_of(*model, [](const auto& image) { return !image.points.empty(); }),
            "a model has at least one point");
    require(std::ranges::none_of(*model, [](const auto& image) { return image.size.empty(); }),
            "every image has a size");
  }
  return model;
}

}  // namespace onepass::fuzz
