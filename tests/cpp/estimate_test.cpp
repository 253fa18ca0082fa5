#include "dryfit/estimate.h"

#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "dryfit/checkpoint.h"
#include "dryfit/cli.h"
#include "dryfit/error.h"
#include "dryfit/module_workload.h"
#include "dryfit/registry.h"
#include "dryfit/rule.h"
#include "dryfit/units.h"
#include "dryfit/virtual_gpu.h"
#include "workload/optimizer.h"

namespace dryfit {
namespace {

TEST(VirtualGpuGuard, TracksAnyCodeAndIsGoneAfterAnException) {
  try {
    const VirtualGpu gpu("t4");
    const at::Tensor x = at::randn({512, 512}, at::device(at::kCUDA).requires_grad(true));
    x.sin().sum().backward();
    EXPECT_EQ(gpu.allocated_bytes(), 2 * kMiB);
    EXPECT_THROW(VirtualGpu("t4"), UsageError);
    static_cast<void>(x + at::ones({512}));
    FAIL() << "tensors on two devices were added";
  } catch (const c10::Error&) {
    EXPECT_EQ(VirtualGpu::current(), nullptr);
  }
  EXPECT_EQ(at::ones({3}).sum().item<float>(), 3);
}

TEST(VirtualGpuGuard, UsesARegisteredRule) {
  register_rule("aten::erfinv", {.run = [](Call& call) {
                  call.infer();
                  call.scratch(30 * kMiB);
                  call.work().flops = 7;
                }});
  const VirtualGpu gpu;
  at::empty({128}, at::kCUDA).erfinv();
  EXPECT_EQ(gpu.peak_allocated_bytes(), (30 * kMiB) + 1024);
  EXPECT_EQ(gpu.estimate().flops.forward, 7);
  register_rule("aten::erfinv", {});
}

TEST(EstimateInCpp, CountsTheTransformersProducts) {
  constexpr double kWidth = 256, kTokens = 128, kLayers = 4, kVocabulary = 8192;
  const double per_token = (kLayers * ((12 * kWidth * kWidth) + (2 * kTokens * kWidth))) + (kWidth * kVocabulary);
  for (const char* precision : {"fp32", "bf16-mixed", "fp16-mixed", "bf16"}) {
    const Estimate result = estimate("builtin:transformer", {.batch = 3, .seq = 128, .precision = precision});
    EXPECT_EQ(result.flops.forward, 2 * 3 * kTokens * per_token) << precision;
    EXPECT_EQ(result.flops.backward, 2 * result.flops.forward) << precision;
  }
}

TEST(EstimateInCpp, RunsEveryBuiltInModelWithEveryOptimizer) {
  for (const char* optimizer : {"none", "sgd", "sgd-momentum", "adam", "adamw", "rmsprop", "adagrad"}) {
    const Estimate result = estimate("small-cnn", {.optimizer = optimizer});
    EXPECT_EQ(result.model.activation_elements, 74'240) << optimizer;
  }
  EXPECT_EQ(estimate("resnet18").model.parameters, 11'689'512);
  EXPECT_EQ(estimate("deep-linear").model.parameters, 12 * 1025 * 1024);
  EXPECT_EQ(estimate("deep-conv").model.parameters, 9 * 64 * (3 + (10 * 64)));
}

TEST(EstimateInCpp, LeavesTheModuleAsItWas) {
  torch::nn::LSTM lstm(24, 40);
  lstm->eval();
  const at::Tensor input = at::randn({7, 3, 24});
  const at::Tensor before = std::get<0>(lstm(input));
  const auto factory = [&](const Options& /*options*/, c10::Device /*device*/) {
    return Program{.module = lstm.ptr(), .inputs = {input}, .forward = [&](const std::vector<at::Tensor>& inputs) {
                     return std::get<0>(lstm(inputs[0]));
                   }};
  };
  EXPECT_EQ(estimate(*make_workload("lstm", factory), {.precision = "fp16"}).flops.forward, 430'080);
  EXPECT_THROW(estimate(*make_workload("lstm", factory), {.checkpoint = true}), UsageError);
  EXPECT_FALSE(lstm->is_training());
  EXPECT_FALSE(lstm->parameters()[0].grad().defined());
  EXPECT_TRUE(std::get<0>(lstm(input)).equal(before));
}

TEST(EstimateInCpp, TheCommandFindsARegisteredWorkload) {
  register_workload(make_workload("mine", [](const Options& options, c10::Device device) {
    return make_program(torch::nn::Linear(10, 20), {at::randn({options.batch, 10}, device)});
  }));
  const std::array argv = {"dryfit", "estimate", "mine", "--batch", "5", "--json"};
  testing::internal::CaptureStdout();
  EXPECT_EQ(cli::main(argv.size(), argv.data()), 0);
  EXPECT_NE(testing::internal::GetCapturedStdout().find("\"forward\": 2000"), std::string::npos);
  EXPECT_THROW(estimate("hf:gpt2"), UsageError);
}

TEST(CheckpointInCpp, GivesTheSameGradientsThroughDropout) {
  torch::nn::Linear layer(16, 16);
  const TensorFunction block = [&](const at::Tensor& x) { return at::dropout(layer(x), 0.5, true).tanh(); };
  const at::Tensor input = at::randn({4, 16});
  std::vector<at::Tensor> gradients;
  for (const bool checkpointed : {false, true}) {
    at::manual_seed(1);
    layer->zero_grad();
    (checkpointed ? checkpoint(block, checkpoint(block, input)) : block(block(input))).sum().backward();
    gradients.push_back(layer->weight.grad().clone());
  }
  EXPECT_TRUE(gradients[0].allclose(gradients[1]));
}

TEST(BorrowedModule, KeepsAPendingGraphUsable) {
  torch::nn::Linear layer(8, 8);
  const at::Tensor loss = layer(at::randn({2, 8}).requires_grad_()).sum();
  estimate(layer, at::randn({2, 8}));
  loss.backward();
  EXPECT_TRUE(layer->bias.grad().equal(at::full({8}, 2.0)));
}

TEST(OptimizerInCpp, UpdatesAsTorchsOwnDoes) {
  namespace optim = torch::optim;
  const at::Tensor start = at::randn({50}, at::kDouble);
  const auto trained = [&](const auto& make_update) {
    at::Tensor weight = start.clone().requires_grad_();
    const auto update = make_update(weight);
    for (int step = 0; step < 4; ++step) {
      weight.mutable_grad() = (weight * step).cos().detach();
      update();
    }
    return weight;
  };
  const auto expect_same = [&]<typename Theirs>(const std::string& name, std::type_identity<Theirs>, auto settings) {
    const at::Tensor expected = trained([&](const at::Tensor& weight) {
      return [theirs = std::make_shared<Theirs>(std::vector{weight}, settings)] { theirs->step(); };
    });
    for (const std::string form : {"-looped", "-foreach", "-fused"}) {
      if (form == "-fused" && (name == "rmsprop" || name == "adagrad")) continue;
      const at::Tensor actual = trained([&](const at::Tensor& weight) {
        auto ours =
            std::make_shared<Optimizer>(parse_optimizer(name + form), std::vector<NamedTensor>{{"weight", weight}});
        return [ours] { ours->update(); };
      });
      EXPECT_TRUE(actual.allclose(expected, 0, 1e-9)) << name << form;
    }
  };
  expect_same("sgd", std::type_identity<optim::SGD>(), optim::SGDOptions(1e-3));
  expect_same("sgd-momentum", std::type_identity<optim::SGD>(), optim::SGDOptions(1e-3).momentum(0.9));
  expect_same("adam", std::type_identity<optim::Adam>(), optim::AdamOptions());
  expect_same("adamw", std::type_identity<optim::AdamW>(), optim::AdamWOptions());
  expect_same("rmsprop", std::type_identity<optim::RMSprop>(), optim::RMSpropOptions(1e-3));
  expect_same("adagrad", std::type_identity<optim::Adagrad>(), optim::AdagradOptions(1e-3));
}

}  // namespace
}  // namespace dryfit
