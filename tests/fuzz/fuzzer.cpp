// fuzzer [--parser=NAME CORPUS LIBFUZZER-FLAGS...]: fuzzes one parser, or lists them all.

#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "flow/graph_parser.h"
#include "input/parsers.h"
#include "support/files.h"

namespace {

const shoal::test::ScratchFolder& scratch() {
  static const shoal::test::ScratchFolder folder;
  return folder;
}

const shoal::test::Parser* chosen = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  static auto parsers = shoal::test::all_parsers(scratch().path());
  parsers["graph"] = shoal::test::graph_parser(scratch().path());
  constexpr std::string_view kFlag = "--parser=";
  const std::string first = *count > 2 ? (*words)[1] : "";
  if (!first.starts_with(kFlag) || !parsers.contains(first.substr(kFlag.size()))) {
    for (const auto& [name, parser] : parsers) std::cout << name << '\n';
    std::exit(*count == 1 ? 0 : 2);
  }
  chosen = &parsers.at(first.substr(kFlag.size()));
  if (const std::filesystem::path corpus = (*words)[2]; std::filesystem::is_directory(corpus)) {
    for (std::size_t i = 0; i < chosen->seeds.size(); ++i)
      shoal::test::write_file(corpus / ("seed-" + std::to_string(i)), chosen->seeds[i]);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  shoal::test::try_parser(*chosen, {reinterpret_cast<const char*>(bytes), size}, scratch().path());
  return 0;
}
