#pragma once

#include <map>
#include <memory>

#include "device/outside/node.h"
#include "dryfit/caching_allocator.h"

namespace dryfit::device {

/// What a rank puts on the other cards of its node. They have no limit here: their own ranks are charged afterwards.
class Visits {
 public:
  /// These two are about the current card. The block is freed when the result goes.
  void make_context();
  std::shared_ptr<void> take(std::int64_t bytes);

  void empty_cache();
  [[nodiscard]] std::vector<Visit> all() const;

 private:
  struct Card {
    std::shared_ptr<CachingAllocator> allocator =
        std::make_shared<CachingAllocator>(AllocatorSettings(), DeviceMemory());
    Index first_source = kNone;
    std::map<Index, std::int64_t> bytes_by_source;
  };

  std::map<Index, Card> cards_;
};

}  // namespace dryfit::device
