#include "loans.h"

#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "pool.h"

namespace graphopt::python {

class Loan {
 public:
  explicit Loan(c10::Storage arena) : arena_(std::move(arena)) {}

  void* take(size_t offset, size_t bytes) {
    pieces_.emplace(offset, offset + bytes);
    return static_cast<char*>(arena_.mutable_data()) + offset;
  }

  // Gives the system back the pages that hold no gradient.
  void shrink() {
    // Another thread's backward may still be running.
    if (arena_.use_count() > 1) return;
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    size_t free_from = 0;
    pieces_.emplace(arena_.nbytes(), arena_.nbytes());
    for (const auto& [begin, end] : pieces_) {
      const size_t free_to = begin / page * page;
      if (free_to > free_from)
        madvise(static_cast<char*>(arena_.mutable_data()) + free_from, free_to - free_from,
                MADV_DONTNEED);
      free_from = (end + page - 1) / page * page;
    }
  }

 private:
  c10::Storage arena_;
  std::map<size_t, size_t> pieces_;  // from where each begins to where it ends
};

c10::Storage borrow(const std::shared_ptr<Loan>& loan, size_t offset, size_t bytes) {
  const auto give_back = [](void* holder) { delete static_cast<std::shared_ptr<Loan>*>(holder); };
  c10::DataPtr piece(loan->take(offset, bytes), new std::shared_ptr<Loan>(loan), give_back,
                     c10::kCPU);
  return {{}, bytes, std::move(piece), &pooled_allocator(), /*resizable=*/true};
}

std::shared_ptr<Loan> Lender::lend(c10::Storage arena) {
  const std::scoped_lock lock(mutex_);
  if (has_stopped_) return nullptr;
  auto loan = std::make_shared<Loan>(std::move(arena));
  loans_.push_back(loan);
  return loan;
}

void Lender::before_forward() {
  const std::scoped_lock lock(mutex_);
  for (const std::weak_ptr<Loan>& earlier : loans_) {
    if (const std::shared_ptr<Loan> loan = earlier.lock()) {
      has_stopped_ = true;
      loan->shrink();
    }
  }
  loans_.clear();
}

}  // namespace graphopt::python
