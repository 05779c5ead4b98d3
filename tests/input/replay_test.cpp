// TensorFlow's recorded results. Where Shoal differs on purpose, as docs/datasets.md lists, the test says
// how.

#include <algorithm>
#include <cmath>
#include <future>
#include <set>

#include "input/helpers.h"
#include "reference/recording.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/tfrecord.h"

namespace shoal::test {
namespace {

using namespace data;

ValueType type_named(const std::string& name) {
  const std::map<std::string, ValueType> types{{"int32", DType::i32},
                                               {"int64", DType::i64},
                                               {"float32", DType::f32},
                                               {"float64", DType::f64},
                                               {"string", kBytes}};
  return types.at(name);
}

Value value_of(const Json& nested, const std::string& type) {
  if (type != "string") return astype(recorded_array(nested), std::get<DType>(type_named(type)));
  return nested.is_array() ? Bytes(nested.get<Strings>()) : Bytes(nested.get<std::string>());
}

Json float_json(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

Json nest(const Json& flat, std::size_t& next, std::span<const std::int64_t> shape) {
  if (shape.empty()) return flat.at(next++);
  Json rows = Json::array();
  for (std::int64_t row = 0; row < shape.front(); ++row) rows.push_back(nest(flat, next, shape.subspan(1)));
  return rows;
}

Json json_of(const Element& element) {
  Json leaves = Json::array();
  for (const Value& value : element.values()) {
    Json flat = Json::array();
    if (const auto* bytes = std::get_if<Bytes>(&value)) {
      flat = bytes->to_vector();
    } else if (const auto& array = std::get<Array>(value); array.dtype() == DType::f32) {
      // A conversion on the device would flush denormals.
      for (const float x : array.to_vector<float>()) flat.push_back(float_json(x));
    } else if (array.dtype() == DType::f64) {
      for (const double x : array.to_vector<double>()) flat.push_back(float_json(x));
    } else {
      flat = array.to_vector<std::int64_t>();
    }
    std::size_t next = 0;
    leaves.push_back(nest(flat, next, shape_of(value)));
  }
  return leaves;
}

/// The class of what `action` throws, or "".
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const DataLoss&) {
    return "DataLoss";
  } catch (const InvalidArgument&) {
    return "InvalidArgument";
  } catch (const OutOfRange&) {
    return "OutOfRange";
  } catch (const Cancelled&) {
    return "Cancelled";
  } catch (const DeadlineExceeded&) {
    return "timeout";
  }
  return "";
}

/// Python's argument checks are InvalidArgument in C++.
std::string recorded_error(const Json& record) {
  const std::string name = record.contains("error") && record["error"].is_string() ? record["error"] : "";
  return name == "ValueError" || name == "TypeError" ? "InvalidArgument" : name;
}

Element apply_map(const std::string& name, const Element& element) {
  const Array& x = element.array();
  if (name == "x*x") return x * x;
  if (name == "x+y") return x + element.array(1);
  if (name == "sum(x)") return sum(x);
  if (name == "(x,-x)") return {x, -x};
  const auto n = x.item<std::int64_t>();
  if (name == "iota(x)") return arange(n, DType::i64);
  if (name == "(x,iota(x))") return {x, arange(n, DType::i64)};
  if (name == "fill([x,3-x],x)") return Array(Numbers(n * (3 - n), n), {n, 3 - n});
  EXPECT_EQ(name, "12//x");
  if (n == 0) throw InvalidArgument("division by zero");
  return number(12 / n);
}

Dataset apply_expansion(const std::string& name, const Array& x) {
  if (name == "from_tensor_slices(x)") return Dataset::from_tensor_slices(x);
  if (name == "from_tensors(x).repeat(3)") return Dataset::from_tensors(x).repeat(3);
  const auto n = x.item<std::int64_t>();
  return Dataset::range(10 * n, 11 * n);
}

Dataset build(const Json& pipeline, bool parallel);

Dataset add(const Dataset& input, const Json& stage, bool parallel) {
  const std::string op = stage["op"];
  const std::string name = stage.value("fn", "");
  const auto expand = [name](const Array& x) { return apply_expansion(name, x); };
  if (op == "repeat") return input.repeat(stage["count"]);
  if (op == "take") return input.take(stage["count"]);
  if (op == "skip") return input.skip(stage["count"]);
  if (op == "batch") return input.batch(stage["batch_size"], stage["drop_remainder"]);
  if (op == "unbatch") return input.unbatch();
  if (op == "shard") return input.shard(stage["num_shards"], stage["index"]);
  if (op == "zip") return input.zip(build(stage["other"], parallel));
  if (op == "concatenate") return input.concatenate(build(stage["other"], parallel));
  if (op == "flat_map") return input.flat_map(expand);
  if (op == "interleave")
    return input.interleave(expand, {stage["cycle_length"], stage["block_length"], parallel});
  if (op == "map")
    return input.map([name](const Element& x) { return apply_map(name, x); }, parallel ? 3 : 1);
  if (op == "filter") {
    return input.filter([name](const Array& x) {
      const auto n = x.item<std::int64_t>();
      return name == "x<0" ? n < 0 : name == "x%2==0" ? n % 2 == 0 : n % 3 != 0;
    });
  }
  EXPECT_EQ(op, "padded_batch");
  PaddingOptions padding{stage.value("padded_shapes", std::vector<Shape>())};
  for (const std::int64_t value : stage.value("padding_values", Numbers()))
    padding.values.emplace_back(Array(value));
  return input.padded_batch(stage["batch_size"], padding, stage["drop_remainder"]);
}

Dataset build(const Json& pipeline, bool parallel) {
  const Json& source = pipeline.front();
  std::vector<Value> components;
  for (const Json& component : source.value("components", Json::array()))
    components.push_back(value_of(component, "int64"));
  Dataset dataset = source["op"] == "range" ? Dataset::range(source["start"], source["stop"], source["step"])
                                            : Dataset::from_tensor_slices(Element(components));
  for (std::size_t i = 1; i < pipeline.size(); ++i)
    dataset = add(parallel ? dataset.prefetch(2) : dataset, pipeline[i], parallel);
  return dataset;
}

TEST(Recorded, Datasets) {
  for (const Json& recorded : recorded_cases("datasets")) {
    SCOPED_TRACE(recorded.dump());
    if (recorded.value("when", "") == "build") {
      EXPECT_EQ(error_of([&] { build(recorded["pipeline"], false); }), recorded_error(recorded));
      continue;
    }
    // Then with threads in every stage, and from a restored position at every element.
    for (const bool parallel : {false, true}) {
      const Dataset dataset = build(recorded["pipeline"], parallel);
      Iterator iterator = dataset.iterator();
      const auto expect = [&](const Json& wanted, const std::string& error) {
        Json got = Json::array();
        const auto drain = [&] {
          for (;;) {
            if (parallel) iterator = dataset.restore(iterator.save());
            const std::optional<Element> element = iterator.next();
            if (!element) break;
            got.push_back(json_of(*element));
          }
        };
        EXPECT_EQ(error_of(drain), error);
        EXPECT_EQ(got, wanted);
      };
      expect(recorded["elements"], recorded_error(recorded));
      expect(recorded.value("after_error", Json::array()), "");
    }
  }
}

class QueueCase {
 public:
  explicit QueueCase(const Json& made) : types_(made["dtypes"].get<Strings>()), queue_(make(made)) {}
  ~QueueCase() { queue_.abort(std::make_exception_ptr(Cancelled("over"))); }

