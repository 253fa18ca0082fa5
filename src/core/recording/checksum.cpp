// A changed digit would still be valid JSON, and would give a wrong figure.

#include <zlib.h>

#include <bit>
#include <cmath>
#include <map>

#include "core/recording/format.h"
#include "dryfit/error.h"

namespace dryfit::recording_format {
namespace {

static_assert(std::endian::native == std::endian::little);

std::uint64_t with_bytes(std::uint64_t sum, std::string_view bytes) {
  return bytes.empty() ? sum : crc32_z(sum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::uint64_t with_number(std::uint64_t sum, double number) {
  number += 0.0;  // -0 counts as 0.
  return with_bytes(sum, {reinterpret_cast<const char*>(&number), sizeof number});
}

// Keys go in their sorted order and numbers by value, so that a file which was only reformatted still matches.
template <typename Visit>
void visit_figures(const Json& json, const std::string& path, const Visit& visit) {
  if (json.is_boolean() || (json.is_number() && std::isfinite(json.get<double>()))) visit(path, json);
  if (json.is_array()) {
    for (const Json& element : json) visit_figures(element, path, visit);
  } else if (json.is_object()) {
    std::map<std::string, const Json*> by_key;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) by_key.emplace(key, &value);
    by_key.erase("checksum");
    const std::string prefix = path.empty() ? path : path + '.';
    for (const auto& [key, value] : by_key) visit_figures(*value, prefix + key, visit);
  }
}

std::uint64_t first_versions_checksum(const Json& object, std::string_view allocations, std::string_view events) {
  std::uint64_t sum = 0;
  visit_figures(object, "", [&](const std::string& /*path*/, const Json& figure) {
    if (figure.is_number()) sum = with_number(sum, figure.get<double>());
  });
  return with_bytes(with_bytes(sum, allocations), events);
}

}  // namespace

Json checksums(const Json& object, std::string_view allocations, std::string_view events) {
  std::map<std::string, std::uint64_t> sums = {{"allocations", with_bytes(0, allocations)},
                                               {"events", with_bytes(0, events)},
                                               {"columns", with_bytes(0, nlohmann::json(object.at("columns")).dump())}};
  visit_figures(object, "", [&](const std::string& path, const Json& figure) {
    sums[path] =
        with_number(sums[path], figure.is_boolean() ? static_cast<double>(figure.get<bool>()) : figure.get<double>());
  });
  return sums;
}

void verify(const Json& object, std::string_view allocations, std::string_view events) {
  if (!object.contains("checksum")) return;
  const Json& stated = object["checksum"];
  bool matches = true;
  if (object.at("version") == 1) {
    matches = stated == first_versions_checksum(object, allocations, events);
  } else {
    const Json found = checksums(object, allocations, events);
    for (const auto& [path, sum] : stated.items()) matches = matches && found.contains(path) && found[path] == sum;
  }
  if (!matches) throw Error("its figures do not match their checksum");
}

}  // namespace dryfit::recording_format
