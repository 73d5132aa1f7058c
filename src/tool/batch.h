// A folder of photos on its way to another.
#pragma once

#include <functional>
#include <vector>

#include "tool/inputs.h"
#include "tool/options.h"
#include "tool/outputs.h"

namespace onepass::tool {

class Batch {
 public:
  // Takes an input's index and its photo. Returns false if it left the photo alone. The file is
  // then copied, unless its format has to change.
  using Change = std::function<bool(int32_t, Photo&)>;

  // Finds the photos, and checks that their outputs may be written.
  Batch(const Options& options, Encoding encoding, Report& report);

  void write(const Change& change);

  std::vector<Input> inputs;

 private:
  [[nodiscard]] Destination output_of(int32_t index) const;
  void write_one(int32_t index, const Change& change, const std::function<void()>& wait_for_turn);

  std::filesystem::path folder_;
  Encoding encoding_;
  std::vector<std::filesystem::path> names_;  // of the outputs, within the folder
  Outputs outputs_;
  Report* report_;
};

}  // namespace onepass::tool
