// Every processor with FMA has to give these very checksums. They change only when the order of a sum or a
// model's recipe does, and then `make check-arm` has to agree with the new ones before they go in.

#include <random>
#include <span>

#include <gtest/gtest.h>
#include <zlib.h>

#include "shoal/core.h"
#include "shoal/tasks.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {
namespace {

std::uint32_t checksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// The engine of the standard library gives the same numbers everywhere, which its distributions need not.
std::string random_bytes(std::size_t count, char first, unsigned kinds) {
  std::mt19937 generator(count);
  std::string bytes(count, first);
  for (char& byte : bytes) byte = static_cast<char>(byte + generator() % kinds);
  return bytes;
}

class SameBits : public ::testing::Test {
 protected:
  void SetUp() override {
    if (devices().front().description().ends_with("baseline")) GTEST_SKIP() << "this processor has no FMA";
  }

  std::string images() {
    constexpr std::uint32_t kCount = 80;
    constexpr std::uint32_t kSide = 28;
    write_file(folder_ / "images/train-images-idx3-ubyte",
               idx_file({kCount, kSide, kSide}, random_bytes(kCount * kSide * kSide, 0, 256)));
    write_file(folder_ / "images/train-labels-idx1-ubyte", idx_file({kCount}, random_bytes(kCount, 0, 10)));
    return folder_ / "images";
  }

  std::string text() { return write_file(folder_ / "text.txt", random_bytes(4000, 'a', 26)); }

  std::uint32_t checksum_after_training(Settings settings) {
    settings.insert({{"steps", 3}, {"batch", 4}, {"seed", 7}});
    tasks::train({.settings = settings, .out = folder_ / "run"});
    return checksum(read_file(folder_ / "run/model.safetensors"));
  }

 private:
  ScratchFolder folder_;
};

TEST_F(SameBits, Mlp) {
  EXPECT_EQ(checksum_after_training({{"model", "mlp"}, {"data", images()}}), 3407691140U);
}

TEST_F(SameBits, Cnn) {
  EXPECT_EQ(checksum_after_training({{"model", "cnn"}, {"data", images()}}), 2026952654U);
}

TEST_F(SameBits, Resnet) {
  EXPECT_EQ(checksum_after_training(
                {{"model", "resnet18"}, {"data", images()}, {"width", 32}, {"hidden", "32,32,48,48"}}),
            2484553470U);
}

TEST_F(SameBits, GptWithDropout) {
  EXPECT_EQ(checksum_after_training({{"model", "gpt-tiny"}, {"data", text()}, {"dropout", 0.1}}),
            1249811812U);
}

TEST_F(SameBits, Lstm) {
  EXPECT_EQ(checksum_after_training({{"model", "lstm"}, {"data", text()}, {"context", 24}}), 2286942224U);
}

TEST_F(SameBits, Llama) {
  EXPECT_EQ(checksum_after_training(
                {{"model", "llama-tiny"}, {"data", text()}, {"layers", 2}, {"context", 40}, {"kv-heads", 2}}),
            795662126U);
}

TEST_F(SameBits, FunctionsAndSumsOfAnyLength) {
  const Array x = random::normal(random::key(1), {7, 1013}) * 3;
  const Array positive = abs(x) + 0.001;
  const Array weights = random::normal(random::key(2), {45, 1013});
  const auto rowwise =
      jit(batch_invariant([](const Array& a, const Array& b) { return matmul(a, transpose(b)); }));
  std::string bytes;
  for (const Array& y : {sin(x * 1e4),
                         cos(x),
                         tan(x),
                         exp(x),
                         expm1(x),
                         log(positive),
                         log1p(positive),
                         pow(positive, x),
                         atan2(x, positive),
                         erf(x),
                         erfc(x),
                         erf_inv(tanh(x)),
                         rsqrt(positive),
                         sigmoid(x),
                         silu(x),
                         exact_gelu(x),
                         softplus(x),
                         sum(x),
                         sum(x, 0),
                         sum(x, 1),
                         prod(1 + x / 100, 1),
                         cumsum(x, 1),
                         softmax(x, 1),
                         matmul(x[0], x[1]),
                         rowwise(x, weights),
                         rowwise(x, astype(weights, DType::bf16))}) {
    const std::vector<std::byte> own = bytes_of(y);
    bytes.append(reinterpret_cast<const char*>(own.data()), own.size());
  }
  EXPECT_EQ(checksum(bytes), 1673513500U);
}

TEST(Batches, ChangeNoBitOfAnExample) {
  const Array images = random::normal(random::key(0), {9, 12, 12, 32});
  const Array kernel = random::normal(random::key(1), {3, 3, 32, 48}) / 16;
  const Array wide = random::normal(random::key(2), {6912, 130}) / 64;
  const Array stored_transposed = random::normal(random::key(3), {70, 130});
  const auto forward = jit([&](const Array& x) {
    const Array features = reshape(relu(conv2d(x, kernel, {.padding = Padding::same()})), {x.shape(0), -1});
    const Array hidden =
        matmul(layer_norm(matmul(features, wide), ones({130}), zeros({130})), transpose(stored_transposed));
    return concatenate({hidden, matmul(hidden, reshape(slice_in_dim(wide[0], 0, 70), {70, 1}))}, 1);
  });
  const Array all = forward(images);
  for (const std::int64_t count : {1, 2, 3, 8})
    EXPECT_TRUE(same_bits(forward(slice_in_dim(images, 0, count)), slice_in_dim(all, 0, count))) << count;
}

}  // namespace
}  // namespace shoal::test
