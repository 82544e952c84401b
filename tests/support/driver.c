#include "driver.h"

#include "harness.h"
#include "memory.h"

const o8_standin_controls *standin;

void require_cuda(const char *file, int line, CUresult result) {
    if (result != CUDA_SUCCESS) fail_at(file, line, "CUDA: %s", cuda_error_text(result));
}

void open_cuda(void) {
    const char *failure = load_cuda_driver();
    REQUIRE(!failure, "%s", failure);
    standin = o8_find_symbol(o8_loaded_driver(), O8_STANDIN_SYMBOL);
}

CUcontext current_context(void) {
    CUcontext context = NULL;
    REQUIRE_CUDA(cu.cuCtxGetCurrent(&context));
    return context;
}

static void destroy_stream(void *stream) { (void)cu.cuStreamDestroy(stream); }
static void destroy_graph(void *graph) { (void)cu.cuGraphDestroy(graph); }
static void destroy_executable(void *graph) { (void)cu.cuGraphExecDestroy(graph); }

CUstream new_stream(void) {
    CUstream stream = NULL;
    REQUIRE_CUDA(cu.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    release_later(destroy_stream, stream);
    return stream;
}

void begin_capture(CUstream stream) {
    REQUIRE_CUDA(cu.cuCtxSynchronize());
    REQUIRE_CUDA(cu.cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

CUgraph end_capture(CUstream stream, o8_status status) {
    CUgraph graph = NULL;
    CUresult result = cu.cuStreamEndCapture(stream, &graph);
    REQUIRE_OK(status);
    REQUIRE_CUDA(result);
    release_later(destroy_graph, graph);
    return graph;
}

CUgraphExec instantiate(CUgraph graph) {
    CUgraphExec executable = NULL;
    REQUIRE_CUDA(cu.cuGraphInstantiate(&executable, graph, 0));
    release_later(destroy_executable, executable);
    return executable;
}