  /// What the step gives, in the form of the recording.
  Json take(const Json& step) {
    if (step.contains("background")) {
      calls_[step["background"]] =
          std::async(std::launch::async, [this, step] { return perform(step, {}); }).share();
    }
    // Every call on another thread is either over or in the queue's line.
    const auto is_over = [](const auto& call) {
      return call.second.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    };
    await([&] {
      const std::int64_t over = std::ranges::count_if(calls_, is_over);
      return over + queue_.waiting() == std::ssize(calls_);
    });
    if (step["op"] != "join" && !step.contains("background")) return perform(step, no_wait());
    const auto& call = *calls_.find(step.value("background", step.value("id", "")));
    return is_over(call) ? call.second.get() : Json{{"outcome", "pending"}};
  }

 private:
  [[nodiscard]] Queue make(const Json& made) const {
    QueueOptions options{made["capacity"]};
    for (std::size_t i = 0; i < types_.size(); ++i) {
      options.components.push_back({type_named(types_[i])});
      if (!made["shapes"].is_null()) options.components.back().shape = made["shapes"][i].get<Shape>();
    }
    if (made["type"] == "FIFOQueue") return FIFOQueue(options);
    if (made["type"] == "PaddingFIFOQueue") return PaddingFIFOQueue(options);
    return RandomShuffleQueue(options, made["min_after_dequeue"]);
  }

