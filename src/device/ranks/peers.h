#pragma once

#include <map>
#include <memory>

#include "device/ranks/mailbox.h"

namespace c10d {
class ProcessGroup;
}

namespace dryfit::device {

/// A process group, as all its ranks know it.
struct Group {
  std::string name;
  std::vector<std::int64_t> ranks;
  std::int64_t own_place = 0;  ///< This rank's, among `ranks`.
  std::int64_t nodes = 1;
  bool is_out_of_step = false;  ///< Its ranks have been found to call different collectives.
};

/// One use of a channel. Every rank that takes part gives it the same key.
struct Turn {
  Index channel = kNone;
  std::int64_t number = 0;
  std::string key;
};

/// What a Session knows of the job's other ranks.
class Peers {
 public:
  Group& group(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);
  Turn next_turn(const Channel& channel);

  /// Empty where no other rank can be run, as outside `dryfit run`.
  std::optional<Mailbox> mailbox;
  bool exchanges_messages = false;
  bool keeps_step = false;  ///< It cannot go on once the ranks that it works with have stopped.

 private:
  struct KnownGroup;

  std::map<const c10d::ProcessGroup*, std::shared_ptr<KnownGroup>> groups_;
  std::map<std::string, Turn> last_turns_;
};

/// Whether a tensor of this size may travel with its values.
bool is_small_message(const at::Tensor& tensor);
/// The tensors as one, with their values where those are small and known.
Message message_of(const std::vector<at::Tensor>& tensors);
/// A message's values, as a flat tensor on the host.
at::Tensor values_in(const Message& message, c10::ScalarType dtype);
/// Gives a virtual or a host tensor what it has received. `values` is undefined where they are unknown.
void deliver(const at::Tensor& tensor, const at::Tensor& values, Contents contents);

}  // namespace dryfit::device
