// Does to a library's instances what its input says, and prints a line for each command.
#include <deque>
#include <fstream>
#include <iostream>
#include <sstream>

#include "graphopt/run.h"

using graphopt::run::Instance;
using graphopt::run::Tensor;

namespace {

// Its rank, its sizes, and a value for all its elements.
Tensor read_tensor(std::istream& words) {
  size_t rank = 0;
  words >> rank;
  graphopt::run::Sizes sizes(rank);
  for (int64_t& size : sizes) words >> size;
  float value = 0;
  words >> value;
  Tensor tensor(graphopt::run::dtype_of<float>(), sizes);
  std::ranges::fill(tensor.values<float>(), value);
  return tensor;
}

void print(const Tensor& tensor) {
  for (const float value : tensor.values<float>().first(std::min<size_t>(tensor.count(), 64)))
    std::cout << value << ' ';
}

void obey(std::deque<Instance>& instances, const std::string& line) {
  std::istringstream words(line);
  size_t number = 0;
  std::string verb;
  std::string name;
  words >> number >> verb >> name;
  Instance& instance = instances.at(number);
  if (verb == "copy") instances.emplace_back(instance);
  if (verb == "open") instances.emplace_back(name);
  if (verb == "call") print(instance.call(name, {{"x", read_tensor(words)}})[0]);
  if (verb == "get") print(instance.get(name));
  if (verb == "set") instance.set(name, read_tensor(words));
  if (verb == "reset") instance.reset();
  if (verb == "load") instance.load(name);
  if (verb == "save") instance.save(name);
  if (verb == "save_state") instance.save_state(name);
  std::ifstream status("/proc/self/status");
  for (std::string row; verb == "status" && std::getline(status, row);) {
    if (row.starts_with(name)) std::cout << std::stol(row.substr(name.size() + 1)) * 1024;
  }
}

}  // namespace

int main(int /*argc*/, char** argv) try {
  std::deque<Instance> instances;
  instances.emplace_back(argv[1]);
  std::cout.precision(9);
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    try {
      obey(instances, line);
    } catch (const graphopt::run::Error& error) {
      std::cout << "error: " << error.what();
    }
  }
} catch (const std::exception& error) {
  std::cout << "error: " << error.what() << '\n';
}
