#include <numeric>

#include <gmock/gmock.h>
#include <zlib.h>

#include "shoal/data.h"
#include "shoal/manipulation.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using data::Split;
using ::testing::ElementsAre;
using namespace std::string_literals;

template <class Batch>
Batch read(const data::Source<Batch>& source, const std::vector<std::int64_t>& indices) {
  return source.read(indices);
}

std::vector<std::int32_t> integers(const Array& x) { return x.to_vector<std::int32_t>(); }

void write_gzip(const fs::path& path, const std::string& content) {
  gzFile file = gzopen(path.c_str(), "wb");
  ASSERT_EQ(gzwrite(file, content.data(), static_cast<unsigned>(content.size())), std::ssize(content));
  ASSERT_EQ(gzclose(file), Z_OK);
}

TEST(ArraySource, GathersRowsOfEveryLeaf) {
  const auto source = data::from_arrays(
      std::pair{Array(std::vector<float>{0, 1, 2, 3, 4, 5}, {3, 2}), array<std::int32_t>({7, 8, 9})});
  EXPECT_EQ(source.size, 3);
  const auto [x, y] = read(source, {2, 0, 2});
  EXPECT_TRUE(same_bits(x, Array(std::vector<float>{4, 5, 0, 1, 4, 5}, {3, 2})));
  EXPECT_THAT(integers(y), ElementsAre(9, 7, 9));
  EXPECT_TRUE(throws([&] { read(source, {3}); }, {"no example 3"}));
}

TEST(ArraySource, FingerprintFollowsTheContent) {
  const auto fingerprint = [](float last) { return data::from_arrays(array({1.0F, last})).fingerprint; };
  EXPECT_EQ(fingerprint(2), fingerprint(2));
  EXPECT_NE(fingerprint(2), fingerprint(3));
}

TEST(ArraySource, RefusesLeavesOfDifferentLengths) {
  const NamedArrays uneven{{"x", array({1.0F, 2.0F})}, {"y", array({1.0F})}};
  EXPECT_TRUE(throws([&] { data::from_arrays(uneven); }, {"\"y\" has 1 rows", "\"x\" has 2"}));
  EXPECT_TRUE(throws([&] { data::from_arrays(Array(1.0)); }, {"scalar"}));
}

class Idx : public ::testing::Test {
 protected:
  /// Image i of 20 is the two pixels (2i, 2i + 1), and has label i % 3.
  Idx() {
    std::string pixels(40, '\0');
    std::iota(pixels.begin(), pixels.end(), 0);
    for (int i = 0; i < 20; ++i) labels.push_back(static_cast<char>(i % 3));
    write_file(images_path, idx_file({20, 1, 2}, pixels));
    write_file(labels_path, idx_file({20}, labels));
  }

  [[nodiscard]] data::Images load(Split split = Split::training, std::int64_t classes = 0) const {
    return data::read_idx_folder(folder.path(), split, classes);
  }

  ScratchFolder folder;
  fs::path images_path = folder / "train-images-idx3-ubyte";
  fs::path labels_path = folder / "train-labels-idx1-ubyte";
  std::string labels;
};

TEST_F(Idx, LastTenthValidatesWithoutTestFiles) {
  const data::Images training = load();
  EXPECT_EQ(training.examples.size, 18);
  EXPECT_THAT(training.shape, ElementsAre(1, 2, 1));
  EXPECT_EQ(training.classes, 3);
  const data::Examples held_out = read(load(Split::validation).examples, {0, 1});
  EXPECT_THAT(integers(held_out.inputs), ElementsAre(36, 37, 38, 39));
  EXPECT_THAT(integers(held_out.targets), ElementsAre(0, 1));
}

TEST_F(Idx, TestFilesValidate) {
  write_file(folder / "t10k-images.idx3-ubyte", idx_file({1, 1, 2}, "\xff\x80"));
  write_file(folder / "t10k-labels.idx1-ubyte", idx_file({1}, "\2"));
  EXPECT_EQ(load().examples.size, 20);
  EXPECT_THAT(integers(read(load(Split::validation).examples, {0}).inputs), ElementsAre(255, 128));
}

