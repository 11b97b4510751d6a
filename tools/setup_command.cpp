#include <iostream>

#include "commands.h"
#include "deploy/surroundings.h"
#include "libtorch/parts.h"
#include "support/outputs.h"

namespace graphopt::cli {

void setup_command(int argc, char** argv) {
  CLI::App app(
      "Says what graphopt finds here, and builds now the parts that must match PyTorch.\n"
      "Otherwise each is built when it is first needed.",
      "graphopt setup");
  // The Python package passes these two.
  std::string python_headers;
  bool prints_extension = false;
  app.add_option("--python-headers", python_headers)->group("");
  app.add_flag("--print-extension", prints_extension)->group("")->needs("--python-headers");
  if (!parse(app, argc, argv)) return;

  std::vector<libtorch::Part> parts = {libtorch::bridge()};
  if (!python_headers.empty()) parts.push_back(libtorch::python_extension(python_headers));
  if (prints_extension) {
    // Most models need the bridge next, and on a second core it is ready before the extension.
    replace_files({{"-", libtorch::obtain(parts).back()}});
    return;
  }
  std::cout << describe_surroundings() << std::flush;
  parts.push_back(libtorch::readers());
  const std::string folder = libtorch::install(parts);
  std::cout << "ready     the parts for this PyTorch are in " << folder << '\n';
}

}  // namespace graphopt::cli
