#include "tool/output_names.h"

#include <set>

#include "tool/file_kinds.h"
#include "tool/names.h"

namespace onepass::tool {

namespace fs = std::filesystem;

bool is_converted(const Input& input, std::optional<Format> format) {
  return input.video || format.value_or(input.description.written_as) != input.description.format;
}

std::vector<fs::path> output_names(const std::vector<Input>& inputs, std::optional<Format> format) {
  const auto written_as = [&](const Input& input) {
    return format.value_or(input.description.written_as);
  };
  const auto keeps_name = [&](const Input& input) {
    return input.is_skipped || format_of_name(input.relative) == written_as(input) ||
           (!format && !is_converted(input, format));
  };
  std::multiset<std::string> stems;
  std::set<std::string> taken;
  for (const Input& input : inputs) {
    if (!is_video_name(input.relative)) {
      stems.insert(folded_stem(input.relative));
    }
    taken.insert(lower_case(input.relative));
  }
  std::vector<fs::path> names;
  for (const Input& input : inputs) {
    std::string name = input.relative;
    if (!keeps_name(input)) {
      const std::string stem = stems.count(folded_stem(name)) > 1
                                   ? input.relative
                                   : fs::path(input.relative).replace_extension();
      const std::string_view extension = extension_of(written_as(input));
      name = std::string(stem).append(extension);
      for (int copy = 2; !taken.insert(lower_case(name)).second; ++copy) {
        name = (stem + "." + std::to_string(copy)).append(extension);
      }
    }
    names.emplace_back(name);
  }
  return names;
}

std::string folded_stem(fs::path path) { return lower_case(path.replace_extension()); }

}  // namespace onepass::tool
