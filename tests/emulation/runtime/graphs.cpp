// A graph is the list of tasks that one stream captured.
#include "device.hpp"
#include "streams.hpp"

using namespace emulation;

// Shared with its queued launches, which may outlive it.
struct CUgraphExec_st {
    std::shared_ptr<const CUgraph_st> graph;
};

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long flags) {
    if (!graph || flags) return fail(cudaErrorInvalidValue);
    *executable = new CUgraphExec_st{std::make_shared<const CUgraph_st>(*graph)};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    if (!executable) return fail(cudaErrorInvalidValue);
    return submit(stream, [graph = executable->graph] {
        for (const Task &task : graph->tasks) task();
    });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    if (!graph) return fail(cudaErrorInvalidValue);
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    if (!executable) return fail(cudaErrorInvalidValue);
    delete executable;
    return cudaSuccess;
}
