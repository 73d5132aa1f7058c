// Calibration files for Python, whose json module handles their text.
#include "calibration.h"

#include <pybind11/stl.h>

#include <string>
#include <utility>

#include "onepass/calibration/file_format.h"
#include "onepass/calibration/ppisp_format.h"

namespace onepass {
namespace {

namespace py = pybind11;
using calibration::Calibration;
using calibration::Camera;
using calibration::Image;
using calibration::Value;

constexpr int kMaxDepth = 16;

// Objects arrive as tuples of pairs, which keep repeated names, and all numbers as floats.
Value from_python(py::handle object, int depth = 0) {
  if (depth > kMaxDepth) {
    calibration::refuse("the file nests more than ", kMaxDepth, " levels deep");
  }
  if (py::isinstance<py::tuple>(object)) {
    Value::Object members;
    for (const py::handle pair : object) {
      const auto [name, value] = pair.cast<std::pair<py::str, py::object>>();
      members.push_back({name, from_python(value, depth + 1)});
    }
    return {std::move(members)};
  }
  if (py::isinstance<py::list>(object)) {
    Value::List items;
    for (const py::handle item : object) {
      items.push_back(from_python(item, depth + 1));
    }
    return {std::move(items)};
  }
  if (py::isinstance<py::float_>(object)) {
    return {object.cast<double>()};
  }
  if (py::isinstance<py::str>(object)) {
    return {std::string(py::str(object))};
  }
  return object.is_none() ? Value{nullptr} : Value{object.cast<bool>()};
}

py::object to_python(const Value& value) {
  if (const auto* members = std::get_if<Value::Object>(&value.content)) {
    py::dict object;
    for (const auto& [name, member] : *members) {
      object[py::str(name)] = to_python(member);
    }
    return object;
  }
  if (const auto* items = std::get_if<Value::List>(&value.content)) {
    py::list list;
    for (const Value& item : *items) {
      list.append(to_python(item));
    }
    return list;
  }
  if (const auto* whole = std::get_if<int64_t>(&value.content)) {
    return py::int_(*whole);
  }
  if (const auto* number = std::get_if<double>(&value.content)) {
    return py::float_(*number);
  }
  return py::str(std::get<std::string>(value.content));
}

}  // namespace

void bind_calibration(py::module_& module) {
  py::register_local_exception<calibration::BadCalibration>(module, "BadCalibration",
                                                            PyExc_ValueError);
  module.attr("MAX_CALIBRATION_BYTES") = calibration::kMaxFileBytes;
  module.def("check_calibration_images", &calibration::check_image_count);
  module.def("check_calibration_bytes", &calibration::check_file_size);
  py::class_<Camera>(module, "Camera")
      .def(py::init<std::string, decltype(Camera::vignetting), decltype(Camera::crf)>())
      .def_readonly("vignetting", &Camera::vignetting)
      .def_readonly("crf", &Camera::crf);
  py::class_<Image>(module, "Image")
      .def(py::init<std::string, int64_t, float, decltype(Image::color)>())
      .def_readonly("exposure", &Image::exposure)
      .def_readonly("color", &Image::color);
  py::class_<Calibration>(module, "Calibration")
      .def(py::init<std::vector<Camera>, std::vector<Image>>())
      .def_readonly("cameras", &Calibration::cameras)
      .def_readonly("images", &Calibration::images)
      .def_readonly("names_images", &Calibration::names_images)
      .def_static("from_document",
                  [](py::handle document) { return read_document(from_python(document)); })
      .def("to_document", [](const Calibration& self) { return to_python(write_document(self)); })
      .def("to_ppisp_document",
           [](const Calibration& self, const std::string& version) {
             return to_python(write_ppisp_document(self, version));
           })
      .def("match", [](const Calibration& self, int64_t cameras, int64_t frames,
                       std::optional<calibration::Names> camera_names,
                       std::optional<calibration::Names> image_names,
                       std::optional<std::vector<int64_t>> frame_cameras, bool allows_absent) {
        const calibration::Layout layout{cameras, frames, std::move(camera_names),
                                         std::move(image_names), std::move(frame_cameras)};
        calibration::Matches matches = match(self, layout, allows_absent);
        return std::pair(std::move(matches.cameras), std::move(matches.frames));
      });
}

}  // namespace onepass
