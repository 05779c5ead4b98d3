// Every sequence of up to three transforms, against the same thing written without them.

#include <array>

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

/// Elementwise functions of x [2, 2, 2, 3] are closed under every transform here, and a function of x is
/// known by its derivatives: `order` k of the base function is the expected result after k gradients.
Array base(const Array& x, int order) {
  const std::array<Array, 4> sine{sin(x), cos(x), -sin(x), -cos(x)};
  return x * sine[order % 4] + order * sine[(order + 3) % 4];
}

struct Transform {
  const char* name;
  Unary (*apply)(const Unary&);
  int derivatives = 0;
};

Unary gradient(const Unary& f) {
  return grad(Unary([=](const Array& x) { return sum(f(x)); }));
}

Unary scanned(const Unary& f) {
  return [=](const Array& x) {
    // Each result is handed on through the carry, so it comes out one step late.
    const auto [last, rest] =
        scan([&](const Array& carry, const Array& row) { return std::pair{f(row), carry}; }, x[0], x);
    return concatenate({slice_in_dim(rest, 1, x.shape(0)), expand_dims(last, 0)});
  };
}

Unary branched(const Unary& f) {
  return [=](const Array& x) {
    return cond(sum(x) > 0, f, Unary([&](const Array& v) { return 0.5 * f(v) + f(v) / 2; }), x);
  };
}

Unary with_own_rule(const Unary& f) {
  return custom_vjp(
      f, [=](const Array& x) { return std::pair{f(x), x}; },
      [=](const Array& x, const Array& cotangent) { return cotangent * gradient(f)(x); });
}

const std::array<Transform, 8> kTransforms{{
    {"jit", [](const Unary& f) { return Unary(jit(f)); }},
    {"vmap", [](const Unary& f) { return Unary(vmap(f, {.in_axes = {-1}, .out_axes = {-1}})); }},
    {"pmap", [](const Unary& f) { return Unary(pmap(f)); }},
    {"grad", gradient, 1},
    {"remat", [](const Unary& f) { return Unary(remat(f)); }},
    {"scan", scanned},
    {"cond", branched},
    {"custom_vjp", with_own_rule},
}};

void check_nestings(const Unary& function, int derivatives, const std::string& name, int levels_left) {
  const Array x = noise({2, 2, 2, 3}, 0, DType::f64);
  SCOPED_TRACE(name);
  EXPECT_NO_THROW(EXPECT_TRUE(all_close(function(x), base(x, derivatives), 1e-12)));
  if (levels_left == 0) return;
  for (const Transform& outer : kTransforms) {
    check_nestings(outer.apply(function), derivatives + outer.derivatives, outer.name + ("(" + name + ")"),
                   levels_left - 1);
  }
}

TEST(Nesting, EveryOrderOfThreeTransforms) {
  check_nestings([](const Array& x) { return x * sin(x); }, 0, "f", 3);
}

TEST(Nesting, InnerFunctionsCaptureOuterTracers) {
  const Array x = noise({2, 2, 3}, 1, DType::f64);
  for (const Transform& outer : kTransforms) {
    for (const Transform& inner : kTransforms) {
      // A rule of one's own covers arguments only.
      if (inner.apply == with_own_rule) continue;
      const auto function_using = [&](Unary (*apply)(const Unary&)) {
        return outer.apply([=](const Array& v) {
          const Array captured = mean(cos(v));
          return apply([&](const Array& u) { return captured * square(u); })(v);
        });
      };
      const auto plain = inner.derivatives == 1 ? gradient : [](const Unary& f) { return f; };
      SCOPED_TRACE(std::string(inner.name) + " in " + outer.name);
      EXPECT_NO_THROW(
          EXPECT_TRUE(all_close(function_using(inner.apply)(x), function_using(plain)(x), 1e-12)));
    }
  }
}

TEST(Nesting, GradientsOfNestedCapturesAreNotConfused) {
  // d/dx (x * d/dy (x + y)) is 1. Mistaking one differentiation for the other gives 2.
  const Unary outer = [](const Array& x) {
    return x * grad(Unary([&](const Array& y) { return x + y; }))(ones({}));
  };
  EXPECT_EQ(grad(outer)(ones({})).item<float>(), 1);
}

TEST(Nesting, CollectivesReachTheirAxisThroughEveryTransform) {
  const Array x = noise({2, 2, 3}, 2, DType::f64);
  const Unary share = [](const Array& v) { return psum(square(v), "i"); };
  const Array squares = broadcast_to(sum(square(x), 0), x.shape());
  for (const Transform& inner : kTransforms) {
    SCOPED_TRACE(inner.name);
    // Instances must agree on a branch that holds a collective.
    const Unary function = inner.apply != branched ? inner.apply(share) : [&](const Array& v) {
      return cond(psum(sum(v), "i") > 0, share, share, v);
    };
    const Array expected = inner.derivatives == 1 ? 4 * x : squares;
    EXPECT_NO_THROW(EXPECT_TRUE(all_close(vmap(function, {"i"})(x), expected, 1e-12)));
    EXPECT_NO_THROW(EXPECT_TRUE(all_close(pmap(function, {"i"})(x), expected, 1e-12)));
  }
}

TEST(Nesting, HessianByMappingAGradientOfAGradient) {
  const Array a = noise({3, 3});
  const Unary quadratic = [&](const Array& x) { return dot(x, matmul(a, x)); };
  const Unary hessian_times = [&](const Array& direction) {
    return grad(Unary([&](const Array& x) { return dot(grad(quadratic)(x), direction); }))(noise({3}, 1));
  };
  const Array identity = one_hot(arange(3), 3);
  EXPECT_TRUE(all_close(vmap(hessian_times)(identity), a + transpose(a)));
  EXPECT_TRUE(all_close(pmap(hessian_times)(identity), a + transpose(a)));
}

}  // namespace
}  // namespace shoal::test
