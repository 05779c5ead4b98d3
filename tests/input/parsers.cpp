#include "input/parsers.h"

#include <array>
#include <atomic>
#include <cmath>
#include <stdexcept>
#include <thread>

#include <zlib.h>

#include "shoal/npy.h"
#include "shoal/pretrained.h"
#include "shoal/random.h"
#include "shoal/records.h"
#include "shoal/run.h"
#include "shoal/tables.h"
#include "shoal/tfrecord.h"
#include "support/files.h"

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using namespace data;

/// File systems flush a file that is written over, which would take far longer than parsing it.
fs::path write_anew(const fs::path& file, std::string_view content) {
  fs::remove(file);
  return write_file(file, content);
}

void require(bool condition, const char* what) {
  if (!condition) throw std::logic_error(what);
}

std::string sample(const std::string& name) { return read_file("input/samples/" + name); }
std::string tfrecord(const std::string& name) {
  return read_file("reference/tfrecord/" + name + ".tfrecord");
}

Parser records_parser(const RecordFormat& format, std::vector<std::string> seeds) {
  return {[format](std::string_view /*input*/, const fs::path& file) {
            for (const Element& record : read_keyed_records(file.string(), format))
              require(record.bytes("key").item().starts_with(file.string()), "a key lacks its file");
          },
          std::move(seeds)};
}

void require_finite(const Array& features) {
  for (const float value : features.to_vector<float>())
    require(std::isfinite(value), "a feature is not finite");
}

void read_table(std::string_view input, const fs::path& file) {
  const TableFormat format{.skip_bad_rows = input.size() % 2 == 1, .missing = {"-999"}};
  const PreparedTable table = prepare_table(file, {.target = "y", .format = format});
  require_finite(table.training.read(std::vector<std::int64_t>{0}).inputs);
  const std::string json = table.preparation.to_json();
  require(Preparation::from_json(json).to_json() == json, "a preparation changes when it is saved");
  read_features(
      file, table.preparation, 4, [](const FeatureRows& rows) { require_finite(rows.features); }, "", format);
}

void read_image(std::string_view input, const fs::path& /*file*/) {
  // A mutated size within the usual limit would take a gigabyte.
  const Array image = decode_image(input, 0, "image", {.most_pixels = 1 << 20});
  require(image.ndim() == 3 && image.size() > 0, "an image has no pixels");
}

void read_preparation(std::string_view input, const fs::path& /*file*/) {
  const Preparation preparation = Preparation::from_json(input);
  std::map<std::string, std::string> row;
  for (const std::string& column : preparation.columns()) row[column] = column.size() % 2 == 0 ? "" : "1";
  require(preparation.features({row}).size() == preparation.feature_count(), "the features are miscounted");
}

void read_example(std::string_view input, const fs::path& /*file*/) {
  const std::map<std::string, FeatureSpec> features{
      {"x", {DType::f32, {-1}}}, {"label", {DType::i64, {2}, Array(0)}}, {"name", {kBytes, {-1, 1}}}};
  const std::string again = encode_example(decode_example(input));
  require(encode_example(decode_example(again)) == again, "an example changes when it is written");
  parse_example(Bytes(std::vector{std::string(input), again}), features);
}

/// A position without its checksum, which is then made to match, so that mutations get past it.
Parser position_parser() {
  const auto batches = std::make_shared<std::atomic<int>>();
  const auto count = [batches](const Element& batch) { return ++*batches, batch; };
  const auto expand = [](const Element& /*origin*/) { return Dataset::range(3); };
  const Dataset dataset = Dataset::range(9)
                              .interleave(expand, {})
                              .zip(Dataset::from_tensors(Bytes("a")).repeat(30))
                              .shuffle(3)
                              .repeat(2)
                              .batch(2)
                              .map(count)
                              .prefetch(1);
  Iterator iterator = dataset.iterator();
  iterator.next();
  // The seed is the same every time once the next batch is ready.
  while (*batches < 2) std::this_thread::yield();
  const std::string saved = iterator.save();
  return {[dataset](std::string_view input, const fs::path& /*file*/) {
            std::string digits(8, '\0');
            std::snprintf(digits.data(), 9, "%08lx",
                          crc32_z(0, reinterpret_cast<const Bytef*>(input.data()), input.size()));
            Iterator restored = dataset.restore(std::string(input) + digits);
            for (int i = 0; i < 5; ++i) {
              try {
                restored.next();
              } catch (const Error&) {
                continue;  // A position may hold any error for a later element.
              }
            }
          },
          {saved.substr(0, saved.size() - 8)}};
}

