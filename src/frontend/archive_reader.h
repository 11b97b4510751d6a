// The entry of libgraphopt_readers, which reads PyTorch's own files. It is a library of its own so
// that libtorch is loaded only for those.
#pragma once

#include <filesystem>
#include <memory>

#include "graphopt/read.h"

namespace graphopt {

inline constexpr const char* kHowToSave =
    "save the model with graphopt.export, torch.export.save or torch.jit.save";

}  // namespace graphopt

// Takes out of `options` the hints that it applies.
extern "C" void graphopt_read_archive(const std::filesystem::path& path,
                                      graphopt::ReadOptions& options,
                                      const std::shared_ptr<graphopt::OpTable>& ops,
                                      std::unique_ptr<graphopt::Graph>& graph);
