// The entry through which the Python package verifies, in the process that has its custom ops.
#include <exception>

#include "format/json_text.h"
#include "frontend/reading.h"
#include "frontend/training.h"
#include "support/files.h"
#include "support/format.h"
#include "verify/verification.h"

// `request` is JSON with "input", "shapes", "train" and "rewrites". `compile` gives the path of the
// library after so many of the rewrites, or null. The answer, which is valid until this thread's
// next call, has "error"; or "status" and "message".
extern "C" const char* graphopt_verify(const char* request, const char* (*compile)(size_t)) {
  using namespace graphopt;
  Json answer;
  try {
    const Json job = parse_document(request);
    ReadOptions options;
    for (const Json& hint : job.at("shapes"))
      options.shapes.push_back(ShapeHint::parse(hint.get<std::string>()));
    const Model model = read_model(job.at("input").get<std::string>(), options, standard_ops());
    if (job.at("train") == true) make_trainable(*model.graph);
    const auto library_after = [&](size_t steps) {
      const char* path = compile(steps);
      if (path == nullptr) fail<SystemError>("a library for comparison could not be compiled");
      return read_file(path);
    };
    answer["error"] =
        verify_against_torch(*model.graph, model.archive,
                             job.at("rewrites").get<std::vector<std::string>>(), library_after);
  } catch (const Error& error) {
    answer = {{"status", static_cast<int>(error.kind())}, {"message", error.what()}};
  } catch (const std::exception& error) {
    answer = {{"status", static_cast<int>(ErrorKind::Internal)}, {"message", error.what()}};
  }
  thread_local std::string text;
  text = answer.dump(-1, ' ', true, Json::error_handler_t::replace);
  return text.c_str();
}
