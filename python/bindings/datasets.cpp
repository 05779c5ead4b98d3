// Elements, datasets, files of records and queues.

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "bindings.h"
#include "elements.h"
#include "shoal/detail/foreign_functions.h"
#include "shoal/images.h"
#include "shoal/records.h"
#include "shoal/tfrecord.h"
#include "stage_function.h"

namespace shoal::python {
namespace {

using namespace data;
using Size = std::int64_t;
using WeakCallback = nb::typed<nb::callable, nb::object(...)>;

/// An iterator that refuses a call while another is under way, as Python's generators do.
class GuardedIterator {
 public:
  explicit GuardedIterator(Iterator iterator) : iterator_(std::move(iterator)) {}

  std::optional<Element> next(const WaitLimit& limit) { return claim()->next(limit); }
  std::string save(const WaitLimit& limit) { return claim()->save(limit); }

 private:
  struct Unclaim {
    void operator()(Iterator* /*iterator*/) const { in_use->clear(); }
    std::atomic_flag* in_use;
  };

  std::unique_ptr<Iterator, Unclaim> claim() {
    if (in_use_->test_and_set()) {
      throw InvalidArgument(
          "the iterator is in use by another call. Give each thread its own, or share it under a lock.");
    }
    return {&iterator_, {in_use_.get()}};
  }

  Iterator iterator_;
  std::unique_ptr<std::atomic_flag> in_use_ = std::make_unique<std::atomic_flag>();
};
using OpenIterator = Closable<GuardedIterator>;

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

template <class Result>
ElementFunction<Result> on_element(const WeakCallback& callback) {
  return
      [function = StageFunction(callback)](const Element& element) { return function.call<Result>(element); };
}

/// `start()` gives a callback for the elements of one pass, and then None.
Dataset generated(const WeakCallback& start) {
  return Dataset::from_generator([function = StageFunction(start)]() -> Dataset::Generator {
    const nb::gil_scoped_acquire locked;
    return [next = StageFunction(function.call<nb::object>())](const WaitLimit& /*limit*/) {
      return next.call<std::optional<Element>>();
    };
  });
}

/// `dataset` as a part of another. It holds `callback`, whose owner takes over its functions' exceptions.
Dataset adopted(const Dataset& dataset, const WeakCallback& callback) {
  return detail::map_errors(dataset, [function = StageFunction(callback)](const std::exception_ptr& error) {
    function.adopt(error);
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
  using detail::detachable;
  nb::class_<OpenIterator>(module, "Iterator")
      .def("close", &OpenIterator::close)
      .def("next",
           [](const OpenIterator& self, Timeout timeout) {
             return self.use(timeout,
                             [](GuardedIterator& own, const WaitLimit& limit) { return own.next(limit); });
           })
      .def("save", [](const OpenIterator& self, Timeout timeout) {
        return bytes_of(
            self.use(timeout, [](GuardedIterator& own, const WaitLimit& limit) { return own.save(limit); }));
      });
  nb::class_<Dataset>(module, "Dataset")
      .def_static("range", nb::overload_cast<Size, Size, Size>(&Dataset::range))
      .def_static("from_tensors", &Dataset::from_tensors, kUnlocked)
      .def_static(
          "from_tensor_slices", [](const Element& batch) { return Dataset::from_tensor_slices(batch); },
          kUnlocked)
      .def_static("from_generator", generated)
      .def_static("from_queue", &Dataset::from_queue)
      .def_static("list_files", &Dataset::list_files, kUnlocked)
      .def("map", [](const Dataset& self, const WeakCallback& function,
                     int threads) { return detachable(self).map(on_element<Element>(function), threads); })
      .def("filter",
           [](const Dataset& self, const WeakCallback& keep) { return self.filter(on_element<bool>(keep)); })
      .def("flat_map",
           [](const Dataset& self, const WeakCallback& function) {
             return self.flat_map(on_element<Dataset>(function));
           })
      .def("interleave",
           [](const Dataset& self, const WeakCallback& function, Size cycle, Size block, bool parallel) {
             return detachable(self).interleave(on_element<Dataset>(function), {cycle, block, parallel});
           })
      .def("adopted", adopted)
      .def("on_own_thread", detail::on_own_thread)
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
      .def("prefetch", [](const Dataset& self, Size count) { return detachable(self).prefetch(count); })
      .def("iterator",
           [](const Dataset& self, std::uint64_t epoch) {
             return OpenIterator(waiting(
                 {}, [&](const WaitLimit& /*limit*/) { return GuardedIterator(self.iterator(epoch)); }));
           })
      .def("restore", [](const Dataset& self, const nb::bytes& saved, Timeout timeout) {
        const std::string_view position = view_of(saved);
        return OpenIterator(waiting(
            timeout, [&](const WaitLimit& limit) { return GuardedIterator(self.restore(position, limit)); }));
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
      "decode_image",
      [](const Bytes& content, int channels) { return decode_image(content.item(), channels); }, kUnlocked);
  module.def("resize_image", resize_image, kUnlocked);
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
  bind_stage_errors();
  bind_elements(module);
  bind_dataset(module);
  bind_records(module);
  bind_queues(module);
}

}  // namespace shoal::python
