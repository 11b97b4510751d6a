// Times a library from a process that has neither Python nor libtorch. shipping.py runs it.
#include <chrono>
#include <fstream>
#include <iostream>

#include "graphopt/run.h"

using graphopt::run::Instance;
using graphopt::run::Tensor;

namespace {

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Tensor random_ids(int64_t batch, int64_t length, int64_t vocabulary, std::mt19937_64& random) {
  Tensor ids(graphopt::run::dtype_of<int64_t>(), {batch, length});
  for (int64_t& id : ids.values<int64_t>())
    id = std::uniform_int_distribution<int64_t>(1, vocabulary - 1)(random);
  return ids;
}

// Each shape on the input is called after another shape, and then after itself.
void time_shapes(const char* library, int64_t vocabulary) {
  Instance model(library);
  std::mt19937_64 random(vocabulary);
  for (int64_t batch = 0, length = 0; std::cin >> batch >> length;) {
    const Tensor ids = random_ids(batch, length, vocabulary, random);
    const double changed = seconds_of([&] { model({{"ids", ids}}); });
    std::cout << changed << ' ' << seconds_of([&] { model({{"ids", ids}}); }) << '\n';
  }
}

// Prints the seconds from opening to the first answer, and the peak of resident bytes.
void generate(const char* library, int64_t vocabulary) {
  constexpr int kPrompt = 16;
  constexpr int kTokens = 256;
  std::mt19937_64 random(vocabulary);
  std::unique_ptr<Instance> model;
  std::cout << seconds_of([&] {
    model = std::make_unique<Instance>(library);
    model->call("prefill", {{"tokens", random_ids(1, kPrompt, vocabulary, random)}});
  });
  for (int i = 0; i < kTokens; ++i)
    model->call("decode", {{"tokens", random_ids(1, 1, vocabulary, random)}});
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  int64_t kibibytes = 0;
  status >> kibibytes;
  std::cout << ' ' << kibibytes * 1024 << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: shipping shapes|generate LIBRARY VOCABULARY");
  (argv[1] == std::string("shapes") ? time_shapes : generate)(argv[2], std::stoll(argv[3]));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
