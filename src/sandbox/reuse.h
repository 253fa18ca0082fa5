#pragma once

#include <optional>
#include <set>

#include "sandbox/cache.h"
#include "sandbox/prepared.h"

namespace dryfit::sandbox {

/// From a point in a run on, what the command writes may differ from what a real run would, or may stand for work on
/// the GPU that a later run must not skip.
enum class Doubt : std::uint8_t {
  card,    ///< The GPU has been asked something, so the script's files may hold for this card alone.
  work,    ///< A model has been called, or ranks may be missing. The script's own files are no longer cached.
  values,  ///< A made-up value has reached the script. Nor are its libraries' data sets.
};

/// Gives a run what earlier ones prepared, and keeps what it prepares. docs/reference/sandbox.md has the rules.
///
/// Libraries name their downloads and data sets by what they hold, so those serve any command. A script's own files
/// serve only the same command, while all that it had read is as it was.
class Reuse {
 public:
  struct Identity {
    bool is_real_run = false;
    std::string command;  ///< All that the script's files may depend on, but for other files. Empty: none is reused.
    std::string card;
  };

  /// `made_up` is offered too, and never cached.
  Reuse(const Scratch& scratch, Identity identity, Offered made_up);

  [[nodiscard]] const Offered& offered() const { return offered_; }
  [[nodiscard]] bool is_unchanged_offer(const fs::path& path, const fs::path& source) const;
  [[nodiscard]] bool has_begun(Doubt doubt) const { return finished_.contains(doubt); }
  /// `being_written` holds inodes.
  void begin(Doubt doubt, const Changes& changes, const std::set<ino_t>& being_written);
  /// After an error, a closed file may be only half written. So none is cached that was not finished at a Doubt before.
  void note_error();

  struct Result {
    std::vector<std::string> used;  ///< The offered files that the command looked at.
    bool was_misled = false;        ///< By the script's own files, which are not offered again.
  };
  /// Once no process is left.
  Result finish(const Changes& changes, RunEnd ending);

 private:
  [[nodiscard]] bool was_finished(Doubt doubt, const fs::path& path, const fs::path& source) const;
  [[nodiscard]] std::map<std::string, CacheEntry> libraries_entries(const Changes& changes) const;
  [[nodiscard]] std::optional<CacheEntry> scripts_entry(const Changes& changes, const Journal& journal) const;
  [[nodiscard]] std::string name_of_library_entry(const fs::path& unit) const;

  const Scratch& scratch_;
  Identity identity_;
  std::string own_name_;
  std::optional<CacheEntry> own_entry_;
  Offered offered_;
  Offered made_up_;
  std::map<fs::path, std::string> offered_states_;
  std::map<Doubt, Finished> finished_;
};

/// Whether a library keeps this file in its own cache, where any run may find it.
bool is_in_library_cache(const fs::path& path);

inline fs::path journal_file(const Scratch& scratch) { return scratch.exchange() / "journal"; }

}  // namespace dryfit::sandbox
