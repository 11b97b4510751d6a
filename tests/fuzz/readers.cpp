// A libFuzzer target for the reader that $GRAPHOPT_READER names. Any input must be read, or refused
// with an error of the user's; and a graph that was read must print.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "graphopt/error.h"
#include "graphopt/json.h"
#include "graphopt/rules.h"
#include "graphopt/target.h"
#include "graphopt/text.h"

namespace {

void read(std::string_view reader, std::string_view text) {
  using namespace graphopt;
  if (reader == "rules") {
    RuleSet().parse(text);
  } else if (reader == "target") {
    parse_target(text);
  } else {
    const auto graph =
        reader == "json" ? parse_json(text, standard_ops()) : parse_text(text, standard_ops());
    static_cast<void>(to_text(*graph) + to_json(*graph));
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer names it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const char* const reader =
      std::getenv("GRAPHOPT_READER");  // NOLINT(concurrency-mt-unsafe)
  try {
    read(reader != nullptr ? reader : "json", {reinterpret_cast<const char*>(data), size});
  } catch (const graphopt::Error& error) {
    if (error.kind() == graphopt::ErrorKind::Internal) throw;
  }
  return 0;
}
