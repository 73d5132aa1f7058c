#include "tool/calibration_file.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "onepass/calibration/file_format.h"
#include "tool/error.h"

namespace onepass::tool {
namespace {

using calibration::Value;
using Json = nlohmann::ordered_json;

constexpr size_t kMaxDepth = 32;

// The library's own tree would drop a repeated name, which the format refuses.
class TreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return add({nullptr}); }
  bool boolean(bool value) override { return add({value}); }
  bool number_integer(int64_t value) override { return add({value}); }
  bool number_unsigned(uint64_t value) override { return add({static_cast<double>(value)}); }
  bool number_float(double value, const std::string& /*text*/) override { return add({value}); }
  bool string(std::string& value) override { return add({std::move(value)}); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open({Value::Object{}}); }
  bool start_array(size_t /*size*/) override { return open({Value::List{}}); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string& name) override {
    std::get<Value::Object>(open_.back().content).push_back({std::move(name), {}});
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view message = error.what();
    stop("it is cut short, or is not JSON in UTF-8 (", message.substr(message.find(' ') + 1, 200),
         ")");
  }

  Value root;

 private:
  bool add(Value value) {
    if (open_.empty()) {
      root = std::move(value);
    } else if (auto* list = std::get_if<Value::List>(&open_.back().content)) {
      list->push_back(std::move(value));
    } else {
      std::get<Value::Object>(open_.back().content).back().value = std::move(value);
    }
    return true;
  }

  bool open(Value value) {
    if (open_.size() == kMaxDepth) {
      stop("it is nested more than ", kMaxDepth, " deep");
    }
    open_.push_back(std::move(value));
    return true;
  }

  bool close() {
    Value value = std::move(open_.back());
    open_.pop_back();
    return add(std::move(value));
  }

  std::vector<Value> open_;
};

Json to_json(const Value& value) {
  return std::visit(
      []<typename Content>(const Content& content) {
        Json json;
        if constexpr (std::is_same_v<Content, Value::List>) {
          json = Json::array();
          for (const Value& item : content) {
            json.push_back(to_json(item));
          }
        } else if constexpr (std::is_same_v<Content, Value::Object>) {
          json = Json::object();
          for (const auto& [name, item] : content) {
            // The names are distinct, and json[name] would search all of them for each.
            json.get_ref<Json::object_t&>().emplace_back(name, to_json(item));
          }
        } else {
          json = content;
        }
        return json;
      },
      value.content);
}

calibration::Calibration read(const std::filesystem::path& file) {
  std::error_code error;
  const uintmax_t size = std::filesystem::file_size(file, error);
  if (error) {
    stop(error.message());
  }
  calibration::check_file_size(static_cast<int64_t>(size));
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    stop(std::generic_category().message(errno));
  }
  calibration::Calibration calibration = calibration::read_document(parse_document(stream));
  if (!calibration.names_images) {
    stop("PPISP's export names no images; load it into onepass.isp.PPISP and save_calibration");
  }
  if (calibration.images.empty()) {
    stop("it has no images");
  }
  return calibration;
}

}  // namespace

Value parse_document(std::istream& json) {
  TreeBuilder builder;
  Json::sax_parse(json, &builder);
  return std::move(builder.root);
}

calibration::Calibration read_calibration(const std::filesystem::path& file) {
  try {
    return read(file);
  } catch (const std::runtime_error& error) {
    stop("cannot read the calibration ", file.string(), ": ", error.what());
  }
}

std::string calibration_text(const calibration::Calibration& calibration) {
  std::string text = to_json(calibration::write_document(calibration)).dump(1) + "\n";
  calibration::check_file_size(std::ssize(text));
  return text;
}

}  // namespace onepass::tool
