// Elements, datasets, files of records and queues.

#include <cstdint>
#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "elements.h"
#include "shoal/records.h"
#include "shoal/tfrecord.h"

namespace shoal::python {
namespace {

using namespace data;
using Size = std::int64_t;
using OpenIterator = Closable<Iterator>;

nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Element named(const std::vector<std::string>& paths, const std::vector<Value>& values) {
  std::vector<std::pair<std::string, Value>> leaves;
  for (const Value& value : values) leaves.emplace_back(paths.at(leaves.size()), value);
  return Element::named(std::move(leaves));
}

/// None for a plain tuple.
std::optional<std::vector<std::string>> paths_of(const Element& element) {
  if (!element.has_names()) return std::nullopt;
  std::vector<std::string> paths;
  for (std::size_t i = 0; i < element.size(); ++i) paths.push_back(element.path(i));
  return paths;
}

/// Makes each element the child `index` of a tuple, so that `zip` keeps the structures of its sides.
Dataset nested(const Dataset& dataset, int index) {
  return dataset.map([name = std::to_string(index)](const Element& element) {
    std::vector<std::string> paths{name};
    if (element.has_names() || element.size() != 1) {
      paths.clear();
      for (std::size_t i = 0; i < element.size(); ++i) paths.push_back(name + '.' + element.path(i));
    }
    return named(paths, element.values());
  });
}

void bind_elements(nb::module_& module) {
  nb::class_<Bytes>(module, "Bytes")
      .def_prop_ro("shape", &Bytes::shape)
      .def("strings", [](const Bytes& self) {
        std::vector<nb::bytes> strings;
        for (Size i = 0; i < self.size(); ++i) strings.push_back(bytes_of(self.at(i)));
        return strings;
      });
  module.def("byte_strings", [](const std::vector<nb::bytes>& strings, const Shape& shape) {
    std::vector<std::string_view> views;
    for (const nb::bytes& string : strings) views.push_back(view_of(string));
    return Bytes(views, shape);
  });
  nb::class_<Element>(module, "Element")
      .def(nb::init<std::vector<Value>>())
      .def_static("named", named)
      .def("values", [](const Element& self) { return self.values(); })
      .def("paths", paths_of);
}

void bind_dataset(nb::module_& module) {
  using Expand = std::function<Dataset(Element)>;
  using Next = std::function<std::optional<Element>()>;
  nb::class_<OpenIterator>(module, "Iterator")
      .def("close", &OpenIterator::close)
      .def("next",
           [](const OpenIterator& self, Timeout timeout) {
             return self.use(timeout, [](Iterator& own, const WaitLimit& limit) { return own.next(limit); });
           })
      .def("save", [](const OpenIterator& self, Timeout timeout) {
        return bytes_of(
            self.use(timeout, [](Iterator& own, const WaitLimit& limit) { return own.save(limit); }));
      });
  nb::class_<Dataset>(module, "Dataset")
      .def_static("range", nb::overload_cast<Size, Size, Size>(&Dataset::range))
      .def_static("from_tensors", &Dataset::from_tensors, kUnlocked)
      .def_static(
          "from_tensor_slices", [](const Element& batch) { return Dataset::from_tensor_slices(batch); },
          kUnlocked)
      .def_static("from_generator",
                  [](const std::function<Next()>& start) {
                    return Dataset::from_generator([start]() -> Dataset::Generator {
                      return [next = start()](const WaitLimit& /*limit*/) { return next(); };
                    });
                  })
      .def_static("list_files", &Dataset::list_files, kUnlocked)
      .def("map", [](const Dataset& self, const std::function<Element(Element)>& function,
                     int threads) { return self.map(function, threads); })
      .def("filter",
           [](const Dataset& self, const std::function<bool(Element)>& keep) { return self.filter(keep); })
      .def("flat_map", [](const Dataset& self, const Expand& function) { return self.flat_map(function); })
      .def("interleave", [](const Dataset& self, const Expand& function, Size cycle, Size block,
                            bool parallel) { return self.interleave(function, {cycle, block, parallel}); })
      .def("padded_batch",
           [](const Dataset& self, Size size, const std::vector<Shape>& shapes,
              const std::vector<Value>& values,
              bool drop_remainder) { return self.padded_batch(size, {shapes, values}, drop_remainder); })
      .def("batch", &Dataset::batch)
      .def("unbatch", &Dataset::unbatch)
      .def("repeat", &Dataset::repeat)
      .def("shuffle", &Dataset::shuffle)
      .def("skip", &Dataset::skip)
      .def("take", &Dataset::take)
      .def("shard", &Dataset::shard)
      .def("nested", nested)
      .def("zip", &Dataset::zip)
      .def("concatenate", &Dataset::concatenate)
      .def("cache", &Dataset::cache)
      .def("prefetch", &Dataset::prefetch)
      .def("iterator",
           [](const Dataset& self, std::uint64_t epoch) {
             return OpenIterator(
                 waiting({}, [&](const WaitLimit& /*limit*/) { return self.iterator(epoch); }));
           })
      .def("restore", [](const Dataset& self, const nb::bytes& saved, Timeout timeout) {
        const std::string_view position = view_of(saved);
        return OpenIterator(
            waiting(timeout, [&](const WaitLimit& limit) { return self.restore(position, limit); }));
      });
}

void bind_records(nb::module_& module) {
  module.def(
      "text_lines",
      [](const std::string& pattern, Size skip) { return read_records(pattern, TextLines{skip}); },
      kUnlocked);
  module.def(
      "csv_records",
      [](const std::string& pattern, bool header, char separator) {
        return read_records(pattern, CsvRecords{header, separator});
      },
      kUnlocked);
  module.def(
      "fixed_length_records",
      [](const std::string& pattern, Size record, Size header, Size footer) {
        return read_records(pattern, FixedLengthRecords{record, header, footer});
      },
      kUnlocked);
  module.def(
      "tfrecords", [](const std::string& pattern) { return read_records(pattern, TfRecords{}); }, kUnlocked);
  module.def(
      "decode_csv",
      [](const Bytes& records, const std::vector<std::pair<LeafType, std::optional<Value>>>& defaults,
         const std::string& delimiter, bool quotes, const std::string& missing,
         const std::vector<Size>& selected) {
        std::vector<CsvColumn> columns(defaults.size(), kBytes);
        for (std::size_t i = 0; i < defaults.size(); ++i) {
          columns[i].type = value_type(defaults[i].first);
          columns[i].fallback = defaults[i].second;
        }
        return decode_csv(records, columns, {delimiter, quotes, missing, selected}).values();
      },
      kUnlocked);
  module.def("decode_raw", decode_raw, kUnlocked);
  module.def(
      "parse_example",
      [](const Bytes& records,
         const std::map<std::string, std::tuple<LeafType, Shape, std::optional<Value>>>& wanted) {
        std::map<std::string, FeatureSpec> features;
        for (const auto& [name, spec] : wanted)
          features.emplace(name,
                           FeatureSpec{value_type(std::get<0>(spec)), std::get<1>(spec), std::get<2>(spec)});
        return parse_example(records, features);
      },
      kUnlocked);
}

void bind_queues(nb::module_& module) {
  nb::class_<Queue>(module, "Queue")
      .def("enqueue",
           [](const Queue& self, const Element& element, bool many, Timeout timeout) {
             waiting(timeout, [&](const WaitLimit& limit) {
               many ? self.enqueue_many(element, limit) : self.enqueue(element, limit);
             });
           })
      .def("dequeue",
           [](const Queue& self, std::optional<Size> count, bool up_to, Timeout timeout) {
             return waiting(timeout, [&](const WaitLimit& limit) {
               if (!count) return self.dequeue(limit);
               return up_to ? self.dequeue_up_to(*count, limit) : self.dequeue_many(*count, limit);
             });
           })
      .def("close",
           [](const Queue& self, Timeout timeout) {
             waiting(timeout, [&](const WaitLimit& limit) { self.close(limit); });
           })
      .def("close_and_cancel", &Queue::close_and_cancel, kUnlocked)
      .def("size", &Queue::size, kUnlocked)
      .def("waiting", &Queue::waiting, kUnlocked)
      .def("is_closed", &Queue::is_closed, kUnlocked);
  module.def("fifo_queue", [](Size capacity, const std::string& name) -> Queue {
    return FIFOQueue({.capacity = capacity, .name = name});
  });
  module.def("padding_queue", [](Size capacity, const std::string& name) -> Queue {
    return PaddingFIFOQueue({.capacity = capacity, .name = name});
  });
  module.def("shuffle_queue",
             [](Size capacity, const std::string& name, Size reserve, std::uint64_t seed) -> Queue {
               return RandomShuffleQueue({.capacity = capacity, .name = name}, reserve, seed);
             });
}

}  // namespace

void bind_datasets(nb::module_& module) {
  bind_elements(module);
  bind_dataset(module);
  bind_records(module);
  bind_queues(module);
}

}  // namespace shoal::python
