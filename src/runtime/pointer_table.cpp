#include "runtime/pointer_table.h"

namespace shoal::detail {
namespace {

thread_local bool thread_is_ending = false;

}  // namespace

std::vector<PointerTable::Pointers>* PointerTable::spare() {
  struct Spare {
    Spare() = default;
    Spare(const Spare&) = delete;
    Spare& operator=(const Spare&) = delete;
    ~Spare() { thread_is_ending = true; }

    std::vector<Pointers> tables;
  };
  // Static objects may run programs during exit, after the main thread's own objects are gone.
  if (thread_is_ending) return nullptr;
  thread_local Spare own;
  return &own.tables;
}

PointerTable::PointerTable() {
  std::vector<Pointers>* const tables = spare();
  if (tables == nullptr || tables->empty()) return;
  pointers_ = std::move(tables->back());
  tables->pop_back();
}

PointerTable::~PointerTable() {
  if (std::vector<Pointers>* const tables = spare()) tables->push_back(std::move(pointers_));
}

}  // namespace shoal::detail
