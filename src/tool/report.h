// Everything that a run tells its user. Any thread may call any of it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "onepass/calibration/fit/fit.h"
#include "tool/look/harm.h"

namespace onepass::tool {

enum ExitCode : uint8_t { kDone = 0, kFailed = 1, kBadArguments = 2, kSomeSkipped = 3 };

struct FitSummary {
  std::string source;  // of the correspondences: "colmap", "features" or "tripod"
  int64_t photos, cameras, observations, held_out_points, iterations;
  std::optional<calibration::Disagreement> disagreement;
};

class Report {
 public:
  // Progress, which a terminal shows in place and a log gets now and then.
  void begin(std::string stage, int64_t total = 0);
  void advance();

  void warn(const std::string& message);
  void notice(const std::string& photo, const std::string& message);
  void skip(const std::string& photo, const std::string& reason);
  void fitted(FitSummary summary);
  void measured_harm(SetHarm harm);
  void measured_lut(double largest_error);
  void wrote(const std::string& file);
  void wrote_page(const std::string& file);
  void fail(const std::string& message);

  // The summary so far.
  [[nodiscard]] std::string as_json();

  // Prints the summary on standard output.
  ExitCode finish(bool as_json);

 private:
  void show_progress();
  [[nodiscard]] std::string json() const;
  void print_text() const;

  std::mutex mutex_;
  std::string stage_;
  int64_t done_ = 0, total_ = 0;
  std::chrono::steady_clock::time_point shown_;

  std::vector<std::string> warnings_, written_;
  std::multimap<std::string, std::string> notices_, skipped_;
  std::optional<FitSummary> fit_;
  std::optional<SetHarm> harm_;
  std::optional<double> lut_error_;
  std::optional<std::string> page_, error_;
};

}  // namespace onepass::tool
