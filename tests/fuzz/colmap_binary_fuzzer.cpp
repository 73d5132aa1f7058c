// COLMAP's binary models.
#include "colmap_input.h"
#include "tool/files/bytes.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  onepass::fuzz::read_model(onepass::tool::text_of({data, size}), ".bin");
  return 0;
}
