#include "tool/report.h"

#include <unistd.h>

#include <algorithm>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "tool/names.h"

namespace onepass::tool {
namespace {

using Json = nlohmann::ordered_json;

constexpr const char* kClearLine = "\r\x1b[K";

bool is_terminal() { return isatty(STDERR_FILENO) != 0; }

void print(const std::string& line) {
  std::cerr << (is_terminal() ? kClearLine : "") + without_controls(line) + "\n";
}

Json to_json(const std::multimap<std::string, std::string>& messages) {
  Json list = Json::array();
  for (const auto& [photo, message] : messages) {
    list.push_back({{"photo", photo}, {"message", message}});
  }
  return list;
}

Json to_json(const FitSummary& fit) {
  Json disagreement;
  if (fit.disagreement) {
    disagreement = {{"before", fit.disagreement->before}, {"after", fit.disagreement->after}};
  }
  return {{"source", fit.source},
          {"photos", fit.photos},
          {"cameras", fit.cameras},
          {"observations", fit.observations},
          {"held_out_points", fit.held_out_points},
          {"iterations", fit.iterations},
          {"disagreement", disagreement}};
}

Json to_json(const WorstPhoto& worst) {
  return {{"share", worst.share}, {"photo", worst.name.empty() ? Json() : Json(worst.name)}};
}

Json to_json(const SetHarm& harm) {
  return {{"clipped", to_json(harm.clipped)},
          {"crushed", to_json(harm.crushed)},
          {"brightness", {{"before", 255 * harm.level_before}, {"after", 255 * harm.level_after}}}};
}

std::string text_of(const WorstPhoto& worst) {
  std::ostringstream text;
  const double percent = std::max(100.0 * worst.share, 0.01);  // or it would read as none
  text << std::fixed << std::setprecision(2) << "at most " << percent << "% of a photo ("
       << without_controls(worst.name) << ")";
  return worst.name.empty() ? "nothing" : text.str();
}

std::string text_of(const SetHarm& harm) {
  std::ostringstream text;
  text << "Newly clipped to white: " << text_of(harm.clipped) << ".\n"
       << "Newly crushed to black: " << text_of(harm.crushed) << ".\n"
       << std::fixed << std::setprecision(1) << "Mean level out of 255: " << 255 * harm.level_before
       << " before, " << 255 * harm.level_after << " after.\n";
  return text.str();
}

}  // namespace

void Report::show_progress() {
  shown_ = std::chrono::steady_clock::now();
  const std::string line =
      stage_ + ": " + std::to_string(done_) + (total_ > 0 ? " of " + std::to_string(total_) : "");
  std::cerr << (is_terminal() ? kClearLine + line : line + "\n");
}

void Report::begin(std::string stage, int64_t total) {
  const std::scoped_lock lock(mutex_);
  stage_ = std::move(stage);
  done_ = 0;
  total_ = total;
  show_progress();
}

void Report::advance() {
  const std::scoped_lock lock(mutex_);
  const std::chrono::milliseconds pause(is_terminal() ? 50 : 5000);
  if (++done_ == total_ || std::chrono::steady_clock::now() - shown_ > pause) {
    show_progress();
  }
}

void Report::warn(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  warnings_.push_back(message);
  print("warning: " + message);
}

void Report::notice(const std::string& photo, const std::string& message) {
  const std::scoped_lock lock(mutex_);
  notices_.emplace(photo, message);
  print("notice: " + photo + ": " + message);
}

void Report::skip(const std::string& photo, const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  skipped_.emplace(photo, reason);
  print("skipped: " + photo + ": " + reason);
}

void Report::fitted(FitSummary summary) {
  const std::scoped_lock lock(mutex_);
  fit_ = std::move(summary);
}

void Report::measured_harm(SetHarm harm) {
  const std::scoped_lock lock(mutex_);
  harm_ = std::move(harm);
}

void Report::measured_lut(double largest_error) {
  const std::scoped_lock lock(mutex_);
  lut_error_ = largest_error;
}

void Report::wrote(const std::string& file) {
  const std::scoped_lock lock(mutex_);
  written_.push_back(file);
}

void Report::wrote_page(const std::string& file) {
  const std::scoped_lock lock(mutex_);
  page_ = file;
}

void Report::fail(const std::string& message) {
  const std::scoped_lock lock(mutex_);
  error_ = message;
  print("error: " + message);
}

std::string Report::as_json() {
  const std::scoped_lock lock(mutex_);
  return json();
}

std::string Report::json() const {
  const Json summary{{"written", written_},
                     {"report", page_ ? Json(*page_) : Json()},
                     {"skipped", to_json(skipped_)},
                     {"notices", to_json(notices_)},
                     {"warnings", warnings_},
                     {"fit", fit_ ? to_json(*fit_) : Json()},
                     {"harm", harm_ ? to_json(*harm_) : Json()},
                     {"lut_error", lut_error_ ? Json(*lut_error_) : Json()},
                     {"error", error_ ? Json(*error_) : Json()}};
  return summary.dump(1, ' ', false, Json::error_handler_t::replace);
}

void Report::print_text() const {
  std::cout << std::fixed << std::setprecision(3);
  if (fit_) {
    std::cout << "Fitted " << counted(fit_->photos, "photo") << " and "
              << counted(fit_->cameras, "camera") << " to "
              << counted(fit_->observations, "observation") << " (" << fit_->source << ").\n";
    if (const auto& disagreement = fit_->disagreement) {
      std::cout << "Disagreement on " << fit_->held_out_points
                << " held-out points: " << disagreement->before << " before, "
                << disagreement->after << " after.\n";
    }
  }
  if (harm_) {
    std::cout << text_of(*harm_);
  }
  if (lut_error_) {
    std::cout << "Between its entries the table is out by up to "
              << std::max<double>(*lut_error_, 0.001) << ".\n";
  }
  if (written_.size() > 2) {
    std::cout << "Wrote " << written_.size() << " files.\n";
  } else {
    for (const std::string& file : written_) {
      std::cout << "Wrote " << without_controls(file) << "\n";
    }
  }
  if (page_) {
    std::cout << "The report is " << without_controls(*page_) << "\n";
  }
  if (!skipped_.empty()) {
    std::cout << "Skipped " << counted(std::ssize(skipped_), "photo") << ".\n";
  }
}

ExitCode Report::finish(bool as_json) {
  const std::scoped_lock lock(mutex_);
  std::cerr << (is_terminal() ? kClearLine : "");
  std::ranges::sort(written_);
  if (as_json) {
    std::cout << json() << "\n";
  } else {
    print_text();
  }
  if (!std::cout.flush()) {
    print("error: cannot write the summary: " + std::generic_category().message(errno));
    return kFailed;
  }
  if (error_ || written_.empty()) {
    return kFailed;
  }
  return skipped_.empty() ? kDone : kSomeSkipped;
}

}  // namespace onepass::tool
