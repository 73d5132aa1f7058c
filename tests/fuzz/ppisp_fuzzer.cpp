// PPISP's ppisp_params.json, through the library: the tool refuses even a good one.
#include <algorithm>
#include <cmath>

#include "harness.h"
#include "onepass/calibration/file_format.h"
#include "tool/files/bytes.h"

namespace onepass::fuzz {
namespace {

void check(std::string_view input) {
  const auto read = unless_refused([&] { return calibration::from_text(input); });
  if (!read || read->names_images) {
    return;
  }
  const auto is_finite = [](float value) { return std::isfinite(value); };
  for (const calibration::Image& image : read->images) {
    require(is_finite(image.exposure) && std::ranges::all_of(image.color, is_finite),
            "a frame's values are finite");
  }
  const calibration::Layout own{std::ssize(read->cameras), std::ssize(read->images), {}, {}, {}};
  require(match(*read, own, false).frames.size() == read->images.size(),
          "an export matches a module of its own size");
}

}  // namespace
}  // namespace onepass::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onepass::fuzz::check(onepass::tool::text_of({data, size}));
  return 0;
}
