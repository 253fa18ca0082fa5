#include "core/recording/recording_file.h"

#include <fmt/format.h>

#include <cstring>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"
#include "core/gpu/gpu_json.h"
#include "core/recording/format.h"
#include "core/recording/number_rows.h"
#include "core/recording/recording_fields.h"
#include "dryfit/error.h"

namespace dryfit {
namespace {

constexpr std::string_view kFormat = "dryfit-recording";

// clang-format off
#define COLUMN(Row, name) number_rows::column<Row, &Row::name>(#name)
constexpr std::array kEventColumns = {
    COLUMN(Event, kind), COLUMN(Event, phase), COLUMN(Event, stream), COLUMN(Event, subject), COLUMN(Event, module),
    COLUMN(Event, source), COLUMN(Event, value), COLUMN(Event, device)};
constexpr std::array kAllocationColumns = {
    COLUMN(Allocation, requested_bytes), COLUMN(Allocation, block_bytes), COLUMN(Allocation, address),
    COLUMN(Allocation, tensor), COLUMN(Allocation, operation), COLUMN(Allocation, name), COLUMN(Allocation, category),
    COLUMN(Allocation, device), COLUMN(Allocation, pool), COLUMN(Allocation, copy_of),
    COLUMN(Allocation, copied_to), COLUMN(Allocation, viewed_bytes), COLUMN(Allocation, assumed_size)};
#undef COLUMN
// clang-format on

template <typename Value, template <typename...> typename Template>
constexpr bool kIs = false;
template <template <typename...> typename Template, typename... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

template <typename Value>
constexpr bool kIsPlain = !std::is_class_v<Value> || kIs<Value, std::basic_string> || kIs<Value, std::pair>;

template <typename Value>
Json write(const Value& value) {
  if constexpr (kIsPlain<Value>) {
    return value;
  } else if constexpr (std::is_same_v<Value, Gpu>) {
    return gpu_to_json(value);
  } else if constexpr (kIs<Value, std::optional>) {
    return value ? write(*value) : Json();
  } else if constexpr (kIs<Value, std::vector>) {
    Json list = Json::array();
    for (const auto& element : value) list.push_back(write(element));
    return list;
  } else {
    Json object;
    if constexpr (std::is_same_v<Value, Recording>) object = {{"format", kFormat}, {"version", Value::kFormatVersion}};
    list_fields(Of<Value>(), [&](const char* key, auto field) { object[key] = write(value.*field); });
    return object;
  }
}

// A GPU file may hold only known keys, since any other is a typing mistake. A later dryfit may record more.
Gpu recorded_gpu(Json json) {
  const auto keep_keys_of = [](const Json& model, Json& object) {
    const Json given = object;
    for (const auto& [key, value] : given.items()) {
      if (!model.contains(key)) object.erase(key);
    }
  };
  static const Json model = gpu_to_json(find_gpu(kDefaultGpu));
  keep_keys_of(model, json);
  if (json.contains("flops_per_second")) keep_keys_of(model["flops_per_second"], json["flops_per_second"]);
  return gpu_from_json(json);
}

template <typename Value>
void read(const Json& json, Value& value) {
  if constexpr (std::is_integral_v<Value> || std::is_enum_v<Value>) {
    if (json.is_number_float()) throw Error("a whole number is expected");
    json.get_to(value);
    if (Json(value) != json) throw Error("a number is out of range");
  } else if constexpr (kIsPlain<Value>) {
    json.get_to(value);
  } else if constexpr (std::is_same_v<Value, Gpu>) {
    value = recorded_gpu(json);
  } else if constexpr (kIs<Value, std::optional>) {
    if (!json.is_null()) read(json, value.emplace());
  } else if constexpr (kIs<Value, std::vector>) {
    for (const Json& element : json.get_ref<const Json::array_t&>()) read(element, value.emplace_back());
  } else {
    if (!json.is_object()) throw Error("an object is expected");
    list_fields(Of<Value>(), [&](const char* key, auto field) {
      if (const auto found = json.find(key); found != json.end()) read(*found, value.*field);
    });
  }
}

/// Takes `,"key":"table"` off the end of `text`, if it is there and needs no unescaping.
std::optional<std::string_view> take_last_table(std::string_view& text, std::string_view key) {
  if (text.size() < 2 || !text.ends_with('"')) return std::nullopt;
  const auto* quote = static_cast<const char*>(::memrchr(text.data(), '"', text.size() - 1));
  if (quote == nullptr) return std::nullopt;
  const std::string_view head = text.substr(0, quote - text.data());
  const std::string_view table(quote + 1, &text.back());
  const std::string lead = fmt::format(",\"{}\":", key);
  if (!head.ends_with(lead) || table.find('\\') != std::string_view::npos) return std::nullopt;
  text = head.substr(0, head.size() - lead.size());
  return table;
}

std::string why_foreign(const Json& json, const std::string& kind) {
  if (!kind.empty()) {
    return fmt::format("it holds a result of 'dryfit {}', not a Recording. Make one with 'dryfit estimate --save'",
                       printable(kind.substr(0, 40)));
  }
  if (json.contains("schema")) return "it looks like what --json prints, which is not a dryfit recording. Use --save";
  return "it is not a dryfit recording. Make one with --save";
}

/// A Recording as it is saved. The long tables are kept out of the object, because copying them is slow.
struct Written {
  explicit Written(const Recording& recording)
      : allocations(number_rows::write(recording.allocations, kAllocationColumns)),
        events(number_rows::write(recording.events, kEventColumns)),
        object(write(recording)) {
    object["columns"] = {{"allocations", allocations.columns}, {"events", events.columns}};
    object["checksum"] = recording_format::checksums(object, allocations.rows, events.rows);
  }

