// Continues a prompt of token ids, by always taking the likeliest token.
#include <algorithm>
#include <iostream>

#include "graphopt/run.h"

using graphopt::run::Instance;
using graphopt::run::Tensor;

int main(int argc, char** argv) try {
  if (argc < 4) throw std::invalid_argument("usage: generate LIBRARY COUNT TOKEN...");
  Instance model(argv[1]);  // It has the weights, and a cache of its own.
  std::vector<int64_t> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));

  const char* entry = "prefill";
  for (int left = std::stoi(argv[2]); left > 0; --left) {
    const Tensor result =
        model.call(entry, {{"tokens", Tensor(tokens, {1, std::ssize(tokens)})}})[0];
    const std::span<float> logits = result.values<float>();
    tokens = {std::ranges::max_element(logits) - logits.begin()};
    std::cout << tokens[0] << '\n' << std::flush;
    entry = "decode";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
