// The floor for correcting photos: onepass-isp's own decoding and encoding, with nothing between.
// Usage: copy_photos OUTPUT_FOLDER PHOTO...
#include <fstream>

#include "tool/files/bytes.h"
#include "tool/files/photo.h"

int main(int count, char** arguments) {
  cv::parallel_for_({2, count}, [&](const cv::Range& some) {
    for (int index = some.start; index < some.end; ++index) {
      const std::filesystem::path path = arguments[index];
      onepass::tool::Photo photo = onepass::tool::read_photo(path);
      std::ofstream(arguments[1] / path.filename(), std::ios::binary)
          << onepass::tool::text_of(encode(photo, {std::nullopt, "correct"}));
    }
  });
}
