// A program's own subclasses of Model and Workload.

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <array>

#include "dryfit/dryfit.h"

namespace own_model {

/// One square matrix.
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
  void apply_technique(const std::string& name, const std::string& value) override {
    if (name == "liger") Model::apply_technique(name, value);
    facts_.assumptions.push_back("applied " + name + "=" + value);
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
  [[nodiscard]] std::string name() const override { return "own-matrix"; }
  [[nodiscard]] std::unique_ptr<dryfit::Model> build(const dryfit::Options& options,
                                                     c10::Device device) const override {
    return std::make_unique<Matrix>(options.batch, device);
  }
};

TEST(OwnModel, AModelSubclassIsEstimated) {
  const dryfit::Estimate result = dryfit::estimate(MatrixWorkload(), {.batch = 8});
  EXPECT_EQ(result.flops.forward, 2 * 8 * 1024 * 1024);
  EXPECT_EQ(result.memory.at_peak_bytes.parameters, 4 * dryfit::kMiB);
  EXPECT_EQ(result.memory.at_peak_bytes.optimizer, 8 * dryfit::kMiB);
}

TEST(OwnModel, TechniquesReachAModelSubclass) {
  const auto report = [](const dryfit::Options& options) { return to_json(estimate(MatrixWorkload(), options)); };
  EXPECT_NE(report({.lora = 4}).find("applied lora=4"), std::string::npos);
  EXPECT_NE(report({.checkpoint = true}).find("applied checkpoint="), std::string::npos);
  EXPECT_NE(report({.checkpoint_blocks = 2}).find("applied checkpoint-blocks=2"), std::string::npos);
  EXPECT_THROW(report({.liger = true}), dryfit::UsageError);
}

TEST(OwnModel, AProgramOffersItsWorkloadOnTheCommandLine) {
  dryfit::register_workload(std::make_shared<MatrixWorkload>());
  const std::array words = {"program", "estimate", "own-matrix", "--batch", "8", "--json"};
  testing::internal::CaptureStdout();
  EXPECT_EQ(dryfit::cli::main(words.size(), words.data()), 0);
  EXPECT_NE(testing::internal::GetCapturedStdout().find("\"parameters\": 1048576"), std::string::npos);
}

}  // namespace own_model
