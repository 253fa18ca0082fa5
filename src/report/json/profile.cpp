#include "dryfit/profile.h"
#include "base/files.h"
#include "base/json.h"
#include "report/json/saved_result.h"

namespace dryfit {

DRYFIT_JSON_FIELDS(Schedule, wait, warmup, active, repeat)
DRYFIT_JSON_FIELDS(PhaseSeconds, forward, backward, optimizer, other)

namespace {

Json profiled_json(const std::vector<ProfiledOperation>& rows) {
  const auto text = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
  Json list = Json::array();
  for (const ProfiledOperation& row : rows) {
    list.push_back({{"name", row.name},
                    {"phase", text(row.phase)},
                    {"shapes", text(row.shapes)},
                    {"module", text(row.module)},
                    {"function", text(row.function)},
                    {"calls", row.calls},
                    {"self_seconds", row.self_seconds},
                    {"total_seconds", row.total_seconds},
                    {"device_seconds", row.device_seconds},
                    {"allocated_bytes", row.allocated_bytes},
                    {"freed_bytes", row.freed_bytes},
                    {"flops", json_count(row.flops)},
                    {"flops_per_second", row.flops_per_second()}});
  }
  return list;
}

ProfiledOperation profiled_from_json(const Json& row) {
  const auto text = [&](const char* key) { return row.at(key).is_null() ? "" : row.at(key).get<std::string>(); };
  return {text("name"),
          text("phase"),
          text("shapes"),
          text("module"),
          text("function"),
          row.at("calls"),
          row.at("self_seconds"),
          row.at("total_seconds"),
          row.at("device_seconds"),
          row.at("allocated_bytes"),
          row.at("freed_bytes"),
          row.at("flops")};
}

Profile profile_from_json(const Json& object) {
  Profile profile{.name = object.at("name"),
                  .machine = object.at("machine"),
                  .on_gpu = object.at("on_gpu"),
                  .record_shapes = object.at("record_shapes"),
                  .with_stack = object.at("with_stack"),
                  .with_modules = object.at("with_modules"),
                  .total_steps = object.at("total_steps")};
  profile.schedule = optional_at<Schedule>(object, "schedule");
  static_cast<void>(object.at("step_seconds").at(0));  // Every profile has one.
  object.at("recorded_steps").get_to(profile.recorded_steps);
  object.at("step_seconds").get_to(profile.step_seconds);
  profile.peak_bytes = optional_at<std::int64_t>(object, "peak_bytes");
  for (const Json& row : object.at("entries")) profile.entries.push_back(profiled_from_json(row));
  object.at("group_by").get_to(profile.group_by);
  object.at("traces").get_to(profile.traces);
  object.at("assumptions").get_to(profile.assumptions);
  return profile;
}

}  // namespace

std::string to_json(const Profile& profile, std::string_view group_by) {
  if (group_by.empty()) group_by = profile.group_by;
  return dump_json({{"format", "dryfit-profile"},
                    {"version", 1},
                    {"schema", kJsonSchema},
                    {"name", profile.name},
                    {"machine", profile.machine},
                    {"on_gpu", profile.on_gpu},
                    {"record_shapes", profile.record_shapes},
                    {"with_stack", profile.with_stack},
                    {"with_modules", profile.with_modules},
                    {"schedule", json_or_null(profile.schedule)},
                    {"total_steps", profile.total_steps},
                    {"recorded_steps", profile.recorded_steps},
                    {"step_seconds", profile.step_seconds},
                    {"phase_seconds", profile.phase_seconds()},
                    {"peak_bytes", json_or_null(profile.peak_bytes)},
                    {"group_by", group_by},
                    {"operations", profiled_json(profile.operations(group_by))},
                    {"entries", profiled_json(profile.entries)},
                    {"traces", profile.traces},
                    {"assumptions", profile.assumptions}});
}

void Profile::save(const std::filesystem::path& path, bool force) const {
  write_file(path, to_json(*this) + "\n", force);
}

Profile profile_in(const SavedFile& file) { return load_saved(file, "profile", 1, profile_from_json); }
Profile Profile::load(const std::filesystem::path& path) { return profile_in(SavedFile(path)); }

}  // namespace dryfit