  [[nodiscard]] Json perform(const Json& step, const WaitLimit& limit) const {
    const std::string op = step["op"];
    std::vector<Value> values;
    for (const Json& value : step.value("values", Json::array()))
      values.push_back(value_of(value, step.value("dtypes", types_)[values.size()]));
    Json result;
    std::optional<Element> taken;
    const std::string error = error_of([&] {
      if (op == "size") result["result"] = queue_.size();
      if (op == "is_closed") result["result"] = queue_.is_closed();
      if (op == "enqueue") queue_.enqueue(Element(values), limit);
      if (op == "enqueue_many") queue_.enqueue_many(Element(values), limit);
      if (op == "dequeue") taken = queue_.dequeue(limit);
      if (op == "dequeue_many") taken = queue_.dequeue_many(step["n"], limit);
      if (op == "dequeue_up_to") taken = queue_.dequeue_up_to(step["n"], limit);
      if (op == "close") step["cancel_pending_enqueues"] ? queue_.close_and_cancel() : queue_.close(limit);
    });
    if (taken) result = {{"result", json_of(*taken)}, {"shapes", {shape_of(taken->values().front())}}};
    result["outcome"] = error.empty() ? "ok" : error == "timeout" ? error : "error";
    if (result["outcome"] == "error") result["error"] = error;
    return result;
  }

