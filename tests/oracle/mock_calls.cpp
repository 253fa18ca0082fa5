// A log of the entry points that were called. The compiler calls the first two functions around every other one.

#include <dlfcn.h>

#include <mutex>
#include <set>
#include <string>

namespace {

struct Log {
  std::mutex mutex;
  std::set<void*> functions;
  std::string text;
};

// Never destroyed, because PyTorch calls CUDA from static destructors.
Log& call_log() {
  static Log* const log = new Log;
  return *log;
}

}  // namespace

extern "C" void __cyg_profile_func_enter(void* function, void*) {
  const std::lock_guard lock(call_log().mutex);
  call_log().functions.insert(function);
}

extern "C" void __cyg_profile_func_exit(void*, void*) {}

// Loading a library registers its kernels through functions named __cuda..., which start no driver.
extern "C" const char* mock_take_calls() {
  Log& log = call_log();
  const std::lock_guard lock(log.mutex);
  log.text.clear();
  for (void* function : log.functions) {
    Dl_info found{};
    if (dladdr(function, &found) == 0 || found.dli_saddr != function) continue;
    if (const std::string name = found.dli_sname; name.starts_with("cu")) log.text += name + ' ';
  }
  log.functions.clear();
  return log.text.c_str();
}
