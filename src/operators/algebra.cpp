// The operators that are made of other operators. Their parameters are those of their parts, in order.

#include "operators/algebra.h"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include "dryfit/error.h"
#include "operators/checks.h"

namespace dryfit::operators {
namespace {

Tensors joined(Tensors first, const Tensors& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class Pair : public LinearOperator {
 public:
  Pair(const Operator& left, const Operator& right, Structure structure)
      : LinearOperator(left->rows(), right->columns(), joined(left->parameters(), right->parameters()), structure,
                       left->options()),
        left_(left),
        right_(right) {}

 protected:
  [[nodiscard]] Tensors of_left(const Tensors& all) const { return {all.begin(), boundary(all)}; }
  [[nodiscard]] Tensors of_right(const Tensors& all) const { return {boundary(all), all.end()}; }

  Operator left_;
  Operator right_;

 private:
  [[nodiscard]] Tensors::const_iterator boundary(const Tensors& all) const {
    return all.begin() + std::ssize(left_->parameters());
  }
};

class Sum final : public Pair {
 public:
  using Pair::Pair;

  [[nodiscard]] at::Tensor apply(const Tensors& all, const at::Tensor& vector) const override {
    const at::Tensor first = left_->apply(of_left(all), vector);
    return first + right_->apply(of_right(all), vector);
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& all, const at::Tensor& vector) const override {
    const at::Tensor first = left_->apply_transposed(of_left(all), vector);
    return first + right_->apply_transposed(of_right(all), vector);
  }
};

class Composition final : public Pair {
 public:
  using Pair::Pair;

  [[nodiscard]] at::Tensor apply(const Tensors& all, const at::Tensor& vector) const override {
    return left_->apply(of_left(all), right_->apply(of_right(all), vector));
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& all, const at::Tensor& vector) const override {
    return right_->apply_transposed(of_right(all), left_->apply_transposed(of_left(all), vector));
  }
  [[nodiscard]] Solver factorize(const Tensors& all) const override {
    if (left_->columns() < rows()) {
      throw Error(
          fmt::format("The operator is singular: it has size {} but rank {} at most.", rows(), left_->columns()));
    }
    if (left_->columns() > rows()) return {};
    const Solver outer = left_->factorize(of_left(all));
    const Solver inner = outer ? right_->factorize(of_right(all)) : Solver();
    if (!inner) return {};
    return [outer, inner](const at::Tensor& b, bool transposed) {
      return transposed ? outer(inner(b, true), true) : inner(outer(b, false), false);
    };
  }
};

/// Without a fixed factor, its first parameter is the factor.
class Scaled final : public LinearOperator {
 public:
  Scaled(const Operator& inner, Tensors parameters, Structure structure, std::optional<c10::Scalar> fixed)
      : LinearOperator(inner->rows(), inner->columns(), std::move(parameters), structure, inner->options()),
        inner_(inner),
        fixed_(std::move(fixed)) {}

  [[nodiscard]] at::Tensor apply(const Tensors& all, const at::Tensor& vector) const override {
    return times_factor(all, inner_->apply(of_inner(all), vector));
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& all, const at::Tensor& vector) const override {
    return times_factor(all, inner_->apply_transposed(of_inner(all), vector));
  }
  [[nodiscard]] Solver factorize(const Tensors& all) const override {
    const Solver inner = inner_->factorize(of_inner(all));
    if (!inner) return {};
    return [inner, all, fixed = fixed_](const at::Tensor& b, bool transposed) {
      return fixed ? inner(b, transposed) / *fixed : inner(b, transposed) / all[0];
    };
  }

 private:
  [[nodiscard]] Tensors of_inner(const Tensors& all) const { return {all.begin() + (fixed_ ? 0 : 1), all.end()}; }
  [[nodiscard]] at::Tensor times_factor(const Tensors& all, const at::Tensor& vector) const {
    return fixed_ ? vector * *fixed_ : vector * all[0];
  }

  Operator inner_;
  std::optional<c10::Scalar> fixed_;
};

/// Another operator with other parameters or structure, and perhaps transposed.
class Restated final : public LinearOperator {
 public:
  Restated(const Operator& inner, Tensors parameters, Structure structure, at::TensorOptions like, bool flipped = false)
      : LinearOperator(flipped ? inner->columns() : inner->rows(), flipped ? inner->rows() : inner->columns(),
                       std::move(parameters), structure, like),
        inner_(inner),
        flipped_(flipped) {}

  [[nodiscard]] at::Tensor apply(const Tensors& all, const at::Tensor& vector) const override {
    return flipped_ ? inner_->apply_transposed(all, vector) : inner_->apply(all, vector);
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& all, const at::Tensor& vector) const override {
    return flipped_ ? inner_->apply(all, vector) : inner_->apply_transposed(all, vector);
  }
  [[nodiscard]] Solver factorize(const Tensors& all) const override {
    Solver inner = inner_->factorize(all);
    if (!inner || !flipped_) return inner;
    return [inner](const at::Tensor& b, bool transposed) { return inner(b, !transposed); };
  }

 private:
  Operator inner_;
  bool flipped_;
};

class Conjugated final : public LinearOperator {
 public:
  explicit Conjugated(const Operator& inner)
      : LinearOperator(inner->rows(), inner->columns(), inner->parameters(), inner->structure(), inner->options()),
        inner_(inner) {}

  [[nodiscard]] at::Tensor apply(const Tensors& all, const at::Tensor& vector) const override {
    return inner_->apply(all, vector.conj()).conj().resolve_conj();
  }
  [[nodiscard]] at::Tensor apply_transposed(const Tensors& all, const at::Tensor& vector) const override {
    return inner_->apply_transposed(all, vector.conj()).conj().resolve_conj();
  }
  [[nodiscard]] Solver factorize(const Tensors& all) const override {
    const Solver inner = inner_->factorize(all);
    if (!inner) return {};
    return [inner](const at::Tensor& b, bool transposed) { return inner(b.conj(), transposed).conj(); };
  }

 private:
  Operator inner_;
};

void check_complex(const LinearOperator& scaled) {
  if (c10::isComplexType(scaled.options().dtype().toScalarType())) return;
  throw UsageError(fmt::format("A complex factor needs a complex operator, but this is {}.", describe(scaled)));
}

void check_pair(const LinearOperator& left, const LinearOperator& right, bool shapes_fit, std::string_view verb) {
  if (shapes_fit && left.options().dtype() == right.options().dtype() &&
      left.options().device().type() == right.options().device().type()) {
    return;
  }
  throw UsageError(
      fmt::format("Cannot {} an operator of {} and one of {}: their shapes, dtypes and devices must match.", verb,
                  describe(left), describe(right)));
}

}  // namespace

Operator sum(const Operator& left, const Operator& right) {
  check_pair(*left, *right, left->rows() == right->rows() && left->columns() == right->columns(), "add");
  return std::make_shared<Sum>(left, right,
                               left->structure() == right->structure() ? left->structure() : Structure::general);
}

Operator product(const Operator& left, const Operator& right) {
  check_pair(*left, *right, left->columns() == right->rows(), "multiply");
  return std::make_shared<Composition>(left, right, Structure::general);
}

Operator scale(const Operator& inner, double factor) {
  return std::make_shared<Scaled>(inner, inner->parameters(), factor > 0 ? inner->structure() : Structure::general,
                                  factor);
}

Operator scale(const Operator& inner, std::complex<double> factor) {
  check_complex(*inner);
  return std::make_shared<Scaled>(inner, inner->parameters(), Structure::general, c10::complex<double>(factor));
}

Operator scale(const Operator& inner, const at::Tensor& factor) {
  check_dimensions(factor, 0, "An operator's factor");
  if (factor.is_complex()) check_complex(*inner);
  return std::make_shared<Scaled>(inner, joined({factor.to(inner->options())}, inner->parameters()), Structure::general,
                                  std::nullopt);
}

Operator transpose(const Operator& inner) {
  Structure structure = inner->structure();
  if (inner->structure() == Structure::lower_triangular) structure = Structure::upper_triangular;
  if (inner->structure() == Structure::upper_triangular) structure = Structure::lower_triangular;
  return std::make_shared<Restated>(inner, inner->parameters(), structure, inner->options(), /*flipped=*/true);
}

Operator adjoint(const Operator& inner) { return transpose(std::make_shared<Conjugated>(inner)); }

Operator rebind(const Operator& inner, Tensors parameters, at::TensorOptions like) {
  const auto same_shape = [](const at::Tensor& given, const at::Tensor& own) {
    return given.defined() && given.sizes() == own.sizes();
  };
  if (!std::ranges::equal(parameters, inner->parameters(), same_shape)) {
    throw UsageError(fmt::format("The new parameters must match the operator's own {} in number and shape.",
                                 inner->parameters().size()));
  }
  return std::make_shared<Restated>(inner, std::move(parameters), inner->structure(), like);
}

Operator with_parameters(const Operator& inner, Tensors parameters) {
  return rebind(inner, std::move(parameters), inner->options());
}

Operator positive_definite(const Operator& inner) {
  return std::make_shared<Restated>(inner, inner->parameters(), Structure::positive_definite, inner->options());
}

}  // namespace dryfit::operators
