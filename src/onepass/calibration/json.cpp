#include "onepass/calibration/json.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cwchar>
#include <locale>
#include <utility>
#include <vector>

#include "onepass/calibration/error.h"

namespace onepass::calibration {
namespace {

constexpr size_t kMaxDepth = 16;

// The library's message, without its code and without a whole file's worth of quoted text.
std::string cause_of(const Json::exception& error) {
  const std::string_view message = error.what();
  std::string cause(message.substr(message.find(' ') + 1, 200));
  // What it quotes need not be UTF-8, as a Python exception's text must.
  std::ranges::replace_if(cause, [](unsigned char own) { return own > 127; }, '?');
  return cause;
}

// Json::parse would drop a repeated name, take quadratic time over a large object, follow any depth
// of nesting, and not say in which field it stopped.
class Parser final : public nlohmann::json_sax<Json> {
 public:
  explicit Parser(std::string_view text) : text_(text) {}

  Json parse() {
    // The library would take it for the end, and pass over the rest.
    if (const size_t zero = text_.find('\0'); zero != std::string_view::npos) {
      refuse("it is not valid JSON in UTF-8 or UTF-16: line ",
             std::ranges::count(text_.substr(0, zero), '\n') + 1, " has a zero byte");
    }
    Json::sax_parse(text_, this);
    return std::move(levels_.front().values.front());
  }

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override { return add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool string(std::string& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(true); }
  bool start_array(size_t /*size*/) override { return open(false); }
  bool end_array() override { return add(close().values); }

  bool key(std::string& name) override {
    levels_.back().names.push_back(std::move(name));
    return true;
  }

  bool end_object() override {
    Level level = close();
    Json object = empty_object(level.names.size());
    for (size_t member = 0; member < level.names.size(); ++member) {
      append(object, level.names[member], std::move(level.values[member]));
    }
    return add(std::move(object));
  }

  bool parse_error(size_t bytes_read, const std::string& token,
                   const Json::exception& error) override {
    const std::string field = path();
    if (const char* number = non_finite(bytes_read, token, error);
        number != nullptr && !field.empty()) {
      refuse(field, " is ", number, ", expected a finite number");
    }
    refuse("it is cut short, or is not valid JSON: ", cause_of(error));
  }

 private:
  // A list or an object that has not ended yet.
  struct Level {
    bool is_object = false;
    std::vector<std::string> names;
    Json::array_t values;
  };

  bool add(Json value) {
    levels_.back().values.push_back(std::move(value));
    return true;
  }

  bool open(bool is_object) {
    if (levels_.size() > kMaxDepth) {
      refuse("it is nested more than ", kMaxDepth, " levels deep");
    }
    levels_.emplace_back().is_object = is_object;
    return true;
  }

  Level close() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    return level;
  }

  // Past a double's range, or one of the words that Python's json module writes but JSON lacks.
  [[nodiscard]] const char* non_finite(size_t bytes_read, std::string_view token,
                                       const Json::exception& error) const {
    const std::string_view rest = text_.substr(std::min(bytes_read - 1, text_.size()));
    if (rest.starts_with("Infinity") ||
        dynamic_cast<const Json::out_of_range*>(&error) != nullptr) {
      return token.starts_with('-') ? "-inf" : "inf";
    }
    return rest.starts_with("NaN") ? "nan" : nullptr;
  }

  // The way to the value that comes next, or nothing where a name does.
  [[nodiscard]] std::string path() const {
    const auto is_plain = [](unsigned char own) { return std::isalpha(own) != 0 || own == '_'; };
    std::string path;
    for (auto level = levels_.begin() + 1; level != levels_.end(); ++level) {
      if (!level->is_object) {
        path.append("[").append(std::to_string(level->values.size())).append("]");
      } else if (level->names.size() == level->values.size()) {
        return "";
      } else if (const std::string& name = level->names.back();
                 std::ranges::all_of(name, is_plain)) {
        path.append(path.empty() ? "" : ".").append(name);
      } else {
        path.append("[\"").append(name).append("\"]");
      }
    }
    return path;
  }

  std::string_view text_;
  std::vector<Level> levels_{1};  // the first takes the whole file's value
};

std::string from_utf16(std::string_view bytes, bool is_big_endian) {
  std::u16string units(bytes.size() / 2, 0);
  for (size_t unit = 0; unit < units.size(); ++unit) {
    const auto high = static_cast<uint8_t>(bytes[2 * unit + (is_big_endian ? 0 : 1)]);
    const auto low = static_cast<uint8_t>(bytes[2 * unit + (is_big_endian ? 1 : 0)]);
    units[unit] = static_cast<char16_t>(high << 8 | low);
  }
  std::string text(3 * units.size(), 0);
  std::mbstate_t state{};
  const char16_t* read = nullptr;
  char* written = nullptr;
  std::use_facet<std::codecvt<char16_t, char, std::mbstate_t>>(std::locale::classic())
      .out(state, units.data(), units.data() + units.size(), read, text.data(),
           text.data() + text.size(), written);
  if (2 * (read - units.data()) != std::ssize(bytes)) {
    refuse("it is cut short, or is not valid JSON: byte ", 2 * (read - units.data()),
           " is not UTF-16");
  }
  text.resize(written - text.data());
  return text;
}

}  // namespace

Json parse_json(std::string_view bytes) {
  // JSON starts with a byte-order mark or an ASCII character, so two bytes settle the encoding.
  const std::string_view start = bytes.substr(0, 2);
  const bool is_big_endian = start == "\xFE\xFF" || start.starts_with('\0');
  if (is_big_endian || start == "\xFF\xFE" || start.ends_with('\0')) {
    return Parser(from_utf16(bytes, is_big_endian)).parse();
  }
  return Parser(bytes).parse();
}

std::string json_text(const Json& value, int indent) {
  try {
    return value.dump(indent) + "\n";
  } catch (const Json::type_error& error) {
    refuse("a name is not UTF-8: ", cause_of(error));
  }
}

Json empty_object(size_t members) {
  Json object = Json::object();
  object.get_ref<Json::object_t&>().reserve(members);
  return object;
}

Json json_of(float number) {
  std::array<char, 32> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  double shortest = 0;
  std::from_chars(digits.begin(), end, shortest);
  // Rounding twice, to a double and then to a float, changes a few values.
  return static_cast<float>(shortest) == number ? shortest : double{number};
}

}  // namespace onepass::calibration
