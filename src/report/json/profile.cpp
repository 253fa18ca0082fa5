#include "dryfit/profile.h"
#include "base/files.h"
#include "report/json/saved_result.h"

namespace dryfit {

void to_json(Json& object, const ProfiledOperation& row) {
  object = empty_as_null(listed_json(row), {"phase", "shapes", "module", "function"});
}

std::string to_json(const Profile& profile, std::string_view group_by) {
  if (group_by.empty()) group_by = profile.group_by;
  Json object = merged({{{"format", "dryfit-profile"}, {"version", 1}, {"schema", kJsonSchema}},
                        profile,
                        {{"group_by", group_by}, {"operations", profile.operations(group_by)}},
                        DRYFIT_JSON_OF(profile, entries, traces, assumptions)});
  if (profile.files) object.update({{"files", files_json(*profile.files)}, {"outside", profile.outside}});
  return dump_json(object);
}

void Profile::save(const std::filesystem::path& path, bool force) const {
  write_file(path, to_json(*this) + "\n", force);
}

Profile profile_in(const SavedFile& file) {
  return load_saved(file, "profile", 1, [](const Json& object) {
    auto profile = object.get<Profile>();
    DRYFIT_JSON_READ(object, profile, entries, group_by, traces, assumptions);
    static_cast<void>(object.at("step_seconds").at(0));  // Every profile has one.
    if (object.contains("files"))
      merged({{{"cached", Json::array()}}, object["files"]}).get_to(profile.files.emplace());
    if (object.contains("outside")) object["outside"].get_to(profile.outside);
    return profile;
  });
}

Profile Profile::load(const std::filesystem::path& path) { return profile_in(SavedFile(path)); }

}  // namespace dryfit
