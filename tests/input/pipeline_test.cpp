// Datasets, queues and their threads.

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>
#include <random>

#include "input/helpers.h"
#include "shoal/coordinator.h"
#include "shoal/data.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal::test {
namespace {

using namespace data;
using ::testing::ElementsAre;

Numbers iota(std::int64_t count) {
  Numbers all(static_cast<std::size_t>(count));
  std::iota(all.begin(), all.end(), 0);
  return all;
}

template <class List>
List sorted(List list) {
  std::ranges::sort(list);
  return list;
}

Dataset slices(const Element& batch) { return Dataset::from_tensor_slices(batch); }

Dataset from_queue(const Queue& queue) {
  return Dataset::from_generator(
      [queue] { return [queue](const WaitLimit& limit) { return queue.dequeue(limit); }; });
}

TEST(Dataset, AnErrorKeepsThePlaceOfItsElement) {
  const Dataset faulty = Dataset::range(7).map([](const Array& x) {
    if (x.item<int>() == 2) throw DataLoss("two");
    return x;
  });
  const auto outcomes = [](const Dataset& dataset) {
    Numbers all;
    for (Iterator iterator = dataset.iterator();;) {
      try {
        const std::optional<Element> element = iterator.next();
        if (!element) return all;
        all.push_back(element->array().item<int>());
      } catch (const DataLoss&) {
        all.push_back(-1);
      }
    }
  };
  EXPECT_THAT(outcomes(faulty.take(4)), ElementsAre(0, 1, -1, 3));
  EXPECT_THAT(outcomes(faulty.skip(4)), ElementsAre(-1, 4, 5, 6));
  EXPECT_THAT(outcomes(faulty.shard(2, 0)), ElementsAre(0, -1, 4, 6));
}

TEST(Dataset, ARestoredBufferIsOnItsDevice) {
  const Dataset shuffled = Dataset::from_tensor_slices(arange(6), devices().back()).shuffle(4, 0);
  Iterator iterator = shuffled.iterator();
  iterator.next();
  Iterator again = shuffled.restore(iterator.save());
  for (int left = 0; left < 5; ++left)
    EXPECT_THAT(again.next().value().array().devices(), ElementsAre(devices().back()));
}

TEST(Queue, IsNotAtItsEndWhileElementsMayComeBack) {
  const PaddingFIFOQueue queue({.capacity = 2});
  queue.enqueue(arange(1));
  queue.enqueue(arange(3));
  queue.close();
  const auto refuse = [&](const std::vector<Element>& /*elements*/) {
    static_cast<void>(queue.dequeue(no_wait()));
  };
  EXPECT_THROW(static_cast<void>(queue.dequeue_approved(2, false, refuse)), DeadlineExceeded);
  EXPECT_EQ(queue.dequeue().array().size(), 1);
}

TEST(Dataset, BatchesAndInterleavesAsTensorFlowDoes) {
  const Dataset batches = Dataset::range(10).repeat(3).batch(7);
  EXPECT_THAT(numbers_in(batches.skip(4)), ElementsAre(8, 9));
  for (const bool parallel : {false, true}) {
    EXPECT_EQ(
        numbers_in(batches.interleave(slices, {3, 2, parallel})),
        (Numbers{0, 1, 7, 8, 4, 5, 2, 3, 9, 0, 6, 7, 4, 5, 1, 2, 8, 9, 6, 3, 0, 1, 2, 8, 9, 3, 4, 5, 6, 7}));
  }
}

struct Photo {
  Array pixels;
  Bytes file;
  SHOAL_FIELDS(pixels, file)
};

TEST(Dataset, CarriesTreesOfArraysAndStrings) {
  const Dataset photos =
      slices(Photo{array({1.0F, 2.0F, 3.0F}), Bytes(Strings{"a", "bb", ""})}).map([](const Photo& photo) {
        return Photo{photo.pixels * 2, photo.file};
      });
  const Element batch = *photos.batch(3).begin();
  EXPECT_EQ(to_string(batch), "(pixels: f32[3], file: bytes[3])");
  EXPECT_THAT(batch.as<Photo>().pixels.to_vector<float>(), ElementsAre(2, 4, 6));
  EXPECT_THAT(batch.bytes("file").to_vector(), ElementsAre("a", "bb", ""));
  EXPECT_EQ(strings_in(photos.filter([](const Array& /*pixels*/, const Bytes& file) {
              return file.item().size() == 2;
            }),
                       1),
            Strings{"bb"});
  EXPECT_FALSE((*Dataset::range(2).zip(Dataset::range(2)).begin()).as<Examples>().mask.defined());
  EXPECT_TRUE(
      throws([&] { std::ignore = batch.as<Examples>(); }, {"pixels: f32[3]", "inputs, targets, mask"}));
  EXPECT_TRUE(throws([&] { std::ignore = batch.array("file"); }, {"no array"}));
}

TEST(Dataset, PreloadedRowsAndTheirBatchesStayOnTheirDevice) {
  const Dataset batches =
      Dataset::from_tensor_slices(arange(1000, DType::i64), devices().back()).shuffle(1000).batch(10);
  const MemoryCounters before = memory_counters();
  for (const Element& batch : batches) EXPECT_THAT(batch.array().devices(), ElementsAre(devices().back()));
  EXPECT_EQ(memory_counters().bytes_to_host, before.bytes_to_host);
  EXPECT_EQ(memory_counters().bytes_to_devices, before.bytes_to_devices);
}

TEST(Dataset, ShufflesBySeedAndAnewEachRound) {
  const auto order = [](std::uint64_t seed) {
    return numbers_in(Dataset::range(50).shuffle(20, seed).repeat(2));
  };
  const Numbers both = order(1);
  EXPECT_EQ(both, order(1));
  EXPECT_NE(both, order(2));
  const Numbers first(both.begin(), both.begin() + 50);
  const Numbers second(both.begin() + 50, both.end());
  EXPECT_NE(first, second);
  EXPECT_EQ(sorted(first), iota(50));
  EXPECT_EQ(sorted(second), iota(50));
  const Dataset once = Dataset::range(50).shuffle(20);
  EXPECT_NE(numbers_in(once.iterator(1)), numbers_in(once));
}

TEST(Dataset, AParallelMapKeepsTheOrderWhenALaterElementFinishesFirst) {
  std::promise<void> second_done;
  const auto work = [&, done = second_done.get_future().share()](const Array& x) {
    if (x.item<std::int64_t>() == 0) done.wait();
    if (x.item<std::int64_t>() == 1) second_done.set_value();
    return x;
  };
  EXPECT_EQ(numbers_in(Dataset::range(100).map(work, 3)), iota(100));
}

TEST(Dataset, ACacheComputesEachElementOnceForAllThreads) {
  std::atomic<int> calls = 0;
  const Dataset cached = Dataset::range(200).map([&](const Array& x) { return ++calls, x; }).cache();
  auto other = std::async(std::launch::async, [&] { return numbers_in(cached); });
  EXPECT_EQ(numbers_in(cached.repeat(2)).size(), 400);
  EXPECT_EQ(other.get(), iota(200));
  EXPECT_EQ(calls, 200);
}

/// Random stages, with and without threads. Both give the same elements.
Dataset random_pipeline(std::minstd_rand random, bool threads) {
  Dataset dataset = Dataset::range(30);
  for (int stage = 0; stage < 5; ++stage) {
    const auto n = static_cast<std::int64_t>(1 + random() % 4);
    const auto twice = [](const Array& x) {
      return Dataset::range(2 * x.item<std::int64_t>()).shuffle(3).take(2);
    };
    const std::vector<Dataset> choices{
        dataset.shuffle(4 * n, random()),
        threads ? dataset.prefetch(n) : dataset,
        dataset.map([](const Array& x) { return number(x.item<std::int64_t>() + 1); }, threads ? 3 : 1),
        dataset.batch(n).unbatch(),
        dataset.interleave(twice, {n, 2, threads}).take(40),
        dataset.repeat(2).shard(2, n % 2),
        dataset.skip(n).concatenate(Dataset::range(n)),
        dataset.cache(),
        dataset.zip(dataset.skip(1)).map([](const Array& /*first*/, const Array& second) { return second; })};
    dataset = choices[random() % choices.size()];
  }
  return dataset;
}

TEST(Dataset, AnyPipelineResumesAnywhereWithTheSameRemainingSequence) {
  for (unsigned seed = 1; seed <= 40; ++seed) {
    const Numbers whole = numbers_in(random_pipeline(std::minstd_rand(seed), false));
    Iterator iterator = random_pipeline(std::minstd_rand(seed), true).iterator();
    const auto cut = static_cast<std::ptrdiff_t>(std::size_t{seed} * 7 % (whole.size() + 1));
    for (std::ptrdiff_t i = 0; i < cut; ++i)
      ASSERT_EQ(iterator.next()->array().item<std::int64_t>(), whole[i]) << seed;
    const std::string saved = iterator.save();
    const Numbers rest(whole.begin() + cut, whole.end());
    EXPECT_EQ(numbers_in(random_pipeline(std::minstd_rand(seed), true).restore(saved)), rest) << seed;
    EXPECT_EQ(numbers_in(iterator), rest) << seed;
  }
}

TEST(Dataset, ResumesInsideAShuffleBufferWithPrefetchOverFiles) {
  const ScratchFolder folder;
  std::string lines;
  for (int line = 0; line < 40'000; ++line) lines += "line " + std::to_string(line) + '\n';
  write_file(folder / "a.txt", lines);
  append_gzip(folder / "b.txt.gz", lines);
  const auto open = [](const Bytes& file) { return read_keyed_records(file.item(), TextLines()).batch(500); };
  const Dataset dataset =
      Dataset::list_files(folder / "*").interleave(open, {.parallel = true}).shuffle(10, 5).prefetch(4);
  Iterator iterator = dataset.iterator();
  for (int i = 0; i < 130; ++i) iterator.next();
  std::string saved = iterator.save();
  const Strings rest = strings_in(iterator);
  EXPECT_EQ(rest.size(), 30 * 500);
  EXPECT_EQ(strings_in(dataset.restore(saved)), rest);

  EXPECT_TRUE(throws([&] { std::ignore = dataset.take(3).restore(saved); }, {"shuffle(10, 5)", "take(3)"}));
  saved[saved.size() / 2] ^= 1;
  EXPECT_THROW(std::ignore = dataset.restore(saved), DataLoss);
}

TEST(Dataset, AGeneratorIsRunUpToARestoredPosition) {
  const Dataset squares = Dataset::from_generator([] {
    return [n = 0](const WaitLimit& /*limit*/) mutable -> std::optional<Element> {
      if (++n > 4) return std::nullopt;
      return number(n * n);
    };
  });
  Iterator iterator = squares.iterator();
  iterator.next();
  EXPECT_THAT(numbers_in(squares.restore(iterator.save())), ElementsAre(4, 9, 16));
}

TEST(Dataset, WorkersShareUnevenFilesAndEveryLineIsUsedOnce) {
  const ScratchFolder folder;
  const Dataset lines =
      read_records(write_file(folder / "one.txt", "a\nb\nc\nd\ne\nf\ng\nh\ni\nj\nk\n").string(), TextLines());
  Strings all = strings_in(lines.shard(2, 0).batch(1));
  EXPECT_EQ(all.size(), 6);
  for (const std::string& line : strings_in(lines.shard(2, 1).batch(1))) all.push_back(line);
  EXPECT_EQ(sorted(all), strings_in(lines));
}

TEST(Dataset, AWaitEndsOnTimeOrOnRequestAndLosesNothing) {
  for (const bool ahead : {false, true}) {
    const FIFOQueue queue;
    const Dataset pairs = from_queue(queue).batch(2).zip(Dataset::range(9));
    Iterator iterator = (ahead ? pairs.prefetch(2) : pairs).iterator();
    queue.enqueue(number(7));
    EXPECT_THROW(iterator.next(no_wait()), DeadlineExceeded);
    const WaitLimit limit;
    auto blocked = std::async(std::launch::async, [&] { iterator.next(limit); });
    await([&] { return queue.waiting() == 1; });
    limit.cancellation.cancel();
    EXPECT_THROW(blocked.get(), Cancelled);
    queue.enqueue(number(8));
    EXPECT_THAT(iterator.next()->array().to_vector<std::int64_t>(), ElementsAre(7, 8));
    // The iterator now ends with its thread blocked on the queue.
    if (ahead) await([&] { return queue.waiting() == 1; });
  }
  Iterator endless =
      Dataset::range(2).repeat().filter([](const Array& /*x*/) { return false; }).prefetch(1).iterator();
  EXPECT_THROW(endless.next(no_wait()), DeadlineExceeded);
}

TEST(Queue, ATimedOutEnqueueSaysHowManyWentIn) {
  const FIFOQueue queue({.capacity = 3, .name = "rows"});
  EXPECT_TRUE(throws<DeadlineExceeded>([&] { queue.enqueue_many(arange(5), no_wait()); },
                                       {"\"rows\"", "3 of the 5"}));
}

TEST(Queue, ManyProducersAndConsumersMoveEachElementOnce) {
  constexpr std::int64_t kThreads = 6;
  constexpr std::int64_t kEach = 600;
  for (const Queue& queue : std::vector<Queue>{FIFOQueue({.capacity = 5}), PaddingFIFOQueue({.capacity = 1}),
                                               RandomShuffleQueue({.capacity = 20}, 10)}) {
    std::vector<std::future<void>> producers;
    std::vector<std::future<Numbers>> consumers;
    for (std::int64_t thread = 0; thread < kThreads; ++thread) {
      producers.push_back(std::async(std::launch::async, [&, thread] {
        for (std::int64_t i = thread * kEach; i < (thread + 1) * kEach; i += 3) {
          queue.enqueue(number(i));
          queue.enqueue_many(array(Numbers{i + 1, i + 2}));
        }
      }));
      consumers.push_back(std::async(std::launch::async, [&, thread] {
        std::vector<Element> taken;
        for (;;) {
          try {
            // Some give up all the time, and put back what they had.
            taken.push_back(thread == 0
                                ? queue.dequeue()
                                : queue.dequeue_up_to(2 * thread, thread % 2 == 0 ? no_wait() : WaitLimit()));
          } catch (const DeadlineExceeded&) {
            std::this_thread::yield();
          } catch (const OutOfRange&) {
            return numbers_in(taken);
          }
        }
      }));
    }
    for (auto& producer : producers) producer.get();
    queue.close();
    Numbers all;
    for (auto& consumer : consumers) std::ranges::copy(consumer.get(), std::back_inserter(all));
    EXPECT_EQ(sorted(all), iota(kThreads * kEach));
  }
}

Producer dequeuer(const Queue& queue) {
  return [queue](const WaitLimit& limit) { return queue.dequeue(limit); };
}

std::vector<Element> drain(const Producer& producer) {
  std::vector<Element> all;
  EXPECT_THROW(for (;;) all.push_back(producer({})), OutOfRange);
  return all;
}

TEST(Coordinator, AProducerThatThrowsWakesEveryConsumerWithItsError) {
  Coordinator coordinator;
  const FIFOQueue first;
  const FIFOQueue second;
  const auto failing = [&](const WaitLimit& /*limit*/) -> Element {
    await([&] { return second.waiting() == 3; });
    throw IoError("the disk is gone");
  };
  QueueRunner{second, {dequeuer(first)}}.start(coordinator);
  QueueRunner{first, {failing}}.start(coordinator);
  std::vector<std::future<Element>> consumers;
  for (int i = 0; i < 3; ++i)
    consumers.push_back(std::async(std::launch::async, [&] { return second.dequeue_many(2); }));
  for (auto& consumer : consumers)
    EXPECT_TRUE(throws<IoError>([&] { consumer.get(); }, {"the disk is gone"}));
  EXPECT_TRUE(throws<IoError>([&] { coordinator.join(); }, {"the disk is gone"}));
}

TEST(Coordinator, AStopReleasesBlockedProducersAndJoinNamesStragglers) {
  Coordinator coordinator;
  const Queue endless = range_input_producer(coordinator, 5, {.capacity = 2});
  coordinator.spawn("the watcher", [&](const WaitLimit& /*limit*/) { coordinator.wait_for_stop(); });
  await([&] { return endless.waiting() == 1; });
  EXPECT_TRUE(throws<DeadlineExceeded>([&] { coordinator.join(no_wait()); }, {"the watcher", "No stop"}));
  coordinator.request_stop();
  coordinator.join();
  EXPECT_TRUE(endless.is_closed());
  coordinator.spawn("the latecomer", [](const WaitLimit& /*limit*/) { throw IoError("cannot save"); });
  EXPECT_THROW(coordinator.join(), IoError);
}

TEST(Coordinator, ProducersGiveEachEpochWholeAndBatchesKeepOrPad) {
  Coordinator coordinator;
  const Numbers epochs = numbers_in(drain(dequeuer(range_input_producer(coordinator, 20, {.epochs = 2}))));
  ASSERT_EQ(epochs.size(), 40);
  EXPECT_EQ(sorted(Numbers(epochs.begin(), epochs.begin() + 20)), iota(20));
  EXPECT_FALSE(std::equal(epochs.begin(), epochs.begin() + 20, epochs.begin() + 20));

  const InputOptions once{.epochs = 1, .shuffle = false};
  const auto rows = [&] { return dequeuer(slice_input_producer(coordinator, arange(7, DType::i64), once)); };
  EXPECT_EQ(numbers_in(drain(batch(coordinator, rows(), {.batch = 3}))), iota(6));
  const auto ragged = [next = rows()](const WaitLimit& limit) {
    return arange(next(limit).array().item<std::int64_t>(), DType::i64);
  };
  EXPECT_THAT(numbers_in(std::vector{batch(coordinator, ragged, {.batch = 3, .dynamic_pad = true})({})}),
              ElementsAre(0, 0, 0, 0, 0, 1));
  const Numbers mixed = numbers_in(drain(
      shuffle_batch(coordinator, rows(),
                    {.batch = 3, .threads = 2, .allow_smaller_final_batch = true, .min_after_dequeue = 5})));
  EXPECT_EQ(sorted(mixed), iota(7));
  EXPECT_NE(mixed, iota(7));
  coordinator.join();
}

TEST(Coordinator, FiveReadersTakeFilesFromAQueueAndGiveEachRowOnce) {
  const ScratchFolder folder;
  Strings files;
  for (int file = 0; file < 7; ++file) {
    std::string csv = "id,note\n";
    for (int row = 0; row < 30; ++row) csv += std::to_string(30 * file + row) + ",\"two\nlines\"\n";
    files.push_back(write_file(folder / (std::to_string(file) + ".csv"), csv));
  }
  Coordinator coordinator;
  const Queue names = string_input_producer(coordinator, files, {.epochs = 1});
  std::vector<Producer> readers;
  for (int i = 0; i < 5; ++i) {
    readers.emplace_back([names, reader = Reader(CsvRecords())](const WaitLimit& limit) {
      return decode_csv(reader.read_up_to(names, 4, limit), {DType::i64, kBytes});
    });
  }
  const std::vector<Element> batches = drain(shuffle_batch_join(
      coordinator, readers,
      {.batch = 16, .enqueue_many = true, .allow_smaller_final_batch = true, .min_after_dequeue = 20}));
  EXPECT_EQ(sorted(numbers_in(batches)), iota(210));
  EXPECT_EQ(strings_in(batches, 1), Strings(210, "two\nlines"));
  coordinator.join();
}

}  // namespace
}  // namespace shoal::test
