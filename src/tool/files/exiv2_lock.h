#pragma once

#include <exiv2/error.hpp>
#include <exiv2/properties.hpp>
#include <exiv2/xmp_exiv2.hpp>
#include <mutex>

namespace onepass::tool {

inline constexpr const char* kXmpNamespace = "urn:onepass-isp:xmp:1/";

// Exiv2's XMP toolkit and its log are global, and any of its parsers may reach both.
class Exiv2Lock {
 public:
  Exiv2Lock() {
    static const Toolkit kToolkit;
    logged_an_error = false;
  }

  static inline bool logged_an_error = false;

 private:
  struct Toolkit {
    Toolkit() {
      Exiv2::LogMsg::setLevel(Exiv2::LogMsg::error);
      Exiv2::LogMsg::setHandler([](int, const char*) { logged_an_error = true; });
      Exiv2::XmpParser::initialize();
      Exiv2::XmpProperties::registerNs(kXmpNamespace, "onepass");
    }
    Toolkit(const Toolkit&) = delete;
    Toolkit& operator=(const Toolkit&) = delete;
    // Nothing else frees the names of the namespaces that were registered, here or by parsing.
    ~Toolkit() { Exiv2::XmpParser::terminate(); }
  };

  static inline std::mutex mutex;
  std::scoped_lock<std::mutex> lock_{mutex};
};

}  // namespace onepass::tool
