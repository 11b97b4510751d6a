// A block's threads, as coroutines. Each warp runs as far ahead of the others as barriers let it,
// in an order that changes from block to block, so that a missing barrier gives a wrong result.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "stream.h"

dim3 threadIdx, blockIdx;

// Saves the registers that a call preserves, and goes on with those on another stack.
extern "C" void switch_stacks(void** save, void* next);
asm(R"(
  .text
  .hidden switch_stacks
  .globl switch_stacks
switch_stacks:
  .irp register, rbx, rbp, r12, r13, r14, r15
    push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbp, rbx
    pop %\register
  .endr
  ret
)");

namespace emulation {
namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMostThreads = 1024;
// Not a power of two, so that the stacks' tops fall into different cache sets.
constexpr size_t kStackBytes = (size_t{256} << 10) + 1088;

enum class State : uint8_t { Ready, AtShuffle, AtBarrier, Done };

struct Thread {
  void* stack = nullptr;
  State state = State::Done;
  unsigned long long bits = 0;
  unsigned source_lane = 0;
};

std::array<Thread, kMostThreads> threads;
void* scheduler = nullptr;
Kernel running;
const void* running_parameter = nullptr;

[[noreturn]] void give_up(const char* reason) {
  static_cast<void>(std::fprintf(stderr, "block %u: %s\n", blockIdx.x, reason));
  std::abort();
}

void stop_at(State state) {
  Thread& thread = threads[threadIdx.x];
  thread.state = state;
  switch_stacks(&thread.stack, scheduler);
}

// A thread is used again for each block.
void serve() {
  for (;;) {
    running.call(running.function, running_parameter);
    stop_at(State::Done);
  }
}

void* new_stack() {
  constexpr int kSavedRegisters = 6;
  static auto* next =
      static_cast<char*>(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  auto** top = reinterpret_cast<void**>(next += kStackBytes);
  top[-2] = reinterpret_cast<void*>(serve);
  return static_cast<void*>(top - 2 - kSavedRegisters);
}

void run_warp(unsigned first, unsigned count, bool backwards) {
  Thread* const lanes = &threads[first];
  const auto is_shuffling = [](const Thread& lane) { return lane.state == State::AtShuffle; };
  for (;;) {
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = first + (backwards ? count - 1 - turn : turn);
      Thread& thread = threads[threadIdx.x];
      if (thread.stack == nullptr) thread.stack = new_stack();
      if (thread.state == State::Ready) switch_stacks(&scheduler, thread.stack);
    }
    if (std::none_of(lanes, lanes + count, is_shuffling)) return;
    if (count < kWarp || !std::all_of(lanes, lanes + count, is_shuffling))
      give_up("only some lanes of a warp reached a shuffle");
    std::array<unsigned long long, kWarp> offered{};
    for (unsigned lane = 0; lane < kWarp; ++lane) offered[lane] = lanes[lane].bits;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      lanes[lane].bits = offered[lanes[lane].source_lane % kWarp];
      lanes[lane].state = State::Ready;
    }
  }
}

void run_block(unsigned size, bool backwards) {
  const unsigned warps = (size + kWarp - 1) / kWarp;
  for (;;) {
    for (unsigned thread = 0; thread < size; ++thread) threads[thread].state = State::Ready;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = (backwards ? warps - 1 - turn : turn) * kWarp;
      run_warp(first, std::min(kWarp, size - first), backwards);
    }
    const auto done =
        std::ranges::count(threads.begin(), threads.begin() + size, State::Done, &Thread::state);
    if (done == size) return;
    if (done > 0) give_up("only some threads reached a barrier");
  }
}

}  // namespace

unsigned long long exchange(unsigned mask, unsigned long long bits, unsigned lane) {
  if (mask != 0xffffffff) give_up("only shuffles of a whole warp are emulated");
  Thread& thread = threads[threadIdx.x];
  thread.bits = bits;
  thread.source_lane = lane;
  stop_at(State::AtShuffle);
  return thread.bits;
}

cudaError_t launch(Kernel kernel, dim3 grid, dim3 block, const void* parameter,
                   cudaStream_t stream) {
  constexpr size_t kMostParameterBytes = 32764;
  if (grid.x == 0 || block.x == 0 || block.x > kMostThreads ||
      kernel.parameter_bytes > kMostParameterBytes)
    return cudaErrorInvalidConfiguration;
  const auto* first = static_cast<const char*>(parameter);
  const auto run = [=, copy = std::vector(first, first + kernel.parameter_bytes)] {
    static bool backwards = false;
    backwards = !backwards;
    running = kernel;
    running_parameter = copy.data();
    for (unsigned turn = 0; turn < grid.x; ++turn) {
      blockIdx.x = backwards ? grid.x - 1 - turn : turn;
      run_block(block.x, backwards != (turn % 2 == 1));
    }
  };
  return enqueue(stream, run) ? cudaSuccess : cudaErrorInvalidValue;
}

}  // namespace emulation

void __syncthreads() { emulation::stop_at(emulation::State::AtBarrier); }

int __syncthreads_or(int holds) {
  static int any = 0;
  if (threadIdx.x == 0) any = 0;
  __syncthreads();
  any |= holds;
  __syncthreads();
  const int found = any;
  __syncthreads();
  return found;
}
