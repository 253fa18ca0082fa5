#pragma once

#include "base/json.h"
#include "dryfit/recording.h"

// Most keys are the names of a struct's fields. The library's own macros lose their order and know no optional.
#define DRYFIT_JSON_OF(value, ...)                                 \
  [](const auto& owner) {                                          \
    Json made;                                                     \
    NLOHMANN_JSON_PASTE(DRYFIT_JSON_PUT, __VA_ARGS__) return made; \
  }(value)
#define DRYFIT_JSON_READ(object, value, ...) \
  [](const Json& saved, auto& owner) { NLOHMANN_JSON_PASTE(DRYFIT_JSON_GET, __VA_ARGS__) }(object, value)
#define DRYFIT_JSON_PUT(field) made[#field] = field_json(#field, owner.field);
#define DRYFIT_JSON_GET(field) read_field(saved.at(#field), owner.field);

// Lets a type be a field, or an element of one.
#define DRYFIT_JSON_TYPE(Type, ...)                                                                     \
  inline void to_json(Json& object, const Type& value) { object = DRYFIT_JSON_OF(value, __VA_ARGS__); } \
  inline void from_json(const Json& object, std::type_identity_t<Type>& value) {                        \
    DRYFIT_JSON_READ(object, value, __VA_ARGS__);                                                       \
  }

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

/// The keys of all the objects, in order.
inline Json merged(std::initializer_list<Json> objects) {
  Json all;
  for (const Json& object : objects) all.update(object);
  return all;
}

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

inline Json files_json(const FileOutcome& files) {
  return merged(
      {DRYFIT_JSON_OF(files, delivered, held_back, spared), {{"scratch_folder", text_or_null(files.scratch_folder)}}});
}

}  // namespace dryfit
