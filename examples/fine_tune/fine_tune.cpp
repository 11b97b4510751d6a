// Trains a classifier with a warm-up and a cosine schedule, from and to a checkpoint.
//
// Each line of the input is a step's batch: its sentences, its length, its ids and its labels.
#include <cmath>
#include <iostream>
#include <numbers>

#include "graphopt/run.h"

using graphopt::run::Instance;
using graphopt::run::Tensor;

namespace {

double rate_at(int step, int steps) {
  constexpr double kPeak = 1e-4;
  constexpr double kWarmUp = 4;
  return kPeak * std::min((step + 1) / kWarmUp, 1.0) *
         (1 + std::cos(std::numbers::pi * step / steps)) / 2;
}

Tensor read_integers(const graphopt::run::Sizes& sizes) {
  Tensor tensor(graphopt::run::dtype_of<int64_t>(), sizes);
  for (int64_t& value : tensor.values<int64_t>()) std::cin >> value;
  if (!std::cin) throw std::invalid_argument("a batch has too few numbers");
  return tensor;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5)
    throw std::invalid_argument("usage: fine_tune LIBRARY CHECKPOINT FIRST STEPS < BATCHES");
  Instance trainer(argv[1]);
  int step = std::stoi(argv[3]);
  if (step > 0) trainer.load(argv[2]);

  for (int64_t sentences = 0, length = 0; std::cin >> sentences >> length; ++step) {
    const Tensor ids = read_integers({sentences, length});
    const Tensor labels = read_integers({sentences});
    const Tensor rates = trainer.get("optimizer.lr");  // one for each group of parameters
    std::ranges::fill(rates.values<double>(), rate_at(step, std::stoi(argv[4])));
    trainer.set("optimizer.lr", rates);
    std::cout << trainer({{"ids", ids}, {"labels", labels}})[0].item<float>() << '\n';
  }
  trainer.save(argv[2]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
