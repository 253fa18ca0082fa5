#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "dryfit/recording.h"

namespace dryfit::steps {

/// Keeps a long run's Recording small. The run is cut into stretches, such as steps. Of those that are not needed, it
/// keeps only the blocks that outlive them, so what is allocated at any event that remains is still right.
class Thinner {
 public:
  enum class Keep : std::uint8_t { nothing, end, events };

  /// Ends a stretch. Those with the highest peaks keep their events, and the last few their ends.
  void cut(std::size_t end, Keep keep, std::int64_t allocated_bytes, std::int64_t reserved_bytes, bool extends_last);
  [[nodiscard]] bool is_due() const;
  /// Call it just after a cut. It moves `positions` along with the events, and adds the places in the table of
  /// allocations that are no longer used to `unused`.
  void thin(Recording& recording, std::span<std::size_t* const> positions, std::vector<Index>& unused);
  /// Where the last stretches end, up to `count` of them.
  [[nodiscard]] std::vector<std::size_t> last_ends(std::size_t count) const;

 private:
  struct Stretch {
    std::size_t end = 0;
    Keep keep = Keep::nothing;
    std::int64_t id = 0;
  };
  struct Peak {
    std::int64_t bytes = 0;
    std::int64_t stretch = 0;
  };

  [[nodiscard]] std::vector<Stretch> plan() const;

  std::size_t begin_ = 0;  ///< What comes before is settled.
  std::vector<Stretch> stretches_;
  std::size_t length_left_ = 0;  ///< From `begin_`, after the last thinning.
  std::int64_t last_id_ = 0;
  Peak allocated_;
  Peak reserved_;
  std::vector<std::size_t> made_at_;  ///< By allocation. Only `thin` uses it.
};

}  // namespace dryfit::steps
