#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace graphopt {

// A flow network, cut by Dinic's algorithm without recursion.
class FlowNetwork {
 public:
  static constexpr int64_t kUncuttable = int64_t{1} << 61;

  explicit FlowNetwork(size_t vertices) : edges_from_(vertices) {}
  void connect(int from, int to, int64_t capacity);

  // Which vertices lie on the sink's side of the minimum cut that is nearest to the sink.
  std::vector<bool> cut(int source, int sink);

 private:
  struct Edge {
    int to;
    int64_t room;
  };

  [[nodiscard]] std::vector<int> distances_to(int sink) const;
  void saturate(int source, int sink, const std::vector<int>& distances);

  std::vector<Edge> edges_;  // edge e ^ 1 is the reverse of e
  std::vector<std::vector<int>> edges_from_;
};

}  // namespace graphopt
