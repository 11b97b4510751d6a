// Stored files hold these digests, so no step or constant here may change.
#include "format/digests.h"

#include "support/format.h"
#include "support/stable_hash.h"

namespace graphopt {
namespace {

std::string in_hex(uint64_t hash) { return fmt::format("{:016x}", hash); }

// MurmurHash64A with libstdc++'s seed, which is what std::hash was in the first release.
uint64_t murmur_hash(std::string_view bytes) {
  constexpr uint64_t kSeed = 0xc70f6907;
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  const auto mix = [](uint64_t bits) { return bits ^ (bits >> 47); };
  uint64_t hash = kSeed ^ (bytes.size() * kFactor);
  while (!bytes.empty()) {
    uint64_t word = 0;
    const size_t taken = bytes.copy(reinterpret_cast<char*>(&word), sizeof word);
    hash = (hash ^ (taken == sizeof word ? mix(word * kFactor) * kFactor : word)) * kFactor;
    bytes.remove_prefix(taken);
  }
  return mix(mix(hash) * kFactor);
}

}  // namespace

void Digest::add(std::string_view part) { hashes_ += in_hex(stable_hash(part)); }

std::string Digest::text() const { return in_hex(stable_hash(hashes_)); }

void MurmurDigest::add(std::string_view part) {
  const uint64_t mixed = (state_ ^ murmur_hash(part)) * 0x9e3779b97f4a7c15;
  state_ = mixed ^ (mixed >> 29) ^ (state_ << 7);
}

std::string MurmurDigest::text() const { return in_hex(state_); }

}  // namespace graphopt