/// Seeds with and without a checksum, since only the second kind lets mutations reach past it.
Parser checkpoint_parser(const fs::path& scratch) {
  const fs::path file = scratch / "run/checkpoints/step-000000003.safetensors";
  fs::create_directories(file.parent_path());
  save_weights(
      file,
      {{{"model.w", array({1.0F, 2.0F})}, {"best.w", array({1.0F, 3.0F})}, {"optimizer.count", array({3})}},
       {{"shoal.checkpoint", "1"},
        {"shoal.step", "3"},
        {"shoal.best", "0.5 2 3"},
        {"shoal.run.shards", "2"}}});
  std::string unchecked = read_file(file);
  for (const char* key : {"shoal.crc32", "shoal.version"}) unchecked[unchecked.find(key)] = 'S';
  return {[=](std::string_view input, const fs::path& /*file*/) {
            write_anew(file, input);
            load_run(scratch / "run", [](const std::string& /*line*/) {});
          },
          {read_file(file), unchecked}};
}

void read_tokenizer(std::string_view input, const fs::path& /*file*/) {
  const Vocabulary vocabulary = Vocabulary::from_json(input);
  const std::string json = vocabulary.to_json();
  require(Vocabulary::from_json(json).to_json() == json, "a tokenizer changes when it is saved");
  std::ignore = vocabulary.decode(vocabulary.encode("aab<|endoftext|>"));
}

/// Byte pairs with the fewest tokens that they can have, and two more.
std::string smallest_tokenizer() {
  std::string tokens = R"("aa":256)";
  for (int byte = 0, spare = 256; byte < 256; ++byte) {
    std::array<char, 16> entry{};
    const bool printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    std::snprintf(entry.data(), entry.size(), R"(,"\u%04x":%d)", printable ? byte : spare++, byte);
    tokens += entry.data();
  }
  return R"({"added_tokens":[{"id":257,"content":"<|endoftext|>"}],"pre_tokenizer":{"type":"ByteLevel"},)"
         R"("model":{"merges":["a a"],"vocab":{)" +
         tokens + "}}}";
}

/// The same for a tokenizer with every kind of step.
constexpr const char* kTokenizerOfPieces =
    R"({"added_tokens":[{"id":4,"content":"<s>","special":true,"lstrip":true}],)"
    R"("normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"},{"type":"Prepend","prepend":"a"},)"
    R"({"type":"Replace","pattern":{"String":"b"},"content":"a"}]},"pre_tokenizer":{"type":"Sequence","pretokenizers":)"
    R"([{"type":"Digits"},{"type":"Metaspace","replacement":"_"},{"type":"Split","pattern":{"Regex":"\\s+"},)"
    R"("behavior":"Isolated"}]},"post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},)"
    R"({"Sequence":{}}],"special_tokens":{"s":{"ids":[4]}}},"decoder":{"type":"Metaspace","replacement":"_"},)"
    R"("model":{"unk_token":"?","byte_fallback":true,"merges":[["a","a"]],"vocab":{"a":0,"aa":1,"?":2,"<0x3C>":3}}})";

Parser config_parser(const fs::path& folder, const models::Spec& spec) {
  models::save_pretrained(folder, {spec, models::Network::init(random::key(0), spec), Vocabulary("ab")});
  return {[=](std::string_view input, const fs::path& /*file*/) {
            write_anew(folder / "config.json", input);
            models::load_pretrained(folder);
          },
          {read_file(folder / "config.json")}};
}

Parser chat_template_parser() {
  const Vocabulary chatml = Vocabulary("<|im_start|>system user assistant\n[/INST]").with_chat_template();
  return {[files = chatml.files()](std::string_view input, const fs::path& /*file*/) {
            TokenizerFiles changed = files;
            changed["chat_template.jinja"] = input;
            std::ignore =
                Vocabulary::from_files(changed).encode_chat({{"user", "a"}, {"assistant", " i"}}, false);
          },
          {chatml.files().at("chat_template.jinja"),
           "{%- for m in messages %}{% if m.role == 'user' %}{{ '[INST] ' + m.content + ' [/INST]' }}"
           "{# a #}{% else %}{{- ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"}};
}

void read_pairs(const fs::path& file) { read_completions(file, 80).whole.read(std::vector<std::int64_t>{0}); }

}  // namespace

