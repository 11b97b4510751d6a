#include <malloc.h>

#include <exception>
#include <map>

#include "commands.h"
#include "support/leftovers.h"
#include "terminal.h"

using graphopt::ErrorKind;
using namespace graphopt::cli;

int main(int argc, char** argv) try {
#ifdef M_MXFAST
  mallopt(M_MXFAST, 0);  // Merging the fast bins would take a tenth of the time on a large graph.
#endif
  graphopt::clean_up_on_signals();
  const std::map<std::string_view, void (*)(int, char**)> commands = {
      {"inspect", inspect_command}, {"identify", identify_command}, {"bundle", bundle_command},
      {"run", run_command},         {"ops", ops_command},           {"setup", setup_command}};
  const auto command = commands.find(argc > 1 ? argv[1] : "");
  command != commands.end() ? command->second(argc - 1, argv + 1) : compile_command(argc, argv);
  return 0;
} catch (const graphopt::Error& error) {
  return report_failure(error.kind(), error.what());
} catch (const std::bad_alloc&) {
  return report_failure(ErrorKind::System, "out of memory");
} catch (const std::exception& error) {
  return report_failure(ErrorKind::Internal, error.what());
}
