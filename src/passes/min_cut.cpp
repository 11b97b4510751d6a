#include "passes/min_cut.h"

#include <algorithm>

namespace graphopt {

void FlowNetwork::connect(int from, int to, int64_t capacity) {
  edges_from_[from].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({to, capacity});
  edges_from_[to].push_back(static_cast<int>(edges_.size()));
  edges_.push_back({from, 0});
}

// Along edges that have room; -1 where there is no way.
std::vector<int> FlowNetwork::distances_to(int sink) const {
  std::vector<int> distances(edges_from_.size(), -1);
  distances[sink] = 0;
  std::vector<int> queue = {sink};
  for (size_t next = 0; next < queue.size(); ++next) {
    const int vertex = queue[next];
    for (const int edge : edges_from_[vertex]) {
      const int neighbour = edges_[edge].to;
      if (edges_[edge ^ 1].room == 0 || distances[neighbour] >= 0) continue;
      distances[neighbour] = distances[vertex] + 1;
      queue.push_back(neighbour);
    }
  }
  return distances;
}

// Fills every shortest path.
void FlowNetwork::saturate(int source, int sink, const std::vector<int>& distances) {
  std::vector<size_t> tried(edges_from_.size());
  std::vector<int> path;
  for (;;) {
    const int vertex = path.empty() ? source : edges_[path.back()].to;
    if (vertex == sink) {
      int64_t flow = kUncuttable;
      for (const int edge : path) flow = std::min(flow, edges_[edge].room);
      for (const int edge : path) {
        edges_[edge].room -= flow;
        edges_[edge ^ 1].room += flow;
      }
      path.clear();
    } else if (tried[vertex] < edges_from_[vertex].size()) {
      const int edge = edges_from_[vertex][tried[vertex]];
      if (edges_[edge].room > 0 && distances[edges_[edge].to] == distances[vertex] - 1) {
        path.push_back(edge);
      } else {
        ++tried[vertex];
      }
    } else if (path.empty()) {
      return;
    } else {
      ++tried[edges_[path.back() ^ 1].to];
      path.pop_back();
    }
  }
}

std::vector<bool> FlowNetwork::cut(int source, int sink) {
  std::vector<int> distances;
  while ((distances = distances_to(sink))[source] >= 0) saturate(source, sink, distances);
  std::vector<bool> reaches_sink(distances.size());
  for (size_t vertex = 0; vertex < distances.size(); ++vertex)
    reaches_sink[vertex] = distances[vertex] >= 0;
  return reaches_sink;
}

}  // namespace graphopt
