#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "dryfit/frontend.h"
#include "dryfit/recording.h"

namespace dryfit::device {

bool in_backward();

/// Writes a Recording, and knows where the program is: in which phase, module and line.
class Recorder {
 public:
  struct Site {
    Index module = kNone;
    Index source = kNone;
  };

  /// Compiled code runs no line or module of the user's, so it says where its work came from.
  struct FixedSite {
    Site site;
    Index operation = kNone;
    bool recomputes = false;
  };

  explicit Recorder(Frontend* frontend) : frontend_(frontend) {}

  Recording& recording() { return recording_; }
  [[nodiscard]] const Recording& recording() const { return recording_; }

  Index intern_name(std::string_view name);
  Index intern_tensor(c10::ScalarType dtype, c10::IntArrayRef sizes);
  Index intern_signature(Signature signature);

  Index declare_module(const Module& module);
  /// The child of the current module with this name, declared on first use.
  Index child_module(std::string_view name, std::string_view type);
  [[nodiscard]] Index current_module() const { return open_modules_.empty() ? kNone : open_modules_.back().module; }
  void enter_module(Index module);
  void leave_module();

  void set_phase(Phase phase) { phase_ = phase; }
  [[nodiscard]] Phase phase() const;
  void begin_step() { step_begin_ = recording_.events.size(); }
  void end_step(bool extends_last);
  /// After events have been taken out.
  void note_thinning(std::size_t step_begin);
  [[nodiscard]] std::size_t step_begin() const { return step_begin_; }

  /// Brackets an operation. What it allocates, through nested operations too, is put down to the outermost one.
  void enter_operation(Index name);
  void leave_operation();
  [[nodiscard]] Index operation() const {
    return fixed_ && fixed_->operation != kNone ? fixed_->operation : operation_;
  }
  Site site();
  /// It holds until the next call.
  void fix_site(std::optional<FixedSite> fixed);
  Index intern_source(const SourceLine& line);

  /// Adds an event at the current site.
  void add(EventKind kind, Index stream, Index subject = kNone, std::int64_t value = 0);
  /// Adds a block, in the place of one that was thinned out if there is any.
  Index add_allocation(const Allocation& allocation);
  void add_module_output(std::int64_t elements);
  /// Counts a parameter once, though it may come again under its name, or by another name in the same memory.
  void add_parameter(const Parameter& parameter, Index allocation, std::int64_t offset);

  /// Adds an assumption once for the current line.
  void assume(std::string_view text) { assume_at(text, site().source); }
  /// For a text that varies from call to call. Only the first text from each source line is kept.
  void assume_once_per_line(std::string_view text);
  /// For an assumption about the whole run, which no one line causes.
  /// A routine one has a `brief`, which follows "It assumes".
  void assume_throughout(std::string_view text, std::string_view brief = {}) { assume_at(text, kNone, brief); }
  /// For an assumption that decides a shape, and so could overturn the verdict. Only the first on each line is kept.
  void doubt(std::string_view text);

  /// While `nodes` has a value: notes that the coming events are those of the autograd node that is running.
  void note_node();

  /// From this event on, the autograd node with this sequence number was running, or none.
  struct NodeStart {
    std::size_t event;
    std::optional<std::uint64_t> node;
  };
  std::optional<std::vector<NodeStart>> nodes;
  std::function<void(std::int64_t bytes)> before_request;
  std::vector<Index> unused_allocations;
  std::vector<std::int64_t> serials;  ///< By allocation: a number that no other has had, or 0 once it is freed.
  std::int64_t last_serial = 0;
  std::int64_t thinned_events = 0;
  std::int64_t most_allocated_bytes = 0;  ///< On any one card, since these two were last reset.
  std::int64_t most_reserved_bytes = 0;
  bool is_collecting_garbage = false;
  std::int64_t last_mark = 0;  ///< The cards number their marks together, since one may wait for another's.

 private:
  struct OpenModule {
    Index module;
    bool entered_in_backward;
  };
  /// Autograd nodes from this sequence number on were made at `site`.
  struct NodeOrigin {
    std::uint64_t first_node;
    Site site;
  };

  [[nodiscard]] bool recomputing_module() const;
  void assume_at(std::string_view text, Index source, std::string_view brief = {});
  Site find_site();
  Site site_of_running_node();
  void note_origin(std::uint64_t first_node, Site site);

  Frontend* frontend_;
  Recording recording_;
  std::map<std::string, Index, std::less<>> names_;
  ska::flat_hash_map<std::string, Index> tensors_;
  std::unordered_map<const SourceLine*, Index> sources_;
  std::map<std::pair<std::string, int>, Index> sources_by_place_;
  std::unordered_map<std::string, Index> modules_;
  std::set<std::pair<std::string, Index>> assumed_;
  std::set<Index> lines_with_assumption_;
  std::set<Index> lines_with_doubt_;
  std::unordered_map<std::string, std::size_t> parameters_by_name_;
  std::map<std::pair<std::int64_t, std::int64_t>, std::size_t> parameters_by_memory_;  ///< By serial and offset.
  std::unordered_multimap<std::string, Index> signatures_;
  std::vector<OpenModule> open_modules_;
  std::vector<NodeOrigin> origins_;
  std::uint64_t nodes_seen_ = 0;
  Phase phase_ = Phase::forward;
  std::size_t step_begin_ = 0;
  int operation_depth_ = 0;
  Index operation_ = kNone;
  std::optional<Site> operation_site_;
  Site last_backward_site_;
  std::optional<FixedSite> fixed_;
};

}  // namespace dryfit::device
