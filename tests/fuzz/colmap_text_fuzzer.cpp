// COLMAP's text models.
#include "colmap_input.h"
#include "tool/files/bytes.h"

namespace onepass::fuzz {
namespace {

bool is_alike(const tool::ColmapImage& a, const tool::ColmapImage& b) {
  return a.name == b.name && a.points.size() == b.points.size();
}

void check(std::string_view input) {
  const Model model = read_model(input, ".txt");
  const Model ended = read_model(input, ".txt", "\n");
  require(model && ended ? std::ranges::equal(*model, *ended, is_alike) : !model && !ended,
          "a last newline changes nothing");
}

}  // namespace
}  // namespace onepass::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onepass::fuzz::check(onepass::tool::text_of({data, size}));
  return 0;
}
