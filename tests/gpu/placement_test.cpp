// What crosses between the host, a card, and other users of that card.

#include <thread>

#include "gpu/helpers.h"
#include "shoal/deferred.h"
#include "shoal/ensemble.h"
#include "shoal/evaluation.h"
#include "shoal/interop.h"
#include "shoal/models.h"

namespace shoal::test {
namespace {

template <class Work>
std::int64_t bytes_sent_by(const Work& work) {
  const std::int64_t before = memory_counters().bytes_to_devices;
  work();
  return memory_counters().bytes_to_devices - before;
}

TEST(Placement, GenerationSendsOnlyTokens) {
  for (const std::string kind : {"gpt", "lstm"}) {
    const models::Spec spec{
        .kind = kind, .outputs = 16, .layers = 1, .heads = kind == "gpt" ? 2 : 0, .width = 16, .context = 8};
    models::Generator generator(defer([&] { return models::Network::init(random::key(0), spec); }), {1, 2},
                                {.temperature = 0});
    generator.next();
    // A token and its position count when they are made and when they are sent.
    constexpr std::int64_t kBytesOfToken = 16;
    for (std::int64_t length = 3; length < 11; ++length) {
      const std::int64_t read = kind == "gpt" && length > spec.context ? spec.context : 1;
      EXPECT_EQ(bytes_sent_by([&] { generator.next(); }), read * kBytesOfToken) << kind;
    }
  }
}

TEST(Placement, EvaluatingPredictingAndServingSendAModelOnce) {
  const Array weights = drawn_array({4, 1000});
  const auto size = static_cast<std::int64_t>(weights.nbytes());
  const auto source = data::from_arrays(drawn_array({12, 4}));
  const auto forward = [](const Array& model, const Array& x) { return sum(matmul(x, model), 1, true); };
  const auto loss = [&](const Array& model, const Array& x) {
    return nn::squared_error(forward(model, x), zeros({x.shape(0), 1}));
  };
  const EvaluationOptions options{.batch = 2, .devices = {gpu()}};
  EXPECT_EQ(bytes_sent_by([&] { evaluate(weights, loss, source, options); }) / size, 1);
  EXPECT_EQ(bytes_sent_by([&] { predict(weights, forward, source, options); }) / size, 1);
  const auto serve = [&] {
    const serve::Ensemble served({serve::Member::of("model", {DType::f32, {4}}, weights, forward)});
    for (unsigned seed = 0; seed < 3; ++seed) served(drawn_array({2, 4}, seed));
  };
  EXPECT_EQ(bytes_sent_by(serve) / size, 1);
}

TEST(Placement, FirstWeightsAreDrawnOnTheHost) {
  const auto draw = [] { return random::normal(random::fold_in(random::key(3), 1), {200, 200}) * 0.02; };
  // Setting a limit starts the peak anew.
  gpu().limit_memory(0);
  const Array drawn = device_get(defer(draw));
  EXPECT_EQ(gpu().memory().peak, gpu().memory().in_use);
  set_default_devices({cpu()});
  EXPECT_TRUE(same_bits(drawn, draw()));
  set_default_devices({});
}

TEST(Placement, MemoryOnACardIsSharedBothWaysAndNeverWritten) {
  const Array values = drawn_array({3, 50});
  Array owner = device_put(values, gpu());
  const std::shared_ptr<const std::byte> lent = interop::lend(owner);
  const auto negated = jit([](const Array& x) { return -x; }, {.donate_argnums = {0}});
  owner = negated(owner);
  Array borrowed;
  EXPECT_EQ(bytes_sent_by([&] { borrowed = interop::borrow(DType::f32, {3, 50}, lent, gpu()); }), 0);
  EXPECT_EQ(interop::lend(borrowed), lent);
  EXPECT_TRUE(same_bits(negated(borrowed), -values));
  EXPECT_TRUE(same_bits(interop::borrow(DType::f32, {50}, {lent, lent.get() + 200}, gpu()) + 0, values[1]));
  EXPECT_TRUE(throws([&] { interop::lend(values); }, {"cpu:0 is no GPU"}));
}

TEST(Placement, AThreadKeepsItsCudaContext) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto get_current = reinterpret_cast<int (*)(void**)>(dlsym(driver, "cuCtxGetCurrent"));
  std::thread([&] {
    const auto expect_none_after = [&](const char* what) {
      int unset = 0;
      void* context = &unset;
      EXPECT_EQ(get_current(&context), 0);
      EXPECT_EQ(context, nullptr) << what;
    };
    Array x = device_put(drawn_array({1, 16, 2, 8}, 0, DType::bf16), devices()[1]);
    expect_none_after("a copy");
    x = attention(x, x, x);
    expect_none_after("an op");
    x = jit([](const Array& y) { return y + y; })(x);
    expect_none_after("a program");
    pmap([](const Array& y) { return psum(y, "i"); }, {.axis_name = "i"})(drawn_array({2, 5}));
    expect_none_after("a collective");
    x = device_get(x);
    gpu().limit_memory(0);
    expect_none_after("freeing");
  }).join();
}

}  // namespace
}  // namespace shoal::test
