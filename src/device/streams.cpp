#include "device/streams.h"

#include "device/lock.h"
#include "dryfit/internal/clock.h"

namespace dryfit::device {
namespace {

constexpr Index kStreamPoolSize = 64;  // torch hands out 32 streams of each of two priorities, in turn.

thread_local Index stream_of_thread = 0;

}  // namespace

Index Streams::current() { return stream_of_thread; }
void Streams::set_current(Index stream) { stream_of_thread = stream; }

Index Streams::take_from_pool() { return 1 + (taken_from_pool_++ % kStreamPoolSize); }

Index Streams::of_group(const std::string& group) {
  return of_groups_.try_emplace(group, kStreamPoolSize + 1 + std::ssize(of_groups_)).first->second;
}

void Streams::run(Index signature, Index stream) {
  last_mark_before_work_[stream] = last_mark_;
  recorder_.add(EventKind::operation, stream, signature);
}

std::int64_t Streams::mark(Index stream) {
  recorder_.add(EventKind::mark, stream, kNone, ++last_mark_);
  allocator_->note_mark(last_mark_);
  return last_mark_;
}

void Streams::wait(Index stream, std::int64_t mark) {
  last_mark_before_work_[stream] = last_mark_;
  recorder_.add(EventKind::wait, stream, kNone, mark);
}

void Streams::synchronize(Index stream) {
  if (Unrecorded::active()) return;
  stream == kNone ? allocator_->complete_all_streams() : allocator_->complete_stream(stream);
  recorder_.add(EventKind::synchronize, stream);
}

void Streams::synchronize_until(Index stream, std::int64_t mark) {
  const bool has_later_work = last_mark_before_work_[stream] >= mark;
  if (!has_later_work || Unrecorded::active()) {
    synchronize(stream);
    return;
  }
  allocator_->complete_until(stream, mark);
  recorder_.add(EventKind::synchronize, stream, kNone, mark);
}

double Streams::seconds_at(std::int64_t mark) {
  const Recording& recording = recorder_.recording();
  if (!clock_) clock_ = std::make_shared<Clock>(recording, TimeParameters{});
  for (; events_timed_ < recording.events.size(); ++events_timed_) clock_->advance(recording.events[events_timed_]);
  return clock_->seconds_at(mark);
}

}  // namespace dryfit::device
