// Code that was written for release 0.1.0. It must keep compiling and running as it is.

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <array>
#include <type_traits>

#include "dryfit/dryfit.h"

namespace dryfit::released_names {

template <typename Value>
std::add_rvalue_reference_t<Value> any();

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NAMES(...) static_assert(!std::is_void_v<decltype(__VA_ARGS__)>)
#define GIVES(...) static_assert(kServesAs < decltype(__VA_ARGS__),
#define AS(...) __VA_ARGS__ >)
// NOLINTEND(bugprone-macro-parentheses)
template <typename Now, typename Released>
constexpr bool kServesAs =
    std::is_void_v<Released> || std::is_same_v<Now, Released> || std::is_convertible_v<Now, Released>;

#include "../released/0.1.0/surface.inc"

#undef NAMES
#undef GIVES
#undef AS

}  // namespace dryfit::released_names

namespace released_program {

/// One square matrix, with each of the release's pure virtual functions and no other.
class Matrix final : public dryfit::Model {
 public:
  Matrix(std::int64_t batch, c10::Device device)
      : weight_(at::randn({1024, 1024}, device).requires_grad_()), input_(at::randn({batch, 1024}, device)) {
    facts_.batch = batch;
  }

  [[nodiscard]] std::vector<dryfit::NamedTensor> parameters() const override { return {{"weight", weight_}}; }
  [[nodiscard]] std::vector<dryfit::NamedTensor> buffers() const override { return {}; }
  [[nodiscard]] std::vector<at::Tensor> inputs() const override { return {input_}; }
  [[nodiscard]] dryfit::ModelFacts facts() const override { return facts_; }
  [[nodiscard]] std::vector<dryfit::ModelPart> parts() const override { return {{"", {"Linear"}, parameters()}}; }
  void cast(c10::ScalarType /*dtype*/) override { throw dryfit::UsageError("no cast"); }
  void add_lora(std::int64_t rank) override { facts_.assumptions.push_back("lora " + std::to_string(rank)); }
  void enable_checkpointing() override { facts_.assumptions.emplace_back("all blocks"); }
  void checkpoint_first(std::int64_t blocks) override {
    facts_.assumptions.push_back("first " + std::to_string(blocks));
  }
  void parallelize(const std::string& /*kind*/, std::optional<c10::ScalarType> /*mixed*/) override {}
  void set_training(bool /*training*/) override {}
  void put_in_eval(const std::string& /*part*/) override {}
  void differentiate_inputs(bool wanted) override { input_.set_requires_grad(wanted); }
  at::Tensor loss(const std::vector<at::Tensor>& inputs) override { return inputs[0].mm(weight_).sum(); }
  void predict(const std::vector<at::Tensor>& inputs) override { static_cast<void>(inputs[0].mm(weight_)); }

 private:
  at::Tensor weight_;
  at::Tensor input_;
  dryfit::ModelFacts facts_;
};

class MatrixWorkload final : public dryfit::Workload {
 public:
  [[nodiscard]] std::string name() const override { return "released-matrix"; }
  [[nodiscard]] std::unique_ptr<dryfit::Model> build(const dryfit::Options& options,
                                                     c10::Device device) const override {
    return std::make_unique<Matrix>(options.batch, device);
  }
};

TEST(Released, AModelSubclassIsEstimated) {
  const dryfit::Estimate result = dryfit::estimate(MatrixWorkload(), {.batch = 8});
  EXPECT_EQ(result.flops.forward, 2 * 8 * 1024 * 1024);
  EXPECT_EQ(result.memory.at_peak_bytes.parameters, 4 * dryfit::kMiB);
  EXPECT_EQ(result.memory.at_peak_bytes.optimizer, 8 * dryfit::kMiB);
}

TEST(Released, TechniquesReachAModelSubclass) {
  const auto report = [](const dryfit::Options& options) { return to_json(estimate(MatrixWorkload(), options)); };
  EXPECT_NE(report({.lora = 4}).find("lora 4"), std::string::npos);
  EXPECT_NE(report({.checkpoint = true}).find("all blocks"), std::string::npos);
  EXPECT_NE(report({.checkpoint_blocks = 2}).find("first 2"), std::string::npos);
}

TEST(Released, AProgramOffersItsWorkloadOnTheCommandLine) {
  dryfit::register_workload(std::make_shared<MatrixWorkload>());
  const std::array words = {"program", "estimate", "released-matrix", "--batch", "8", "--json"};
  testing::internal::CaptureStdout();
  EXPECT_EQ(dryfit::cli::main(words.size(), words.data()), 0);
  EXPECT_NE(testing::internal::GetCapturedStdout().find("\"parameters\": 1048576"), std::string::npos);
}

}  // namespace released_program
