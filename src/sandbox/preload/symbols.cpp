// A library that opens NVIDIA's files by hand, and asks them for a function, gets the virtual driver's too.

#include <string_view>

#include "driver/contract.h"
#include "sandbox/preload/interpose.h"

namespace {

using Lookup = void* (*)(void*, const char*);

Lookup real_lookup() {
  static constinit std::atomic<void*> found = nullptr;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (found == nullptr) found = ::dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Lookup>(found.load());
}

[[gnu::noinline]] void* find_in_driver(void* library, const char* name) {
  if (library == RTLD_NEXT || library == RTLD_DEFAULT || !std::string_view(name).starts_with("cu")) return nullptr;
  const Lookup lookup = real_lookup();
  // The driver is loaded before NVIDIA's libraries, so its functions are the first that any search finds.
  const bool has_driver = lookup(RTLD_DEFAULT, dryfit::driver::kAttach) != nullptr;
  Dl_info place{};
  void* const asked = has_driver ? lookup(library, name) : nullptr;
  const bool is_nvidias = asked != nullptr && ::dladdr(asked, &place) != 0 &&
                          std::string_view(place.dli_fname).find("/libcu") != std::string_view::npos;
  void* const first = is_nvidias ? lookup(RTLD_DEFAULT, name) : nullptr;
  return first != nullptr && ::dladdr(first, &place) != 0 &&
                 std::string_view(place.dli_fname).ends_with("/libcuda.so.1")
             ? first
             : nullptr;
}

}  // namespace

// The real one goes by the address of its caller, so it must be reached by a jump. This library is built with -O2.
DRYFIT_INTERPOSE(void*, dlsym, (void* library, const char* name)) {
  if (void* const ours = find_in_driver(library, name)) return ours;
  return real_lookup()(library, name);
}
