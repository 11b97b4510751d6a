// The zip files that torch.export.save and torch.jit.save write.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/read.h"

namespace caffe2::serialize {
class PyTorchStreamReader;
}  // namespace caffe2::serialize

namespace graphopt::readers {

class Archive {
 public:
  explicit Archive(std::filesystem::path path);
  // One that is a record of another. It has no path.
  static Archive in_memory(std::string bytes);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] caffe2::serialize::PyTorchStreamReader& reader() const { return *reader_; }
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool has(const std::string& name) const;
  [[nodiscard]] std::string read(const std::string& name) const;

 private:
  Archive() = default;

  std::filesystem::path path_;
  std::shared_ptr<caffe2::serialize::PyTorchStreamReader> reader_;
};

void read_exported_program(const Archive& archive, const std::vector<std::string>& keep,
                           Graph& graph);
std::unique_ptr<Graph> read_torchscript(const Archive& archive, const ReadOptions& options,
                                        const std::shared_ptr<OpTable>& ops);

}  // namespace graphopt::readers
