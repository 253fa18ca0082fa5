#include "device/hooks/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include "device/memory/storage.h"

namespace dryfit::device {
namespace {

class VirtualGenerator final : public c10::GeneratorImpl {
 public:
  VirtualGenerator() : c10::GeneratorImpl(cuda_device(), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  [[nodiscard]] std::uint64_t current_seed() const override { return seed_; }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return seed_;
  }
  void set_offset(std::uint64_t offset) override { offset_ = offset; }
  [[nodiscard]] std::uint64_t get_offset() const override { return offset_; }

  // The same 16 bytes as a CUDA generator's state, so that one from a real checkpoint loads.
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const std::array<std::uint64_t, 2> words = {seed_, offset_};
    at::TensorBase state = at::detail::empty_cpu({sizeof words}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), words.data(), sizeof words);
    return state.unsafeReleaseIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    std::array<std::uint64_t, 2> words{};
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof words || state.numel() == sizeof seed_, "RNG state is wrong size");
    std::memcpy(words.data(), state.data(), state.numel());
    seed_ = words[0];
    offset_ = words[1];
  }

  [[nodiscard]] c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override { return clone(); }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    set_state(*other->get_state());
  }

  at::Generator next_draw() {
    constexpr std::uint64_t kPhiloxStride = 4;
    offset_ += kPhiloxStride;
    return at::detail::createCPUGenerator(c10::get_hash(seed_, offset_));
  }

 private:
  [[nodiscard]] c10::GeneratorImpl* clone_impl() const override {
    auto* copy = new VirtualGenerator();
    copy->seed_ = seed_;
    copy->offset_ = offset_;
    return copy;
  }

  std::uint64_t seed_ = c10::default_rng_seed_val;
  std::uint64_t offset_ = 0;
};

}  // namespace

at::Generator make_virtual_generator() { return at::make_generator<VirtualGenerator>(); }

const at::Generator& default_virtual_generator() {
  static const auto* const generator = new at::Generator(make_virtual_generator());
  return *generator;
}

at::Generator host_generator(const std::optional<at::Generator>& generator) {
  const at::Generator& chosen = generator && generator->defined() ? *generator : default_virtual_generator();
  auto* ours = dynamic_cast<VirtualGenerator*>(chosen.unsafeGetGeneratorImpl());
  TORCH_CHECK(ours != nullptr, "Expected a generator of the virtual 'cuda' device but found '", chosen.device(), "'");
  return ours->next_draw();
}

}  // namespace dryfit::device
