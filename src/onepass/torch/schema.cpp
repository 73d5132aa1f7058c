#include "onepass/torch/schema.h"

#include <algorithm>
#include <sstream>

namespace onepass::ops {

std::string SchemaLeaves::as_arguments() const {
  constexpr std::string_view kTensor = "Tensor";
  std::ostringstream text;
  char alias_set = 'a';
  bool is_keyword = false;
  for (const Leaf& leaf : leaves_) {
    TORCH_INTERNAL_ASSERT(std::ranges::count(leaves_, leaf.name, &Leaf::name) == 1,
                          "an operator has two arguments named ", std::string(leaf.name));
    text << (&leaf == leaves_.data() ? "" : ", ");
    if (!is_keyword && leaf.spelling.starts_with("Keyword<")) {
      text << "*, ";
      is_keyword = true;
    }
    if (leaf.spelling.starts_with("Written<")) {
      text << kTensor << '(' << alias_set++ << "!)" << leaf.type.substr(kTensor.size());
    } else {
      text << leaf.type;
    }
    text << ' ' << leaf.name;
    // Tracing would not be shown a keyword whose value is its default.
    if (leaf.default_value.has_value() && !is_keyword) {
      leaf.default_value->repr(text << '=',
                               [](std::ostream&, const c10::IValue&) { return false; });
    }
  }
  return c10::str('(', text.str(), ')');
}

std::string SchemaLeaves::as_results() const {
  std::string text;
  for (const Leaf& leaf : leaves_) {
    text.append(text.empty() ? "" : ", ").append(leaf.type);
  }
  return leaves_.size() == 1 ? text : c10::str('(', text, ')');
}

}  // namespace onepass::ops
