#include "dryfit/scope.h"

#include <ATen/record_function.h>

#include <deque>

#include "base/text.h"
#include "device/session.h"
#include "dryfit/frontend.h"

namespace dryfit {
namespace {

/// A Scope as a profiler sees it.
struct ProfiledScope {
  const Scope* scope = nullptr;
  std::string name;
  at::RecordFunction range{at::RecordScope::USER_SCOPE};
};

thread_local std::deque<ProfiledScope> profiled_scopes;

void begin_range(const Scope* scope, std::string_view name, std::string_view type) {
  const std::string outer = profiled_scopes.empty() ? "" : profiled_scopes.back().name + ".";
  ProfiledScope& opened = profiled_scopes.emplace_back();
  opened.scope = scope;
  opened.name = outer + std::string(name.empty() ? plain_type_name(type) : name);
  if (opened.range.isActive()) opened.range.before(std::string(kModuleMark) + opened.name);
}

}  // namespace

Scope::Scope(std::string_view name, std::string_view type) : entered_(device::Session::current() != nullptr) {
  if (at::hasCallbacks()) begin_range(this, name, type);
  if (!entered_) return;
  const device::DeviceLock lock;
  enter_module(device::recorder().child_module(name, plain_type_name(type)));
}

Scope::~Scope() {
  if (!profiled_scopes.empty() && profiled_scopes.back().scope == this) profiled_scopes.pop_back();
  if (entered_) leave_module(output_elements_);
}

void Scope::output(const at::Tensor& tensor) {
  if (tensor.defined()) output_elements_ = output_elements_.value_or(0) + tensor.numel();
}

}  // namespace dryfit
