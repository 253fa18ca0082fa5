#include "dryfit/profile.h"
#include "base/files.h"
#include "report/json/saved_result.h"

namespace dryfit {

DRYFIT_JSON_TYPE(Schedule, wait, warmup, active, repeat)
DRYFIT_JSON_TYPE(PhaseSeconds, forward, backward, optimizer, other)

void to_json(Json& object, const ProfiledOperation& row) {
  object = DRYFIT_JSON_OF(row, name, phase, shapes, module, function, calls, self_seconds, total_seconds,
                          device_seconds, allocated_bytes, freed_bytes, flops);
  for (const char* key : {"phase", "shapes", "module", "function"}) object[key] = text_or_null(object[key]);
  object["flops_per_second"] = row.flops_per_second();
}

void from_json(const Json& object, ProfiledOperation& row) {
  DRYFIT_JSON_READ(object, row, name, phase, shapes, module, function, calls, self_seconds, total_seconds,
                   device_seconds, allocated_bytes, freed_bytes, flops);
}

std::string to_json(const Profile& profile, std::string_view group_by) {
  if (group_by.empty()) group_by = profile.group_by;
  Json object = merged({{{"format", "dryfit-profile"}, {"version", 1}, {"schema", kJsonSchema}},
                        DRYFIT_JSON_OF(profile, name, machine, on_gpu, record_shapes, with_stack, with_modules,
                                       schedule, total_steps, recorded_steps, step_seconds, peak_bytes),
                        {{"phase_seconds", profile.phase_seconds()},
                         {"group_by", group_by},
                         {"operations", profile.operations(group_by)}},
                        DRYFIT_JSON_OF(profile, entries, traces, assumptions)});
  if (profile.files) object["files"] = files_json(*profile.files);
  return dump_json(object);
}

void Profile::save(const std::filesystem::path& path, bool force) const {
  write_file(path, to_json(*this) + "\n", force);
}

Profile profile_in(const SavedFile& file) {
  return load_saved(file, "profile", 1, [](const Json& object) {
    Profile profile;
    DRYFIT_JSON_READ(object, profile, name, machine, on_gpu, record_shapes, with_stack, with_modules, schedule,
                     total_steps, recorded_steps, step_seconds, peak_bytes, entries, group_by, traces, assumptions);
    static_cast<void>(object.at("step_seconds").at(0));  // Every profile has one.
    if (object.contains("files"))
      DRYFIT_JSON_READ(object["files"], profile.files.emplace(), delivered, held_back, spared, scratch_folder);
    return profile;
  });
}

Profile Profile::load(const std::filesystem::path& path) { return profile_in(SavedFile(path)); }

}  // namespace dryfit
