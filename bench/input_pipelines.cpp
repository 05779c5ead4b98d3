// Shoal's side of bench/input_compare.py. Each command prints one JSON object.
//
//   write FOLDER            the CSV and TFRecord files that both sides read
//   csv|floats|images FOLDER   one pass over them
//   cnn FOLDER              the share of training that goes into reading a folder of PNG files

#include <atomic>
#include <chrono>
#include <fstream>
#include <numeric>
#include <random>

#include <fmt/format.h>

#include "shoal/images.h"
#include "shoal/models.h"
#include "shoal/random.h"
#include "shoal/records.h"
#include "shoal/tfrecord.h"
#include "shoal/trainer.h"

namespace {

using namespace shoal;
using namespace shoal::data;
using Clock = std::chrono::steady_clock;

constexpr int kFiles = 10;
constexpr int kRowsPerFile = 100'000;
constexpr int kImagesPerFile = 25'000;
constexpr int kColumns = 20;
constexpr int kPixels = 784;
constexpr int kBatch = 1024;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void write_files(const std::string& folder) {
  std::mt19937 random(0);
  std::normal_distribution<float> normal;
  std::vector<float> row(kColumns);
  std::string pixels(kPixels, '\0');
  for (int file = 0; file < kFiles; ++file) {
    std::ofstream csv(fmt::format("{}/{}.csv", folder, file));
    for (int column = 0; column < kColumns; ++column) csv << 'x' << column << ',';
    csv << "label\n";
    const auto write_rows = [&](const WriteRecord& write) {
      for (std::int64_t i = 0; i < kRowsPerFile; ++i) {
        for (float& value : row) value = normal(random);
        csv << fmt::format("{:.6f},{}\n", fmt::join(row, ","), i % 10);
        write(encode_example({{"x", row}, {"label", std::vector{i % 10}}}));
      }
    };
    const auto write_images = [&](const WriteRecord& write) {
      for (std::int64_t i = 0; i < kImagesPerFile; ++i) {
        pixels[i % kPixels] = static_cast<char>(random());
        write(encode_example({{"x", std::vector{pixels}}, {"label", std::vector{i % 10}}}));
      }
    };
    write_tfrecords(fmt::format("{}/{}.floats", folder, file), write_rows);
    write_tfrecords(fmt::format("{}/{}.images", folder, file), write_images);
  }
  const auto write_sample = [](const WriteRecord& write) {
    write(encode_example({{"x", std::vector{1.5F}}, {"label", std::vector<std::int64_t>{-7}}}));
  };
  write_tfrecords(folder + "/sample.GZIP", write_sample, Compression::gzip);
  write_tfrecords(folder + "/sample.ZLIB", write_sample, Compression::zlib);
  fmt::print("{{}}\n");
}

/// The label comes last.
Element decode(const std::string& kind, const Element& records) {
  if (kind == "csv") {
    std::vector<CsvColumn> columns(kColumns, 0.0F);
    columns.emplace_back(std::int64_t{0});
    return decode_csv(records, columns);
  }
  const FeatureSpec x = kind == "floats" ? FeatureSpec{DType::f32, {kColumns}} : FeatureSpec{kBytes};
  const Element parsed = parse_example(records, {{"x", x}, {"label", {DType::i64}}});
  return {kind == "floats" ? parsed.array("x") : decode_raw(parsed.bytes("x")), parsed.array("label")};
}

void read_files(const std::string& kind, const std::string& folder) {
  const RecordFormat format = kind == "csv" ? RecordFormat(CsvRecords()) : TfRecords();
  const auto open = [&](const Bytes& file) {
    return read_records(file.item(), format).batch(kBatch).map([&](const Element& records) {
      return decode(kind, records);
    });
  };
  const Dataset dataset =
      Dataset::list_files(folder + "/*." + kind).interleave(open, {usable_cores(), 1, true});
  const auto start = Clock::now();
  std::int64_t labels = 0;
  for (const Element& batch : dataset) {
    const std::vector<std::int64_t> values = batch.array(batch.size() - 1).to_vector<std::int64_t>();
    labels = std::accumulate(values.begin(), values.end(), labels);
  }
  fmt::print("{{\"seconds\": {}, \"labels\": {}}}\n", seconds_since(start), labels);
}

void time_cnn(const std::string& folder) {
  const auto opening = Clock::now();
  const Images images = read_image_folder(folder, {.holdout = {.share = 0}}).training;
  const double decoding = seconds_since(opening);
  std::atomic<double> reading = 0;
  Source<Examples> timed = images.examples;
  timed.read = [&](Indices indices) {
    const auto start = Clock::now();
    Examples batch = images.examples.read(indices);
    reading += seconds_since(start);
    return batch;
  };
  models::Preset cnn = models::preset("cnn");
  cnn.spec.input = images.shape;
  cnn.spec.outputs = images.classes;
  const auto loss = [](const models::Network& network, const Examples& batch, nn::Pass& pass) {
    return nn::cross_entropy(network(batch.inputs, pass), batch.targets);
  };
  const TrainerOptions options{.batch = cnn.recipe.batch, .epochs = 1};
  Trainer trainer(models::Network::init(random::key(0), cnn.spec), loss,
                  models::make_optimizer(cnn.recipe, total_steps(options, timed.size)), timed, options);
  trainer.step();  // It compiles.
  reading = 0;
  const auto start = Clock::now();
  trainer.fit();
  // The shards read at the same time, each on its own device.
  fmt::print("{{\"waiting\": {}, \"decoding_s\": {}}}\n", reading / trainer.shards() / seconds_since(start),
             decoding);
}

}  // namespace

int main(int count, char** words) {
  if (count != 3) {
    fmt::print(stderr, "usage: input_pipelines write|csv|floats|images|cnn FOLDER\n");
    return 2;
  }
  const std::string command = words[1];
  command == "write" ? write_files(words[2])
  : command == "cnn" ? time_cnn(words[2])
                     : read_files(command, words[2]);
}
