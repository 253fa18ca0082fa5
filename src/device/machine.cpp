#include "device/machine.h"

#include <fmt/format.h>
#include <pthread.h>

#include <atomic>
#include <mutex>

#include "dryfit/error.h"
#include "dryfit/internal/clock.h"
#include "dryfit/units.h"
#include "dryfit/version.h"

namespace dryfit {
namespace {

std::shared_ptr<Frontend>& installed_frontend() {
  static auto* const frontend = new std::shared_ptr<Frontend>();  // Tensors are freed after statics are destroyed.
  return *frontend;
}

}  // namespace

void set_frontend(std::shared_ptr<Frontend> frontend) {
  if (device::open_machine() != nullptr) throw Error("The frontend cannot change while a virtual GPU is open.");
  installed_frontend() = std::move(frontend);
}

namespace device {
namespace {

constexpr Index kStreamPoolSize = 64;  // torch hands out 32 streams of each of two priorities, in turn.

std::atomic<Machine*> the_machine = nullptr;
Job job_of_machine;
thread_local int unrecorded_depth = 0;
thread_local Index stream_of_thread = 0;

std::recursive_mutex& device_mutex() {
  static std::recursive_mutex* mutex = [] {
    // A forked child, such as a data loader's worker, must not inherit a lock that another thread holds.
    pthread_atfork(nullptr, nullptr, [] { mutex = new std::recursive_mutex(); });
    return new std::recursive_mutex();
  }();
  return *mutex;
}

// As torch words sizes in its out-of-memory message, which scripts parse.
std::string torch_size(std::int64_t bytes) {
  const auto size = static_cast<double>(bytes);
  if (bytes <= kKiB) return fmt::format("{} bytes", bytes);
  if (bytes <= kMiB) return fmt::format("{:.2f} KiB", size / kKiB);
  return bytes <= kGiB ? fmt::format("{:.2f} MiB", size / kMiB) : fmt::format("{:.2f} GiB", size / kGiB);
}

}  // namespace

c10::Device cuda_device() { return {c10::kCUDA, static_cast<c10::DeviceIndex>(job_of_machine.local_rank())}; }
c10::DeviceIndex cuda_device_count() { return static_cast<c10::DeviceIndex>(job_of_machine.local_world_size()); }

Frontend* frontend() { return installed_frontend().get(); }
Machine* open_machine() { return the_machine; }

Machine& machine() {
  Machine* open = the_machine;
  TORCH_CHECK(open != nullptr, "The virtual GPU has closed. Use its tensors only while it is open.");
  return *open;
}

DeviceLock::DeviceLock() {
  if (device_mutex().try_lock()) return;
  const auto wait = [] { device_mutex().lock(); };
  if (frontend() != nullptr) {
    frontend()->while_blocked(wait);
  } else {
    wait();
  }
}

DeviceLock::~DeviceLock() { device_mutex().unlock(); }

Unrecorded::Unrecorded() { ++unrecorded_depth; }
Unrecorded::~Unrecorded() { --unrecorded_depth; }
bool Unrecorded::active() { return unrecorded_depth > 0; }

Machine::Machine(const VirtualGpuOptions& options, Frontend* frontend) : recorder_(frontend) {
  Recording& recording = recorder_.recording();
  recording.dryfit_version = kVersion;
  recording.torch_version = kTorchVersion;
  recording.title = "Your code";
  recording.gpu = find_gpu(options.gpu);
  validate(options.job);
  recording.job = options.job;
  const std::int64_t context_bytes = gpu().context_bytes;
  if (options.job.world_size > 1) {
    constexpr std::int64_t kNcclBytes = kGiB;
    recording.gpu.context_bytes += kNcclBytes;
    recording.settings.emplace_back("rank", fmt::format("{} of {}", options.job.rank, options.job.world_size));
    assume_throughout(
        fmt::format("All ranks are alike. NCCL's own buffers are an allowance of {}, added to the context.",
                    format_bytes(kNcclBytes)));
  }
  if (options.job.world_size > options.job.gpus_per_node) {
    assume_throughout(fmt::format("Nodes have {} GPUs, each with {} Gb/s to other nodes.", options.job.gpus_per_node,
                                  options.job.network_gbps));
  }
  recording.memory_limit_bytes = options.memory.empty() ? gpu().memory_bytes : parse_memory(options.memory);
  memory_ = {.total_bytes = recording.memory_limit_bytes.value_or(gpu().memory_bytes),
             .overcommit = options.overcommit};
  if (recording.memory_limit_bytes) {
    memory_.available_bytes = std::max<std::int64_t>(*recording.memory_limit_bytes - gpu().context_bytes, 0);
  }
  reads_environment_ = !options.allocator;
  start_allocator(options.allocator.value_or(AllocatorSettings::environment_text()));
  assume_throughout(fmt::format("The GPU runs nothing else, and its CUDA context takes {}, as published for this card.",
                                format_bytes(context_bytes)));
}

void Machine::start_allocator(const std::string& settings) {
  const AllocatorSettings parsed = AllocatorSettings::parse(settings);
  allocator_.emplace(parsed, memory_);
  recorder_.recording().allocator_settings = settings;
}

// torch reads its settings when the allocator is first used, so a script can still set them in its own environment.
void Machine::settle_settings() {
  if (settings_are_settled_) return;
  if (reads_environment_) start_allocator(AllocatorSettings::environment_text());
  settings_are_settled_ = true;
  const std::string& settings = recorder_.recording().allocator_settings;
  if (!settings.empty()) assume_throughout(fmt::format("The allocator runs with {}.", settings));
  if (allocator_->limit_bytes() != memory_.available_bytes) record_limit();
}

void Machine::configure_allocator(std::string_view settings) {
  settle_settings();
  std::string& text = recorder_.recording().allocator_settings;
  const AllocatorSettings updated = AllocatorSettings::parse(text).updated(settings);
  allocator_->configure(updated);
  text = updated.text();
  if (!settings.empty()) assume_throughout(fmt::format("The allocator runs with {}.", settings));
}

void Machine::open() {
  Machine* none = nullptr;
  if (!the_machine.compare_exchange_strong(none, this)) {
    throw UsageError(
        "A virtual GPU is already open, and its kernels are process-wide. Close it before opening another.");
  }
  stream_of_thread = 0;
  job_of_machine = recorder_.recording().job;
}

void Machine::close() {
  for (VirtualStorage* storage : storages_) {
    storage->machine = nullptr;
    // Otherwise a real GPU's kernel could be handed the pointer.
    if (const auto owner = storage->owner ? storage->owner->lock() : c10::intrusive_ptr<c10::StorageImpl>()) {
      owner->release_data_and_set_meta_custom_data_ptr_error_msg_(
          "This tensor belongs to a virtual GPU that has closed, and never had contents.");
    }
  }
  storages_.clear();
  workspaces_.clear();
  the_machine = nullptr;
}

void Machine::set_memory_fraction(double fraction) {
  settle_settings();
  const std::optional<std::int64_t> before = allocator_->limit_bytes();
  allocator_->set_memory_fraction(fraction);
  if (allocator_->limit_bytes() != before) record_limit();
}

// The verdict is against what the process may use, which a memory fraction makes less than the card.
void Machine::record_limit() {
  std::optional<std::int64_t> limit = allocator_->limit_bytes();
  // What was reserved under an earlier limit did fit.
  if (limit) limit = std::max(*limit, allocator_->stats().reserved_bytes.all.peak) + gpu().context_bytes;
  recorder_.recording().memory_limit_bytes = limit;
  assume_throughout("A memory fraction, not the card, sets the limit.");
}

std::int64_t Machine::free_bytes() const {
  return std::max<std::int64_t>(total_bytes() - gpu().context_bytes - allocator_->stats().reserved_bytes.all.current,
                                0);
}

void Machine::acquire(VirtualStorage& storage) {
  if (!Unrecorded::active()) place(storage);
  storage.machine = this;
  storage.position = storages_.insert(storages_.end(), &storage);
}

void Machine::place(VirtualStorage& storage) {
  if (storage.bytes == 0) return;
  settle_settings();
  recorder_.site();  // Finding the line can run a garbage collector, so it comes before anything changes.
  storage.stream = current_stream();
  const auto block = allocator_->allocate(storage.bytes, storage.stream);
  if (!block) raise_out_of_memory(storage.bytes);
  Recording& recording = recorder_.recording();
  const std::int64_t reserved = allocator_->stats().reserved_bytes.all.current;
  if (reserved > allocator_->limit_bytes().value_or(reserved)) note_out_of_memory(storage.bytes);
  recording.allocator_retries = allocator_->stats().num_alloc_retries;
  storage.address = block->address;
  storage.allocation = static_cast<Index>(recording.allocations.size());
  recording.allocations.push_back({storage.bytes, block->bytes, block->address, storage.tensor, recorder_.operation()});
  recorder_.add(EventKind::allocate, storage.stream, storage.allocation, reserved);
}

void Machine::release(VirtualStorage& storage) {
  storages_.erase(storage.position);
  if (storage.allocation == kNone) return;
  allocator_->free(storage.address);
  recorder_.add(EventKind::free, storage.stream, storage.allocation);
}

void Machine::describe(VirtualStorage& storage, const at::TensorBase& tensor) {
  storage.tensor = recorder_.intern_tensor(tensor.scalar_type(), tensor.sizes());
  if (storage.allocation != kNone) recorder_.recording().allocations[storage.allocation].tensor = storage.tensor;
}

void Machine::label(const VirtualStorage& storage, Category category, std::string_view name) {
  if (storage.machine != this || storage.allocation == kNone) return;
  Allocation& allocation = recorder_.recording().allocations[storage.allocation];
  // What set-up left over counts as inputs only until it turns out to be a library's buffer.
  const bool was_left_over = allocation.category == Category::inputs && category == Category::workspace;
  if (allocation.category != Category::temporaries && !was_left_over) return;
  allocation.category = category;
  if (!name.empty()) allocation.name = recorder_.intern_name(name);
}

void Machine::place_unrecorded() {
  recorder_.enter_operation(kNone);  // One site for all, found before the list is walked.
  const auto leave = c10::make_scope_exit([&] { recorder_.leave_operation(); });
  recorder_.site();
  for (VirtualStorage* storage : storages_) {
    if (storage->allocation == kNone) place(*storage);
  }
}

void Machine::label_the_rest(Category category) {
  for (const VirtualStorage* storage : storages_) label(*storage, category, "");
}

void Machine::empty_cache() {
  allocator_->empty_cache();
  recorder_.add(EventKind::empty_cache, 0, kNone, allocator_->stats().reserved_bytes.all.current);
}

void Machine::note_out_of_memory(std::int64_t bytes) {
  if (recorder_.recording().out_of_memory) return;
  const Recorder::Site site = recorder_.site();
  recorder_.recording().out_of_memory = {recorder_.recording().events.size(), bytes, recorder_.phase(), site.module,
                                         site.source};
}

void Machine::raise_out_of_memory(std::int64_t bytes) {
  auto& failure = recorder_.recording().out_of_memory;
  failure.reset();  // Code may catch the error and try less, so the last one is the one that matters.
  note_out_of_memory(bytes);
  if (failure) failure->raised = true;
  const std::int64_t allocated = allocator_->stats().allocated_bytes.all.current;
  const std::int64_t reserved = allocator_->stats().reserved_bytes.all.current;
  C10_THROW_ERROR(
      OutOfMemoryError,
      fmt::format("CUDA out of memory. Tried to allocate {}. GPU 0 (a virtual {}) has a total capacity of {} "
                  "of which {} is free. Of the allocated memory {} is allocated by PyTorch, and {} is "
                  "reserved by PyTorch but unallocated.",
                  torch_size(allocator_->segment_bytes_for(bytes)), gpu().name, torch_size(total_bytes()),
                  torch_size(free_bytes()), torch_size(allocated), torch_size(reserved - allocated)));
}

// A real GPU keeps one per thread, and runs backward on a thread of its own.
void Machine::use_workspace(std::string_view library, std::int64_t bytes) {
  if (Unrecorded::active()) return;
  c10::DataPtr& workspace = workspaces_[{std::string(library), in_backward(), current_stream()}];
  if (workspace) return;
  workspace = virtual_allocator().allocate(bytes);
  const VirtualStorage& storage = *storage_of(workspace);
  label(storage, Category::workspace, "");
  if (storage.allocation != kNone) {
    recorder_.recording().allocations[storage.allocation].operation = recorder_.intern_name(library);
  }
}

void Machine::assume_once_per_line(std::string_view text) {
  if (lines_with_assumption_.insert(recorder_.site().source).second) assume(text);
}

Index Machine::current_stream() { return stream_of_thread; }
void Machine::set_current_stream(Index stream) { stream_of_thread = stream; }

Index Machine::new_stream() { return 1 + (streams_made_++ % kStreamPoolSize); }

Index Machine::stream_of_group(const std::string& group) {
  return group_streams_.try_emplace(group, kStreamPoolSize + 1 + std::ssize(group_streams_)).first->second;
}

void Machine::record_stream(const VirtualStorage& storage, Index stream) {
  if (storage.machine != this || storage.allocation == kNone || stream == storage.stream) return;
  allocator_->record_stream(storage.address, stream);
  recorder_.add(EventKind::record_stream, stream, storage.allocation);
  assume("Memory shared with another stream is free again only once the host has waited for that stream.");
}

std::int64_t Machine::mark(Index stream) {
  recorder_.add(EventKind::mark, stream, kNone, ++marks_made_);
  return marks_made_;
}

void Machine::wait(Index stream, std::int64_t mark) { recorder_.add(EventKind::wait, stream, kNone, mark); }

double Machine::seconds_at(std::int64_t mark) {
  const Recording& recording = recorder_.recording();
  if (!clock_) clock_ = std::make_shared<Clock>(recording, TimeParameters{});
  for (; events_timed_ < recording.events.size(); ++events_timed_) clock_->advance(recording.events[events_timed_]);
  return clock_->seconds_at(mark);
}

void Machine::synchronize(Index stream) {
  if (Unrecorded::active()) return;
  if (stream == kNone) {
    allocator_->complete_all_streams();
  } else {
    allocator_->complete_stream(stream);
  }
  recorder_.add(EventKind::synchronize, stream);
}

}  // namespace device
}  // namespace dryfit