TEST_F(Idx, GzipIsTheSameData) {
  const std::string plain = load().examples.fingerprint;
  const fs::path packed = images_path.string() + ".gz";
  write_gzip(packed, read_file(images_path));
  fs::remove(images_path);
  EXPECT_EQ(load().examples.fingerprint, plain);

  fs::resize_file(packed, fs::file_size(packed) - 4);
  EXPECT_TRUE(throws<DataLoss>([&] { std::ignore = load(); }, {packed, "truncated"}));
}

TEST_F(Idx, EveryTruncationIsRefused) {
  const std::string whole = read_file(images_path);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    write_file(images_path, whole.substr(0, size));
    EXPECT_TRUE(
        throws<DataLoss>([&] { std::ignore = load(); }, {images_path, size == 0 ? "empty" : "truncated"}));
  }
}

TEST_F(Idx, HugeExtentsAskForNoMemory) {
  write_file(images_path, idx_file({0xffffffff, 0xffffffff, 0xffffffff}, "ab"));
  EXPECT_TRUE(throws<DataLoss>([&] { std::ignore = load(); }, {"truncated"}));
}

TEST_F(Idx, NamesALabelOutOfRange) {
  EXPECT_TRUE(throws([&] { std::ignore = load(Split::training, 2); }, {labels_path, "label 2 of example 2"}));
  labels[7] = '\xc8';
  write_file(labels_path, idx_file({20}, labels));
  EXPECT_TRUE(throws([&] { std::ignore = load(); }, {"label 200 of example 7", "--classes 201"}));
  EXPECT_EQ(load(Split::training, 201).classes, 201);
}

TEST_F(Idx, NamesFilesThatAreMissingOrDoNotBelong) {
  write_file(labels_path, idx_file({19}, labels.substr(1)));
  EXPECT_TRUE(throws([&] { std::ignore = load(); }, {"20 images", "19 labels"}));
  EXPECT_TRUE(throws([&] { data::read_idx_images(labels_path); }, {"its shape is [19]"}));
  write_file(labels_path, "label\n1\n2\n");
  EXPECT_TRUE(throws([&] { std::ignore = load(); }, {"not an IDX file"}));
  fs::remove(labels_path);
  EXPECT_TRUE(throws([&] { std::ignore = load(); }, {"train-labels-idx1-ubyte is missing"}));
  EXPECT_TRUE(throws([&] { data::read_idx_folder(folder / "absent", Split::training); }, {"No such file"}));
}

class TextFile : public ::testing::Test {
 protected:
  [[nodiscard]] data::Text load(const std::string& content) const {
    return data::Text(write_file(folder / "text.txt", content));
  }

  /// The targets that count, in order.
  static std::string targets_of(const data::Text& text, const data::Source<data::Examples>& source) {
    std::vector<std::int32_t> tokens;
    for (std::int64_t row = 0; row < source.size; ++row) {
      const data::Examples example = read(source, {row});
      const std::vector<std::int32_t> targets = integers(example.targets);
      const std::vector<std::int32_t> mask = integers(example.mask);
      for (std::size_t i = 0; i < targets.size(); ++i) {
        if (mask[i] != 0) tokens.push_back(targets[i]);
      }
    }
    return text.vocabulary().decode(tokens);
  }

  ScratchFolder folder;
};

TEST_F(TextFile, TrainsOnNineTenthsAndScoresTheRestOnce) {
  const data::Text text = load("abcdefghijklmnopqrstuvwxyz0äπ€");
  EXPECT_EQ(text.size(), 30);
  const auto training = text.training(4);
  const data::Examples last = read(training, {training.size - 1});
  EXPECT_EQ(text.vocabulary().decode(integers(last.inputs)), "wxyz");
  EXPECT_EQ(text.vocabulary().decode(integers(last.targets)), "xyz0");
  for (const std::int64_t context : {1, 2, 3, 64})
    EXPECT_EQ(targets_of(text, text.validation(context)), "äπ€");
  EXPECT_EQ(targets_of(text, text.whole(7)), "bcdefghijklmnopqrstuvwxyz0äπ€");
}

