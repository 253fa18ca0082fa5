// cuDNN's graph API. Every graph has one engine, which needs no workspace.

#include "driver/entries.h"

namespace dryfit::driver {

DRYFIT_ENTRY int cudnnBackendGetAttribute(void* /*descriptor*/, int name, int /*type*/, std::int64_t capacity,
                                          std::int64_t* count, void* values) {
  enum Attribute : std::uint16_t {
    suggested_engines = 202,
    engine = 300,
    engine_workspace = 303,
    shared_memory = 304,
    engine_settings = 401,
    plan_workspace = 402,
    engine_count = 802,
    engine_number = 1301
  };
  auto* const number = capacity > 0 ? static_cast<std::int64_t*>(values) : nullptr;
  if (name == engine_count) answer(number, 64);  // Attention asks for some engines by their number.
  if (name == engine_number || name == engine_workspace || name == plan_workspace) answer(number, 0);
  if (name == shared_memory) answer(static_cast<std::int32_t*>(values), 0);
  const bool has_one = name == engine_count || name == engine_number || name == engine_workspace ||
                       name == plan_workspace || name == shared_memory || name == suggested_engines || name == engine ||
                       name == engine_settings;
  return answer(count, has_one ? 1 : 0);
}

DRYFIT_ENTRY int cudnnBackendCreateDescriptor(int /*type*/, void** descriptor) {
  return answer(descriptor, new_handle());
}
DRYFIT_ENTRY int cudnnGetStream(void* /*handle*/, void** stream) { return answer(stream, nullptr); }
DRYFIT_MAKES_HANDLE(cudnnCreate)
DRYFIT_LAUNCHES(cudnnBackendExecute)
DRYFIT_SUCCEEDS(cudnnBackendDestroyDescriptor)
DRYFIT_SUCCEEDS(cudnnBackendFinalize)
DRYFIT_SUCCEEDS(cudnnBackendSetAttribute)
DRYFIT_SUCCEEDS(cudnnDestroy)
DRYFIT_SUCCEEDS(cudnnSetStream)

}  // namespace dryfit::driver
