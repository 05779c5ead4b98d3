#include "shoal/weights.h"

#include <gmock/gmock.h>

#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {
namespace {

using namespace std::string_literals;

class WeightsFile : public ::testing::Test {
 protected:
  [[nodiscard]] Weights load_foreign(const std::string& header, const std::string& data) const {
    const std::uint64_t length = header.size();
    return load_weights(
        write_file(path, std::string(reinterpret_cast<const char*>(&length), 8) + header + data));
  }

  ScratchFolder folder;
  std::filesystem::path path = folder / "weights.safetensors";
};

TEST_F(WeightsFile, KeepsEveryDTypeAndShape) {
  Weights saved{
      {{"scalar", full({}, 3)}, {"empty", zeros({0, 2})}, {"view", transpose(reshape(arange(6), {2, 3}))}},
      {{"note", "größe \"1\"\n"}}};
  for (const DType dtype : {DType::boolean, DType::u8, DType::u32, DType::i32, DType::i64, DType::bf16,
                            DType::f16, DType::f32, DType::f64}) {
    saved.arrays[std::string(name_of(dtype))] = astype(arange(3), dtype);
  }
  save_weights(path, saved);
  const Weights loaded = load_weights(path);
  EXPECT_EQ(loaded.metadata, saved.metadata);
  ASSERT_EQ(tree_paths(loaded.arrays), tree_paths(saved.arrays));
  for (const auto& [name, array] : saved.arrays)
    EXPECT_TRUE(same_bits(loaded.arrays.at(name), array)) << name;

  save_weights(folder / "again", loaded);
  EXPECT_EQ(read_file(folder / "again"), read_file(path));
  EXPECT_EQ(snapshot(folder.path()).size(), 2);
}

TEST_F(WeightsFile, NoticesEveryTruncationAndEveryFlippedBit) {
  save_weights(path, {{{"a", array({1.0F, 2.0F})}, {"b", array<std::int32_t>({3, 4})}}, {{"key", "value"}}});
  const std::string whole = read_file(path);
  for (std::size_t i = 0; i < whole.size(); ++i) {
    EXPECT_TRUE(throws<DataLoss>([&] { load_weights(write_file(path, whole.substr(0, i))); }, {path})) << i;
    std::string flipped = whole;
    flipped[i] = static_cast<char>(flipped[i] ^ (1 << i % 8));
    EXPECT_TRUE(throws<DataLoss>([&] { load_weights(write_file(path, flipped)); }, {path})) << flipped;
  }
}

TEST_F(WeightsFile, ReadsFilesOfOtherPrograms) {
  const Weights loaded = load_foreign(
      R"({"b":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"a":{"dtype":"F32","shape":[],"data_offsets":[2,6]}})",
      "\1\2\0\0\xc0\x3f"s);
  EXPECT_EQ(loaded.arrays.at("a").item<float>(), 1.5F);
  EXPECT_THAT(loaded.arrays.at("b").to_vector<std::int32_t>(), ::testing::ElementsAre(1, 2));
}

TEST_F(WeightsFile, RefusesHeadersThatLie) {
  for (const std::string entry : {R"("dtype":"U8","shape":[3],"data_offsets":[0,2])",
                                  R"("dtype":"U8","shape":[-2],"data_offsets":[0,2])",
                                  R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])",
                                  R"("dtype":"U8","shape":[999999999999],"data_offsets":[0,999999999999])",
                                  R"("dtype":"U8","shape":[1],"data_offsets":[1,2])",
                                  R"("dtype":"BOOL","shape":[2],"data_offsets":[0,2])",
                                  R"("dtype":"I16","shape":[1],"data_offsets":[0,2])",
                                  R"("dtype":"U8","shape":[[[[2]]]],"data_offsets":[0,2])"}) {
    EXPECT_TRUE(
        throws<DataLoss>([&] { std::ignore = load_foreign("{\"a\":{" + entry + "}}", "\1\2"); }, {path}))
        << entry;
  }
}

TEST_F(WeightsFile, AFailedSaveLeavesTheOldFile) {
  save_weights(path, {{{"a", array({1.0F})}}});
  const auto before = snapshot(folder.path());
  EXPECT_TRUE(throws([&] { save_weights(path, {{{"a", array({2.0F})}}, {{"key", "\xff"}}}); }, {"UTF-8"}));
  EXPECT_EQ(snapshot(folder.path()), before);
}

}  // namespace
}  // namespace shoal::test
