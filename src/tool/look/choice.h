// Which look of a calibration a photo has, or an option asks for.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "onepass/calibration/look.h"
#include "tool/error.h"
#include "tool/name_index.h"
#include "tool/names.h"
#include "tool/options.h"

namespace onepass::tool {

// The item that `option` names.
template <typename Named>
const Named& named(const std::vector<Named>& items, const std::string& name, const char* option) {
  const auto place = NameIndex(items).find(as_text(name));
  if (!place) {
    std::vector<std::string> names(items.size());
    std::ranges::transform(items, names.begin(), &Named::name);
    stop(option, " ", name, " is not one of: ", listed(names));
  }
  return items[*place];
}

// The look of each photo in a calibration, unless --frame or --camera chooses one for all.
class Looks {
 public:
  Looks(const calibration::Calibration& calibration, const Options& options);

  [[nodiscard]] const std::optional<calibration::Look>& chosen() const { return chosen_; }
  [[nodiscard]] bool has(const std::string& name) const { return chosen_ || images_.find(name); }
  [[nodiscard]] calibration::Look of(const std::string& name) const;

 private:
  const calibration::Calibration* calibration_;
  NameIndex images_;
  std::optional<calibration::Look> chosen_;
};

}  // namespace onepass::tool