std::map<std::string, Parser> all_parsers(const fs::path& scratch) {
  const std::string table =
      "x,kind,when,y\n1.5,a,2024-01-31 10:00+01:00,u\n\"2,000\",\"b,\"\"\",2024-02-01,v\n-3e2,a,\"1 Feb "
      "2024\",u\n"
      "NA,b,,v\n(4),é,13/02/2024 1:05 PM,u\n";
  const std::string european =
      "\xEF\xBB\xBFtitle;\r\nx;y\r\n1,5;2\r\n1.000,5;3,5\r\n3 %;4\r\n\r\nTotal;9\r\n";
  const std::string aligned =
      "\"t\"  T  y\n\"1\" 17:05  2015-01  1\n\"2\"  8:30  2015-02  2.5\n\"3\" 9:00 2016-01 -999\n\"4\" 9:10 "
      "2016-03 4\n";
  const auto by_path = [](auto read) {
    return [read](std::string_view /*input*/, const fs::path& file) { read(file); };
  };
  const auto decode = [](std::string_view input, const fs::path& /*file*/) {
    decode_csv(Bytes(std::string(input)), {0, 0.5F, "none", std::int64_t{1}, 0.5}, {.na_value = "NA"});
  };
  const TfExample example{{"x", std::vector{1.5F}},
                          {"label", std::vector<std::int64_t>{-1, 300}},
                          {"name", std::vector<std::string>{"a"}}};
  return {
      {"chat_template", chat_template_parser()},
      {"checkpoint", checkpoint_parser(scratch)},
      {"completions",
       {by_path(read_pairs),
        {R"({"prompt":"a","completion":"\u00fc"})"
         "\r\n"
         R"({"completion":"ba","prompt":""})",
         R"([{"messages":[{"role":"user","content":"a"},{"role":"assistant","content":[{"type":"text","text":"}"}]}]},)"
         R"({"instruction":"a","input":"b","output":"c"}, {"text":"d"}])"}}},
      {"csv_records", records_parser(CsvRecords(), {table})},
      {"decode_csv", {decode, {"1,2.5,\"a,\"\"b\", -7 ,0x1p3", "+1,1e-46,,NA,nan\r"}}},
      {"example", {read_example, {encode_example(example)}}},
      {"fixed_length", records_parser(FixedLengthRecords{3, 2, 1}, {"hhabcdeff"})},
      {"gpt2_config",
       config_parser(scratch / "gpt2",
                     {.kind = "gpt", .outputs = 2, .layers = 1, .heads = 1, .width = 2, .context = 2})},
      {"idx", {by_path(read_idx_images), {idx_file({2, 2, 2}, "abcdefgh")}}},
      {"image",
       {read_image,
        {sample("ramp.png"), sample("ramp.jpg"), sample("grey16.png"), sample("turned.jpg"),
         sample("ramp.webp"), sample("ramp.tif"), sample("palette.tif"), sample("palette.bmp"),
         sample("palette.gif")}}},
      {"lines", records_parser(TextLines{1}, {table, tfrecord("gzip")})},
      {"llama_config", config_parser(scratch / "llama", {.kind = "llama",
                                                         .outputs = 2,
                                                         .layers = 1,
                                                         .heads = 1,
                                                         .width = 2,
                                                         .context = 2,
                                                         .options = {{"model_type", "mistral"},
                                                                     {"rope_scaling.type", "linear"},
                                                                     {"rope_scaling.factor", 2.0}}})},
      {"npy", {by_path(load_npy), {sample("counting.npy")}}},
      {"npz", {by_path(load_npz), {sample("counting.npz")}}},
      {"position", position_parser()},
      {"preparation",
       {read_preparation,
        {prepare_table(write_file(scratch / "seed.csv", european), {.target = "y"}).preparation.to_json()}}},
      {"table", {read_table, {table, european, aligned}}},
      {"text", {by_path([](const fs::path& file) { Text{file}; }), {"über\r\nall\n"}}},
      {"tfrecord", records_parser(TfRecords(), {tfrecord("plain"), tfrecord("gzip"), tfrecord("zlib")})},
      {"tokenizer",
       {read_tokenizer, {smallest_tokenizer(), kTokenizerOfPieces, Vocabulary("<>|abdefnotx").to_json()}}}};
}

bool try_parser(const Parser& parser, std::string_view input, const fs::path& scratch) {
  try {
    parser.read(input, write_anew(scratch / "input", input));
    return true;
  } catch (const InvalidArgument&) {
    return false;
  }
}

}  // namespace shoal::test
