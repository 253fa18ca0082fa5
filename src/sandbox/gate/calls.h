#pragma once

namespace dryfit::gate {

/// Takes the program's filter, and from then on answers the calls of the command's processes. Returns only if that
/// fails.
void answer_calls();

/// Once the processes are gone: waits until all that they sent has been judged.
void finish_listing();

}  // namespace dryfit::gate
