#include "compat/private_members.h"

namespace dryfit::compat {
namespace {

InitializationFlags at::Context::* flags_member();
TimerTable TimerRegistry::* table_member();

// An explicit instantiation may name a private member. If a torch renames one, this fails to compile.
template <InitializationFlags at::Context::* kFlags, TimerTable TimerRegistry::* kTable>
struct PrivateMembers {
  friend InitializationFlags at::Context::* flags_member() { return kFlags; }
  friend TimerTable TimerRegistry::* table_member() { return kTable; }
};
template struct PrivateMembers<&at::Context::init_, &TimerRegistry::registry_>;

}  // namespace

InitializationFlags& initialization_flags(at::Context& context) { return context.*flags_member(); }
TimerTable& table_of(TimerRegistry& registry) { return registry.*table_member(); }

}  // namespace dryfit::compat
