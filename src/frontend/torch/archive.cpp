#include "frontend/torch/archive.h"

#include <c10/util/Exception.h>
#include <caffe2/serialize/inline_container.h>
#include <caffe2/serialize/read_adapter_interface.h>

#include "bridge/torch_version.h"
#include "frontend/archive_reader.h"
#include "frontend/torch/zip_checksums.h"
#include "support/format.h"

namespace graphopt::readers {

namespace {

// The library prints nothing, and libtorch's warnings are about code that is in the file already.
struct Silence : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

class BytesInMemory final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit BytesInMemory(std::string bytes) : bytes_(std::move(bytes)) {}

  [[nodiscard]] size_t size() const override { return bytes_.size(); }
  size_t read(uint64_t position, void* buffer, size_t count, const char* /*what*/) const override {
    return position < size() ? bytes_.copy(static_cast<char*>(buffer), count, position) : 0;
  }

 private:
  std::string bytes_;
};

}  // namespace

Archive Archive::in_memory(std::string bytes) try {
  Archive archive;
  archive.reader_ = std::make_shared<caffe2::serialize::PyTorchStreamReader>(
      std::make_shared<BytesInMemory>(std::move(bytes)));
  return archive;
} catch (const c10::Error&) {
  fail("it is not as torch.save writes it");
}

Archive::Archive(std::filesystem::path path) : path_(std::move(path)) {
  try {
    reader_ = std::make_shared<caffe2::serialize::PyTorchStreamReader>(path_.string());
  } catch (const c10::Error&) {
    fail("this zip file is damaged, or not one that PyTorch 2.9 or later would write\n  help: {}",
         kHowToSave);
  }
}

std::vector<std::string> Archive::names() const { return reader_->getAllRecords(); }

bool Archive::has(const std::string& name) const { return reader_->hasRecord(name); }

std::string Archive::read(const std::string& name) const {
  if (!has(name)) fail("the archive lacks {}", name);
  const auto [data, size] = reader_->getRecord(name);
  return {static_cast<const char*>(data.get()), size};
}

}  // namespace graphopt::readers

void graphopt_read_archive(const std::filesystem::path& path, graphopt::ReadOptions& options,
                           const std::shared_ptr<graphopt::OpTable>& ops,
                           std::unique_ptr<graphopt::Graph>& graph) try {
  using namespace graphopt;
  bridge::check_torch_version();
  readers::Silence silence;
  const c10::WarningUtils::WarningHandlerGuard without_warnings(&silence);
  const readers::Archive archive(path);
  const bool is_exported = archive.has("archive_format");
  if (!is_exported && !archive.has("constants.pkl"))
    fail("this file holds tensors, as torch.save writes them, but no graph\n  help: {}",
         kHowToSave);
  readers::check_checksums(archive);
  if (archive.has("byteorder") && archive.read("byteorder") != "little")
    fail<UnsupportedError>("it was saved on a big-endian machine");
  if (is_exported) return read_exported_program(archive, options.keep, *graph);
  graph = read_torchscript(archive, options, ops);
  options.shapes.clear();
} catch (const c10::Error& error) {
  graphopt::fail("{}", error.msg());
}
