// Embeds batches of token ids, on several threads that share one instance.
//
// Each line of the input is a batch: its sentences, its length, and then its ids, where 0 is
// padding. Each line of the output has one batch's embeddings.
#include <atomic>
#include <future>
#include <iostream>

#include "graphopt/run.h"

using graphopt::run::Instance;
using graphopt::run::Tensor;

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: embed LIBRARY THREADS < BATCHES");
  Instance model(argv[1]);
  std::vector<Tensor> batches;
  for (int64_t sentences = 0, length = 0; std::cin >> sentences >> length;) {
    const Tensor ids(graphopt::run::dtype_of<int64_t>(), {sentences, length});
    for (int64_t& id : ids.values<int64_t>()) std::cin >> id;
    if (!std::cin) throw std::invalid_argument("a batch has too few ids");
    batches.push_back(ids);
  }

  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < batches.size(); i = next++)
      batches[i] = model({{"ids", batches[i]}})[0];
  };
  std::vector<std::future<void>> workers(std::max(std::stoi(argv[2]), 1));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();

  for (const Tensor& embeddings : batches) {
    for (const float value : embeddings.values<float>()) std::cout << value << ' ';
    std::cout << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
