// The charting library is found when a page is made, so building dryfit does not need it.

#include "report/writers/plotly.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "base/files.h"
#include "base/text.h"
#include "dryfit/report.h"
#include "embedded/site_packages.h"

namespace dryfit {
namespace {

struct PlotlyCopy {
  std::mutex mutex;
  std::filesystem::path named;
  std::filesystem::path packed_from;
  std::string packed;
};

PlotlyCopy& plotly_copy() {
  static PlotlyCopy copy;
  return copy;
}

/// In a wheel, this library is site-packages/dryfit/lib/libdryfit.so.
std::filesystem::path packages_around_library() {
  Dl_info library{};
  if (::dladdr(&plotly_copy(), &library) == 0 || library.dli_fname == nullptr) return {};
  return std::filesystem::path(library.dli_fname).parent_path() / "../..";
}

std::filesystem::path find_plotly(const std::filesystem::path& named) {
  if (const char* chosen = std::getenv("DRYFIT_PLOTLY_JS"); chosen != nullptr && *chosen != '\0') return chosen;
  const std::filesystem::path in_package = "plotly/package_data/plotly.min.js";
  for (const std::filesystem::path& file :
       {named, packages_around_library() / in_package, embedded::site_packages / in_package,
        std::filesystem::path("/usr/share/python3-plotly/plotly.js")}) {
    std::error_code ignored;
    if (std::filesystem::is_regular_file(file, ignored)) return file;
  }
  throw Error(
      "A page needs plotly.js, which is not installed. Run 'pip install plotly', or set DRYFIT_PLOTLY_JS to a copy of "
      "plotly.min.js.");
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 3) {
    const std::size_t count = std::min<std::size_t>(bytes.size() - at, 3);
    std::uint32_t group = 0;
    for (std::size_t index = 0; index < 3; ++index) {
      group = (group << 8U) | (index < count ? static_cast<unsigned char>(bytes[at + index]) : 0U);
    }
    for (std::size_t index = 0; index < 4; ++index) {
      text += index <= count ? kDigits[(group >> (18 - (6 * index))) & 63U] : '=';
    }
  }
  return text;
}

}  // namespace

void set_plotly_js(const std::filesystem::path& file) {
  const std::scoped_lock lock(plotly_copy().mutex);
  plotly_copy().named = file;
}

std::string packed_plotly() {
  PlotlyCopy& copy = plotly_copy();
  const std::scoped_lock lock(copy.mutex);
  const std::filesystem::path file = find_plotly(copy.named);
  if (file == copy.packed_from) return copy.packed;
  const std::string script = read_text_file(file);
  if (script.find("plotly.js") == std::string::npos) {
    throw Error(printable(file.string()) + " is not plotly.js. Set DRYFIT_PLOTLY_JS to a copy of plotly.min.js.");
  }
  copy.packed = base64(gzipped(script));
  copy.packed_from = file;
  return copy.packed;
}

}  // namespace dryfit
