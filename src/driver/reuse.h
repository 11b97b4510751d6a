// Caches whole compilations, for callers that meet the same graphs in every run.
#pragma once

#include <string>

#include "driver/file_job.h"
#include "driver/host.h"

namespace graphopt {

// Stands for the present contents of the job's input files.
std::string describe_inputs(const FileJob& job);

// As compile_files, but takes the output and the reports from the cache if they are there. The key
// is `settings`, which must stand for all options that are not read from the job's files, and the
// contents of those files, the tools and the CPU. Returns why the cache is unusable, if it is.
std::string compile_or_reuse(const FileJob& job, const CompileOptions& options,
                             const std::string& settings, const Host* host);

}  // namespace graphopt
