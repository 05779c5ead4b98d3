// The readers of files, their limits, and their properties under seeded random input.

#include <algorithm>
#include <cmath>
#include <set>

#include "input/fixture.h"
#include "input/parsers.h"
#include "io/limits.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/npy.h"
#include "shoal/tables.h"
#include "shoal/tfrecord.h"

namespace shoal::test {
namespace {

using namespace data;
using ::testing::ElementsAre;

TEST_F(Formats, LinesAndCsvRecordsHaveKeysThatNameTheirLine) {
  const std::string path = file("a.csv", "\xEF\xBB\xBFn,note\r\n1,\"x\ny\"\r\n\n2,5\" nail\nbad,z");
  EXPECT_THAT(strings_in(read_records(path, TextLines())),
              ElementsAre("n,note", "1,\"x", "y\"", "", "2,5\" nail", "bad,z"));
  const Dataset records = read_keyed_records(path, CsvRecords());
  EXPECT_THAT(strings_in(records, 0), ElementsAre(path + ":2", path + ":5", path + ":6"));
  EXPECT_THAT(strings_in(records.take(1), 1), ElementsAre("1,\"x\ny\""));
  EXPECT_TRUE(throws([&] { decode_csv(*records.skip(2).begin(), {0, ""}); }, {"a.csv:6: column 1: \"bad\""}));
  EXPECT_TRUE(throws([&] { read_records((folder / "*.txt").string(), TextLines()); }, {"no file matches"}));
}

TEST_F(Formats, AnyCellsSurviveCsvAcrossBuffersAndGzipMembers) {
  Strings cells;
  std::string csv;
  for (int i = 0; i < 3 * 8000; ++i) {
    std::string quoted = "\"";
    for (const char letter : cells.emplace_back("." + random_text("ab,\"\n\r ", 30)))
      quoted.append(letter == '"' ? 2 : 1, letter);
    csv += quoted + (i % 3 == 2 ? "\"\r\n" : "\",");
  }
  append_gzip(folder / "a.gz", csv.substr(0, 1000));
  for (const std::string& path : {file("a.csv", csv), append_gzip(folder / "a.gz", csv.substr(1000))}) {
    const Element columns =
        decode_csv(*read_records(path, CsvRecords{.header = false}).batch(8000).begin(), {"", "", ""});
    for (std::size_t i = 0; i < cells.size(); ++i)
      ASSERT_EQ(columns.bytes(i % 3).at(static_cast<std::int64_t>(i / 3)), cells[i]);
  }
}

TEST_F(Formats, RecordsOfNumbersDecodeAsTheyDoWhenCutIntoCells) {
  const auto outcome = [](const std::string& record, const CsvOptions& options) -> std::string {
    try {
      const Element cells = decode_csv(Bytes(record), {0.5F, 7}, options);
      return to_string(cells.array(0)) + ' ' + to_string(cells.array(1));
    } catch (const InvalidArgument&) {
      return "refused";
    }
  };
  for (int round = 0; round < 1500; ++round) {
    const std::string record = random_text("1109.e- ", 4) + ',' + random_text("1109-\" ", 3);
    const std::string missing = round % 2 == 0 ? "" : "-1";
    ASSERT_EQ(outcome(record, {.na_value = missing}),
              outcome(record, {.na_value = missing, .select_cols = {0, 1}}))
        << record;
  }
}

TEST_F(Formats, BatchesOfRecordsSpanFilesAndGoOnAfterAnError) {
  file("1.bin", "aabbcc");
  file("2.bin", "ddeef");
  file("3.bin", "gghhii");
  Iterator batches =
      read_keyed_records((folder / "*.bin").string(), FixedLengthRecords{2}).batch(2, true).iterator();
  batches.next();
  EXPECT_THAT(batches.next()->bytes("value").to_vector(), ElementsAre("cc", "dd"));
  EXPECT_THROW(batches.next(), DataLoss);
  EXPECT_THAT(strings_in(batches, 1), ElementsAre("gg", "hh"));
}

TEST_F(Formats, FixedLengthRecordsAndCifar) {
  const Dataset records = read_records(file("a.bin", "H\1\2\3\4FF"), FixedLengthRecords{2, 1, 2});
  EXPECT_THAT(decode_raw((*records.batch(2).begin()).bytes()).to_vector<int>(), ElementsAre(1, 2, 3, 4));
  EXPECT_TRUE(throws<DataLoss>([&] { strings_in(read_records(file("b.bin", "abc"), FixedLengthRecords{2})); },
                               {"b.bin", "offset 2"}));

  const std::string image = "\7" + std::string(1024, 'r') + std::string(1024, 'g') + std::string(1024, 'b');
  file("c[1]/data_batch_1.bin", image + image);
  file("c[1]/data_batch_2.bin", image);
  file("c[1]/test_batch.bin", image);
  const SplitImages cifar = read_cifar10_folder(folder / "c[1]");
  EXPECT_THAT(all_of(cifar.training.examples).targets.to_vector<int>(), ElementsAre(7, 7, 7));
  EXPECT_THAT(all_of(cifar.validation.examples).inputs[0][31][5].to_vector<int>(),
              ElementsAre('r', 'g', 'b'));
}

TEST_F(Formats, WrittenTfRecordsAreTensorFlowsBytesAndReadBackInEveryCompression) {
  const auto write = [&](const Strings& records, Compression compression) {
    write_tfrecords(
        folder / "out", [&](const WriteRecord& add) { std::ranges::for_each(records, add); }, compression);
    return (folder / "out").string();
  };
  const std::string recorded = "reference/tfrecord/plain.tfrecord";
  EXPECT_EQ(read_file(write(strings_in(read_records(recorded, TfRecords())), Compression::none)),
            read_file(recorded));
  // The first length begins as gzip does.
  Strings records{std::string(0x088b1f, 'x')};
  for (int i = 0; i < 200; ++i) records.push_back(random_text(std::string_view("\0\1ab\xff", 5), 2000));
  for (const Compression compression : {Compression::none, Compression::gzip, Compression::zlib})
    EXPECT_TRUE(strings_in(read_records(write(records, compression), TfRecords())) == records);
  EXPECT_TRUE(throws<DataLoss>(
      [] { strings_in(read_records("reference/tfrecord/truncated_in_header.tfrecord", TfRecords())); },
      {"truncated_in_header.tfrecord", "offset 21"}));
}

TEST_F(Formats, ExamplesParseIntoBatchesWithFallbacksAndPadding) {
  const Bytes records(
      Strings{encode_example({{"x", std::vector{1.0F, 2.0F}}, {"ids", Numbers{5}}, {"name", Strings{"a"}}}),
              encode_example({{"x", std::vector{3.0F, 4.0F}}, {"ids", Numbers{6, -7}}})});
  const Element parsed = parse_example(
      records,
      {{"x", {DType::f32, {2}}}, {"ids", {DType::i64, {-1}, Array(9)}}, {"name", {kBytes, {}, Bytes("?")}}});
  EXPECT_EQ(to_string(parsed), "(ids: i64[2, 2], name: bytes[2], x: f32[2, 2])");
  EXPECT_THAT(parsed.array("x").to_vector<float>(), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(parsed.array("ids").to_vector<int>(), ElementsAre(5, 9, 6, -7));
  EXPECT_THAT(parsed.bytes("name").to_vector(), ElementsAre("a", "?"));
  EXPECT_TRUE(
      throws([&] { parse_example(records, {{"name", {kBytes}}}); }, {"record 1", "\"name\" is missing"}));
  EXPECT_TRUE(throws([&] { parse_example(records, {{"x", {DType::f32, {3}}}}); }, {"2 values", "[3]"}));
  EXPECT_TRUE(throws([&] { parse_example(records, {{"x", {DType::i64, {2}}}}); }, {"no list of i64"}));
}

TEST_F(Formats, NumpyFilesOfEveryTypeAndOrder) {
  const Array counting(std::vector<float>{0, 1, 2, 3, 4, 5}, {2, 3});
  EXPECT_TRUE(same_bits(load_npy("input/samples/counting.npy"), counting));
  const NamedArrays arrays = load_npz("input/samples/counting.npz");
  EXPECT_EQ(arrays.size(), 11);
  for (const auto& [name, array] : arrays) EXPECT_TRUE(all_close(array, counting, 0)) << name;
  EXPECT_TRUE(throws([] { load_npy("input/samples/strings.npy"); }, {"<U1", "plain numbers"}));

  const SplitImages split = read_npz_split("input/samples/examples.npz");
  EXPECT_EQ(split.training.examples.size, 32);
  const Examples held_out = all_of(split.validation.examples);
  EXPECT_TRUE(all_close(argmax(-held_out.inputs), held_out.targets));
  EXPECT_TRUE(throws([] { read_npz_split("input/samples/counting.npz"); }, {"\"fortran\"", "x=inputs"}));
}

TEST_F(Formats, ImagesDecodeAndFoldersGiveClasses) {
  const std::string png = read_file("input/samples/ramp.png");
  const std::string jpeg = read_file("input/samples/ramp.jpg");
  EXPECT_THAT(decode_image(png)[2][3].to_vector<int>(), ElementsAre(60, 60, 90));
  EXPECT_LE(max(abs(astype(decode_image(jpeg), DType::i32) - decode_image(png))).item<int>(), 4);
  EXPECT_THAT(decode_image(read_file("input/samples/grey16.png"))[0][5].to_vector<int>(), ElementsAre(100));
  EXPECT_NEAR(resize_image(decode_image(png), 4, 6)[1][2][0].item<int>(), 90, 2);
  for (const std::string& whole : {png, jpeg})
    EXPECT_THROW(decode_image(whole.substr(0, whole.size() - 30)), DataLoss);

  for (int i = 0; i < 5; ++i) {
    file("pets/cat/" + std::to_string(i) + ".PNG", png);
    file("pets/dog/old/" + std::to_string(i) + ".jpeg", jpeg);
  }
  file("pets/cat/._0.png", "what macOS leaves");
  const SplitImages pets = read_image_folder(folder / "pets");
  EXPECT_THAT(pets.classes, ElementsAre("cat", "dog"));
  EXPECT_THAT(pets.training.shape, ElementsAre(8, 12, 3));
  const Examples held_out = all_of(pets.validation.examples);
  EXPECT_THAT(held_out.targets.to_vector<int>(), ElementsAre(0, 1));
  EXPECT_TRUE(same_bits(held_out.inputs[1], decode_image(jpeg)));
  file("pets/dog/broken.png", "GIF89a");
  EXPECT_TRUE(throws([&] { read_image_folder(folder / "pets"); }, {"broken.png", "--skip-bad-images"}));
  EXPECT_THAT(read_image_folder(folder / "pets", {.reading = {.skip_bad = true}}).notes,
              ElementsAre(::testing::HasSubstr("Skipped 1 bad image")));
}

TEST_F(Formats, AugmentationFollowsEachExamplesSeedAndLeavesReadingAlone) {
  const Array image = decode_image(read_file("input/samples/ramp.png"));
  const Source<Examples> plain = from_arrays(Examples{stack({image, image, image}), array({0, 1, 2})});
  const Source<Examples> all = augment(plain, {.crop = true, .flip = true, .colour = true});
  EXPECT_TRUE(same_bits(all_of(all).inputs, all_of(plain).inputs));
  EXPECT_NE(all.fingerprint, plain.fingerprint);
  const auto drawn = [](const Source<Examples>& source, const std::vector<std::uint64_t>& seeds) {
    return source.draw(Numbers(seeds.size()), seeds).inputs;
  };
  EXPECT_TRUE(same_bits(drawn(all, {1000, 2000})[1], drawn(all, {2000})[0]));
  EXPECT_FALSE(same_bits(drawn(all, {1000}), drawn(all, {2000})));

  // The red of the ramp is 20 times its column, and the green 30 times its row.
  std::set<std::vector<int>> flipped;
  std::set<std::vector<int>> shifted;
  for (std::uint64_t seed = 0; seed < 20'000; seed += 100) {
    flipped.insert(drawn(augment(plain, {.flip = true}), {seed})[0][4][2].to_vector<int>());
    shifted.insert(drawn(augment(plain, {.crop = true}), {seed})[0][4][2].to_vector<int>());
    EXPECT_NEAR(drawn(augment(plain, {.colour = true}), {seed})[0][4][5][0].item<int>(), 100, 30);
  }
  EXPECT_THAT(flipped, ElementsAre(ElementsAre(40, 120, 90), ElementsAre(180, 120, 90)));
  EXPECT_EQ(shifted.size(), 9);
  EXPECT_THAT(*shifted.begin(), ElementsAre(20, 90, 90));
}

TEST_F(Formats, LimitsAreRefusedByName) {
  std::string jpeg = read_file("input/samples/ramp.jpg");
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");
  EXPECT_TRUE(throws([&] { decode_image(jpeg); }, {"60000 by 60000", "limit"}));
  // A length of 1 TiB, with its checksum.
  const std::string header("\0\0\0\0\0\1\0\0\xaa\x3d\x6b\xe4", 12);
  EXPECT_TRUE(throws([&] { strings_in(read_records(file("huge", header), TfRecords())); }, {"limit is 256"}));
  const auto prepare = [&](const std::string& csv) {
    return [=, this] { prepare_table(file("t.csv", csv), {.target = "y"}); };
  };
  EXPECT_TRUE(throws(prepare("y" + std::string(kMaxColumns, ',') + "\n"), {"100000 columns"}));
  EXPECT_TRUE(throws(prepare("x,y\n1,\"" + std::string(kMaxRowBytes + 1, 'a')), {"t.csv:2", "quote", "16"}));

  const std::string member = read_file(append_gzip(folder / "zeros", std::string(8 << 20, '\0')));
  std::string bomb;
  for (int i = 0; i < 64; ++i) bomb += member;
  EXPECT_TRUE(
      throws([&] { read_records(file("bomb.gz", bomb), FixedLengthRecords{1, 1 << 30}).iterator().next(); },
             {"500 times"}));
}

TEST_F(Formats, MutatedFilesAreReadOrRefusedAndNeverCrash) {
  for (const auto& [name, parser] : all_parsers(folder.path())) {
    int refused = 0;
    for (const std::string& seed : parser.seeds) {
      EXPECT_TRUE(try_parser(parser, seed, folder.path())) << name;
      for (int round = 0; round < 60; ++round) {
        std::string input = seed;
        const std::size_t at = random() % input.size();
        if (round % 4 == 0) input.resize(at);
        if (round % 4 == 1) input[at] = static_cast<char>(random());
        if (round % 4 == 2) input.erase(at, random() % 8);
        if (round % 4 == 3) input.insert(at, seed.substr(random() % seed.size(), random() % 16));
        EXPECT_NO_THROW(refused += try_parser(parser, input, folder.path()) ? 0 : 1) << name << ' ' << round;
      }
    }
    EXPECT_EQ(refused > 0, name != "csv_records") << name;
  }
}

}  // namespace
}  // namespace shoal::test
