#include "compile/polynomial.h"

#include <cmath>
#include <utility>

namespace shoal::detail {

Polynomial::Polynomial(double constant) : Polynomial({}, constant) {}

Polynomial::Polynomial(Powers powers, double coefficient) {
  if (coefficient != 0) terms_.emplace(std::move(powers), coefficient);
}

double Polynomial::constant() const { return terms_.contains({}) ? terms_.at({}) : 0; }

std::optional<Polynomial> Polynomial::inverse() const {
  if (terms_.size() != 1) return std::nullopt;
  Powers powers = terms_.begin()->first;
  for (auto& [symbol, power] : powers) power = -power;
  return Polynomial(powers, 1 / terms_.begin()->second);
}

void Polynomial::add_term(const Powers& powers, double coefficient) {
  constexpr double kRounding = 5e-7;
  double& sum = terms_[powers];
  sum += coefficient;
  if (std::isfinite(sum) && std::abs(sum) <= kRounding * std::abs(coefficient)) terms_.erase(powers);
}

Polynomial operator+(Polynomial a, const Polynomial& b) {
  for (const auto& [powers, coefficient] : b.terms_) a.add_term(powers, coefficient);
  return a;
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  Polynomial product;
  for (const auto& [left, left_coefficient] : a.terms_) {
    for (const auto& [right, right_coefficient] : b.terms_) {
      Polynomial::Powers powers = left;
      for (const auto& [symbol, power] : right) {
        powers[symbol] += power;
        if (powers[symbol] == 0) powers.erase(symbol);
      }
      product.add_term(powers, left_coefficient * right_coefficient);
    }
  }
  return product;
}

}  // namespace shoal::detail
