#pragma once

#include <cstddef>
#include <map>
#include <optional>

namespace shoal::detail {

/// A sum of products of symbols, with real coefficients and whole powers. Formulas that are written in
/// different ways have the same one.
class Polynomial {
 public:
  using Symbol = std::size_t;
  /// The power of each symbol, of which none is zero.
  using Powers = std::map<Symbol, int>;

  Polynomial(double constant = 0);
  Polynomial(Powers powers, double coefficient);
  static Polynomial of(Symbol symbol) { return {{{symbol, 1}}, 1}; }

  [[nodiscard]] const std::map<Powers, double>& terms() const { return terms_; }
  [[nodiscard]] double constant() const;
  /// Nothing unless it is a single term.
  [[nodiscard]] std::optional<Polynomial> inverse() const;
  /// Whether the coefficients differ by no more than writing them in f32 explains.
  [[nodiscard]] bool matches(const Polynomial& other) const { return (*this - other).terms_.empty(); }

  /// Terms that cancel to within that rounding are dropped.
  friend Polynomial operator+(Polynomial a, const Polynomial& b);
  friend Polynomial operator-(const Polynomial& a, const Polynomial& b) { return a + b * -1.0; }
  friend Polynomial operator*(const Polynomial& a, const Polynomial& b);

 private:
  void add_term(const Powers& powers, double coefficient);

  std::map<Powers, double> terms_;
};

}  // namespace shoal::detail
