#pragma once

#include <functional>

#include "base/json.h"
#include "report/result_fields.h"

// For keys that only JSON has. The library's own macros lose their order and know no optional.
#define DRYFIT_JSON_OF(value, ...)                                    \
  [](const auto& owner) {                                             \
    Json made;                                                        \
    const auto visit = field_writer(made, owner);                     \
    DRYFIT_FIELDS(std::remove_cvref_t<decltype(owner)>, __VA_ARGS__); \
    return made;                                                      \
  }(value)
#define DRYFIT_JSON_READ(object, value, ...)                          \
  [](const Json& saved, auto& owner) {                                \
    const auto visit = field_reader(saved, owner);                    \
    DRYFIT_FIELDS(std::remove_cvref_t<decltype(owner)>, __VA_ARGS__); \
  }(object, value)

namespace dryfit {

inline Json field_json(std::string_view key, double value) {
  return key.ends_with("flops") ? json_count(value) : Json(value);
}
Json field_json(std::string_view /*key*/, const auto& value) {
  if constexpr (requires { value.has_value(); }) {
    return json_or_null(value);
  } else {
    return value;
  }
}

void read_field(const Json& saved, auto& field) { saved.get_to(field); }
inline void read_field(const Json& saved, std::string& text) { text = saved.is_null() ? "" : saved.get<std::string>(); }
template <typename Value>
void read_field(const Json& saved, std::optional<Value>& field) {
  field = saved.is_null() ? std::nullopt : std::optional(saved.get<Value>());
}

auto field_writer(Json& object, const auto& owner) {
  return [&](const char* key, const auto& field) { object[key] = field_json(key, std::invoke(field, owner)); };
}

/// It passes over the values that are worked out.
auto field_reader(const Json& object, auto& owner) {
  return [&]<typename Field>(const char* key, const Field& field) {
    if constexpr (std::is_member_object_pointer_v<Field>) read_field(object.at(key), owner.*field);
  };
}

/// The fields that the type lists. An overload of `to_json` for the type can start from this.
template <HasFields Type>
Json listed_json(const Type& value) {
  Json object;
  list_fields(Of<Type>(), field_writer(object, value));
  return object;
}

template <HasFields Type>
void to_json(Json& object, const Type& value) {
  object = listed_json(value);
}

template <HasFields Type>
void from_json(const Json& object, Type& value) {
  list_fields(Of<Type>(), field_reader(object, value));
}

/// The keys of all the objects, in order.
inline Json merged(std::initializer_list<Json> objects) {
  Json all;
  for (const Json& object : objects) all.update(object);
  return all;
}

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

inline Json empty_as_null(Json object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) object[key] = text_or_null(object[key]);
  return object;
}

inline Json files_json(const FileOutcome& files) { return empty_as_null(listed_json(files), {"scratch_folder"}); }

}  // namespace dryfit