  Strings types_;
  Queue queue_;
  std::map<std::string, std::shared_future<Json>> calls_;
};

/// A dequeue that times out leaves its elements in the queue.
void keep_gathered_elements(Json& recorded) {
  const std::string name = recorded["name"];
  if (name.find("timed-out dequeue") == std::string::npos) return;
  const bool shuffles = name.starts_with("shuffle");
  for (Json& step : recorded["steps"]) {
    if (step["op"] == "size") step["result"] = shuffles ? 4 : 2;
    if (step["op"] == "dequeue_up_to" && step["outcome"] == "ok")
      step.update(shuffles ? Json{{"count", 4}} : Json{{"result", {{1, 2, 9}}}});
  }
}

TEST(Recorded, Queues) {
  for (Json recorded : recorded_cases("queues")) {
    SCOPED_TRACE(recorded["name"].dump());
    keep_gathered_elements(recorded);
    std::optional<QueueCase> queue;
    ASSERT_EQ(error_of([&] { queue.emplace(recorded["queue"]); }), recorded_error(recorded));
    std::multiset<Json> dequeued;
    for (const Json& step : recorded["steps"]) {
      const Json got = queue->take(step);
      for (const char* key : {"outcome", "error", "result", "shapes"}) {
        if (step.contains(key)) {
          EXPECT_EQ(got.value(key, Json()), step[key]) << step;
        }
      }
      if (!step.contains("count")) continue;
      const bool single = step["op"] == "dequeue";
      EXPECT_EQ(single ? 1 : got["result"][0].size(), step["count"]) << step;
      for (std::size_t row = 0; row < step["count"]; ++row) {
        Json element = Json::array();
        for (const Json& leaf : got["result"]) element.push_back(single ? leaf : leaf[row]);
        dequeued.insert(element);
      }
    }
    if (recorded.contains("dequeued_sorted")) {
      EXPECT_EQ(Json(dequeued), recorded["dequeued_sorted"]);
    }
  }
}

CsvColumn column_of(const Json& recorded) {
  const ValueType type = type_named(recorded["dtype"]);
  CsvColumn column = kBytes;
  column.type = type;
  if (recorded.contains("default")) column.fallback = value_of(recorded["default"], recorded["dtype"]);
  return column;
}

TEST(Recorded, DecodeCsv) {
  // Blank numbers take their defaults, a last CR ends the line, and a float that overflows is an error.
  const std::map<std::string, Json> differences{{" ,2,x", {-1, 2.0, "x"}},  {"1, ,x", {1, -1.5, "x"}},
                                                {"1,\t,x", {1, -1.5, "x"}}, {" ", Json::array({-1})},
                                                {"1,2,x\r", {1, 2.0, "x"}}, {"1e39", nullptr},
                                                {"-1e39", nullptr},         {"1e309", nullptr}};
  for (const Json& recorded : recorded_cases("decode_csv")) {
    SCOPED_TRACE(recorded.dump());
    const std::string line = recorded["line"];
    Json wanted = differences.contains(line) ? differences.at(line) : recorded.value("result", Json());
    std::vector<CsvColumn> columns;
    for (const Json& column : recorded["record_defaults"]) {
      if (column["dtype"] == "float32" && !wanted.is_null() && wanted[columns.size()].is_number())
        wanted[columns.size()] = wanted[columns.size()].get<float>();
      columns.push_back(column_of(column));
    }
    const Json& given = recorded["options"];
    const CsvOptions options{given.value("field_delim", ","), given.value("use_quote_delim", true),
                             given.value("na_value", ""), given.value("select_cols", Numbers())};
    Json got;
    EXPECT_EQ(error_of([&] { got = json_of(decode_csv(Bytes(line), columns, options)); }),
              wanted.is_null() ? "InvalidArgument" : "");
    EXPECT_EQ(got.dump(), wanted.dump());
  }
}

Strings in_hex(Strings strings) {
  for (std::string& text : strings) {
    std::string hex;
    for (const unsigned char byte : text)
      hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    text = hex;
  }
  return strings;
}

Json json_of(const TfExample& example) {
  Json json = Json::object();
  for (const auto& [name, feature] : example) {
    Json& entry = json[name] = Json::object();
    if (const auto* strings = std::get_if<Strings>(&feature)) entry["bytes_list"] = in_hex(*strings);
    if (const auto* integers = std::get_if<Numbers>(&feature)) entry["int64_list"] = *integers;
    if (const auto* floats = std::get_if<std::vector<float>>(&feature))
      entry["float_list"] = json_of(array(*floats))[0];
  }
  return json;
}

TEST(Recorded, TfRecords) {
  const std::map<std::string, Compression> compressions{
      {"", Compression::none}, {"GZIP", Compression::gzip}, {"ZLIB", Compression::zlib}};
  for (Json recorded : recorded_cases("tfrecord/expected")) {
    SCOPED_TRACE(recorded.dump());
    const std::string name = recorded["file"];
    // TensorFlow takes these two for a clean end.
    if (name == "truncated_in_header.tfrecord" || name == "gzip_without_trailer.tfrecord")
      recorded["error"] = "DataLoss";
    const std::string path = "reference/tfrecord/" + name;
    const TfRecords format{compressions.at(recorded["compression"])};
    Strings records;
    const auto read_all = [&] {
      for (const Element& record : read_records(path, format)) records.emplace_back(record.bytes().item());
    };
    EXPECT_EQ(error_of(read_all), recorded_error(recorded));
    EXPECT_EQ(in_hex(records), recorded["records_hex"].get<Strings>());

    const FIFOQueue files;
    files.enqueue(Bytes(path));
    files.close();
    const Reader reader(format);
    const auto drain = [&] {
      for (;;) std::ignore = reader.read(files);
    };
    EXPECT_EQ(error_of(drain), recorded.value("error", "OutOfRange"));
    EXPECT_EQ(reader.records_produced(), recorded["reader"]["records"]);
    if (!recorded.contains("error")) {
      EXPECT_EQ(strings_in(read_records(path, TfRecords())), records);
    }

    for (std::size_t i = 0; i < recorded.value("examples", Json::array()).size(); ++i) {
      Json wanted = recorded["examples"][i];
      for (Json& feature : wanted) {
        if (!feature.contains("float_list")) continue;
        for (Json& value : feature["float_list"])
          value = value.is_number() ? Json(value.get<float>()) : value;
      }
      EXPECT_EQ(json_of(decode_example(records[i])).dump(), wanted.dump());
      EXPECT_EQ(json_of(decode_example(encode_example(decode_example(records[i])))).dump(), wanted.dump());
    }
  }
}

}  // namespace
}  // namespace shoal::test