  number_rows::Table allocations;
  number_rows::Table events;
  Json object;
};

Recording read_alone(const Json& json, std::string_view allocations, std::string_view events) {
  const bool is_first = json.at("version") == 1;
  if (!is_first && json["version"] != 2 && json["version"] != Recording::kFormatVersion) {
    throw Error("its version is not one that dryfit has written");
  }
  if (!json.at("allocations").is_string() || !json.at("events").is_string()) throw Error("a table is not text");
  if (!json.contains("gpu")) throw Error("it names no GPU");
  recording_format::verify(json, allocations, events);
  const Json migrated = is_first ? recording_format::migrated_from_first(json) : Json();
  const Json& object = is_first ? migrated : json;
  Recording recording;
  read(object, recording);
  const Json& columns = object.at("columns");
  recording.allocations = number_rows::read(allocations, columns.at("allocations"), kAllocationColumns);
  recording.events = number_rows::read(events, columns.at("events"), kEventColumns);
  validate(recording);
  return recording;
}

}  // namespace

std::string serialize(const Recording& recording) {
  Written own(recording);
  for (const Recording& each : recording.others) {
    Written other(each);
    other.object["allocations"] = std::move(other.allocations.rows);
    other.object["events"] = std::move(other.events.rows);
    own.object["others"].push_back(std::move(other.object));
  }
  std::string text = dump_json(own.object, -1);
  text.pop_back();
  return fmt::format("{},\"allocations\":\"{}\",\"events\":\"{}\"}}\n", text, own.allocations.rows, own.events.rows);
}

// The two tables are nearly all of a long Recording. Where they end the file, as dryfit writes it, they are read in
// place, because the JSON parser would take longer to copy them than everything else takes together.
SavedFile::SavedFile(std::string text, std::string_view origin) : text_(std::move(text)), origin_(origin) {
  std::string_view head = trim(text_);
  if (head.ends_with('}')) {
    head.remove_suffix(1);
    const auto events = take_last_table(head, "events");
    if (const auto allocations = events ? take_last_table(head, "allocations") : std::nullopt) {
      json_ = parse_json(std::string(head) + R"(,"allocations":"","events":""})", origin);
      allocations_ = *allocations;
      events_ = *events;
      return;
    }
  }
  json_ = parse_json(text_, origin);
  for (const auto& [key, table] : {std::pair("allocations", &allocations_), std::pair("events", &events_)}) {
    if (json_.contains(key) && json_[key].is_string()) *table = json_[key].get_ref<const std::string&>();
  }
}

SavedFile::SavedFile(const std::filesystem::path& path) : SavedFile(read_text_file(path), path.string()) {}

std::string SavedFile::kind() const {
  constexpr std::string_view kPrefix = "dryfit-";
  if (!json_.contains("format") || !json_["format"].is_string()) return "";
  const auto& format = json_["format"].get_ref<const std::string&>();
  return format.starts_with(kPrefix) ? format.substr(kPrefix.size()) : "";
}

Recording SavedFile::recording() const {
  const auto failure = [&](std::string_view cause) {
    return Error(fmt::format("Cannot read {}: {}.", printable(origin_), cause));
  };
  if (kind() != "recording") throw failure(why_foreign(json_, kind()));
  if (json_.contains("version") && json_["version"].is_number() && json_["version"] > Recording::kFormatVersion) {
    throw failure(fmt::format("its format version {} is newer than this dryfit's {}. Upgrade dryfit",
                              json_["version"].dump(), Recording::kFormatVersion));
  }
  Recording recording;
  try {
    recording = read_alone(json_, allocations_, events_);
    if (!json_.contains("others")) return recording;
    for (const Json& other : json_["others"].get_ref<const Json::array_t&>()) {
      const auto table = [&](const char* key) { return std::string_view(other.at(key).get_ref<const std::string&>()); };
      recording.others.push_back(read_alone(other, table("allocations"), table("events")));
    }
  } catch (const Json::exception& error) {
    throw failure(fmt::format("it is damaged ({}). Save it again", describe(error)));
  } catch (const Error& error) {
    throw failure(fmt::format("it is damaged ({}). Save it again", error.what()));
  }
  return recording;
}

void Recording::save(const std::filesystem::path& path, bool force) const { write_file(path, serialize(*this), force); }

Recording Recording::load(const std::filesystem::path& path) { return SavedFile(path).recording(); }

}  // namespace dryfit
