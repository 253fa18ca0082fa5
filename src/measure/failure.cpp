#include "measure/failure.h"

#include <c10/util/Exception.h>

#include "base/text.h"
#include "dryfit/error.h"

namespace dryfit {

std::optional<std::string> failure_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const Interrupted&) {
    throw;
  } catch (const UsageError&) {
    throw;
  } catch (const c10::Error& error) {
    return std::string(first_line(error.what_without_backtrace()));
  } catch (const std::bad_alloc&) {
    return "Out of memory. Lower --batch.";
  } catch (const std::exception& error) {
    return std::string(first_line(error.what()));
  }
}

}  // namespace dryfit