TEST_F(TextFile, ByteOrderMarkAndLineEndsDoNotMatter) {
  const std::string plain = load("one\ntwo\n").training(2).fingerprint;
  EXPECT_EQ(load("\xEF\xBB\xBFone\r\ntwo\r\n").training(2).fingerprint, plain);
  EXPECT_EQ(load("one\rtwo\r").training(2).fingerprint, plain);
  EXPECT_NE(load("two\none\n").training(2).fingerprint, plain);
}

TEST_F(TextFile, AnEncodingIsToldByItsMarkOrByName) {
  const std::string plain = load("café\n").whole(2).fingerprint;
  EXPECT_EQ(load("\xFF\xFE\x63\0a\0f\0\xE9\0\n\0"s).whole(2).fingerprint, plain);
  EXPECT_EQ(data::Text(write_file(folder / "old.txt", "caf\xE9\r\n"), {}, {.encoding = "latin1"})
                .whole(2)
                .fingerprint,
            plain);
}

TEST_F(TextFile, ManyFilesAndManyMegabytesAreReadWhole) {
  std::string first;
  for (int line = 0; first.size() < std::size_t{5} << 20; ++line)
    first += "ünë " + std::to_string(line * 7) + std::string(200, '.') + "\n";
  write_file(folder / "parts/1.txt", first + "end");
  write_file(folder / "parts/2/empty.txt", "");
  write_file(folder / "parts/2/last.txt", "of it");
  const data::Text text(folder / "parts");
  EXPECT_TRUE(targets_of(text, text.whole(100'003)) == first.substr(2) + "end\nof it");
  const std::string twice = folder / "parts/1.txt";
  EXPECT_TRUE(throws([&] { data::Text(std::vector{twice, twice}); }, {"1.txt is named twice"}));
  EXPECT_TRUE(throws([&] { data::Text(twice, data::Vocabulary("ünë .0123456789\n")); },
                     {"1.txt:" + std::to_string(std::ranges::count(first, '\n') + 1), "\"e\""}));
}

TEST(JoinedSources, GiveAnyRowsOfAllPartsAndRefuseUnlikeOnes) {
  const auto part = [](const std::vector<int>& values, std::int64_t width = 1) {
    const Array all = array(values);
    return data::from_arrays(data::Examples{broadcast_to(expand_dims(all, 1), {all.size(), width}), all});
  };
  const auto joined = data::join({part({1, 2}), {}, part({3, 4, 5})});
  const data::Examples batch = read(joined, {4, 0, 2, 4, 1});
  EXPECT_THAT(integers(batch.inputs), ElementsAre(5, 1, 3, 5, 2));
  EXPECT_THAT(integers(batch.targets), ElementsAre(5, 1, 3, 5, 2));
  EXPECT_TRUE(throws([&] { data::join({part({1}), part({2}, 2)}); }, {"i32[1]", "i32[2]"}));
}

TEST_F(TextFile, HoldsMoreCharactersThanAByteCounts) {
  std::string content;
  for (unsigned code = 0x100; code < 0x300; ++code) {
    content += {static_cast<char>(0xC0U | code >> 6U), static_cast<char>(0x80U | (code & 0x3FU))};
  }
  const data::Text text = load(content);
  EXPECT_EQ(text.vocabulary().size(), 512);
  EXPECT_EQ(targets_of(text, text.whole(100)), content.substr(2));
}

TEST_F(TextFile, NamesWhatIsWrong) {
  const auto refuses = [&](const std::string& content, const std::vector<std::string>& fragments) {
    return throws([&] { std::ignore = load(content).training(8); }, fragments);
  };
  EXPECT_TRUE(refuses("", {"text.txt", "empty"}));
  EXPECT_TRUE(refuses("fine\ncaf\xE9\n", {"text.txt:2", "UTF-8", "--encoding"}));
  EXPECT_TRUE(refuses("cut inside \xE2\x82", {"text.txt:1", "UTF-8"}));
  EXPECT_TRUE(refuses("h\0i\0"s, {"UTF-16"}));
  EXPECT_TRUE(refuses("short", {"context of 8"}));
  EXPECT_TRUE(
      throws([&] { data::Text(write_file(folder / "other.txt", "ab\nbä"), data::Vocabulary("ab\n")); },
             {"other.txt:2", "\"ä\" (U+00E4)"}));
}

}  // namespace
}  // namespace shoal::test
