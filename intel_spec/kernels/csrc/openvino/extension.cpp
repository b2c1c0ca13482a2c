// Registers the ops with OpenVINO, and gives them the CPU plugin's own threads.
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include <openvino/core/extension.hpp>
#include <openvino/core/op_extension.hpp>

#include "../operations/parallel.hpp"
#include "ops.hpp"

namespace intel_spec {

size_t thread_count() { return static_cast<size_t>(tbb::this_task_arena::max_concurrency()); }

const Division& division() {
  static const Division even;
  return even;
}

void run_on_threads(size_t threads, Work work, const void* context) {
  const auto call = [&](size_t place) { work(context, place); };
  tbb::parallel_for(size_t{0}, threads, call, tbb::static_partitioner());
}

}  // namespace intel_spec

OPENVINO_CREATE_EXTENSIONS(std::vector<ov::Extension::Ptr>({
    std::make_shared<ov::OpExtension<intel_spec::LinearOp>>(),
    std::make_shared<ov::OpExtension<intel_spec::AttentionOp>>(),
}));
