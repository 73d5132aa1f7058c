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
  // Takes an input's index and its photo. Returns false if the file should be copied as it is.
  using Change = std::function<bool(int32_t, Photo&)>;

  // Finds the photos, and checks that their outputs may be written.
  Batch(const Options& options, Encoding encoding, Report& report);

  void write(const Change& change);

  // Another file in the output folder. Claim it before the work starts, and write it after the
  // photos.
  Destination claim(const std::filesystem::path& name, OutputKind kind);
  void write(const Destination& output, std::string_view content);

  std::vector<Input> inputs;

 private:
  [[nodiscard]] Destination output_of(const Input& input) const;
  void write_one(int32_t index, const Change& change, const std::function<void()>& wait_for_turn);

  std::filesystem::path folder_;
  Encoding encoding_;
  Outputs outputs_;
  Report* report_;
};

}  // namespace onepass::tool
