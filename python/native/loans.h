// Gradients that live in the arena of the backward call that wrote them, so that a step does not
// need room for both.
#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <mutex>
#include <vector>

namespace graphopt::python {

// An arena, which stays allocated while any piece of it is in use.
class Loan;

c10::Storage borrow(const std::shared_ptr<Loan>& loan, size_t offset, size_t bytes);

// A gradient that outlives its step holds a whole arena, so a library that sees one stops lending.
class Lender {
 public:
  // Null if it no longer lends. `arena` is the pool's, and has no other use after this backward.
  std::shared_ptr<Loan> lend(c10::Storage arena);
  void before_forward();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Loan>> loans_;
  bool has_stopped_ = false;
};

}  // namespace graphopt::python
