#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace shoal::detail {

/// Room on the host for the addresses of operands. Each thread keeps the room that it has used, so a steady
/// step allocates none.
class PointerTable {
 public:
  PointerTable();
  PointerTable(const PointerTable&) = delete;
  PointerTable& operator=(const PointerTable&) = delete;
  ~PointerTable();

  struct Operands {
    std::span<const std::byte*> reads;
    std::span<std::byte*> writes;
  };

  /// Valid until the next call.
  Operands sized(std::size_t reads, std::size_t writes) {
    if (pointers_.reads.size() < reads) pointers_.reads.resize(reads);
    if (pointers_.writes.size() < writes) pointers_.writes.resize(writes);
    return {{pointers_.reads.data(), reads}, {pointers_.writes.data(), writes}};
  }

 private:
  struct Pointers {
    std::vector<const std::byte*> reads;
    std::vector<std::byte*> writes;
  };

  static std::vector<Pointers>* spare();

  Pointers pointers_;
};

}  // namespace shoal::detail
