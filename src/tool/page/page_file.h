// Where the page goes. By default that is beside the output and not in it, since trainers and
// users' scripts take every file in a folder of photos for a photo.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "tool/inputs.h"
#include "tool/options.h"
#include "tool/outputs.h"
#include "tool/report.h"

namespace onepass::tool {

class PageFile {
 public:
  // The default name is `stem` and ".report.html". It throws Conflict if --report names a file
  // that must not be written.
  PageFile(const Options& options, const std::vector<Input>& inputs, std::filesystem::path stem);

  void write(std::string_view html, Report& report);

 private:
  [[nodiscard]] std::filesystem::path write_under_free_name(std::string_view html);

  Outputs outputs_;
  std::filesystem::path chosen_, stem_;
};

}  // namespace onepass::tool
