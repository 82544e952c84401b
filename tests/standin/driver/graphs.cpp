// A graph is the tasks of one stream, in order.
#include "driver/streams.hpp"

using namespace standin;

struct CUgraph_st {
    std::vector<Task> tasks;
    bool is_destroyed = false;
};

struct CUgraphExec_st : CUgraph_st {};

namespace {

void destroy(CUgraph_st &graph) { graph = {{}, true}; }

} // namespace

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode) {
    return DRIVER_CALL({
        Stream &stream = find_stream(hStream);
        require(stream.kind != Stream::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE);
        stream.capture = Capture{mode, std::this_thread::get_id(), false, {}};
    });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph) {
    return DRIVER_CALL({
        Stream &stream = find_stream(hStream);
        required(phGraph) = nullptr;
        if (!stream.capture) fail(CUDA_ERROR_ILLEGAL_STATE);
        require(stream.capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                    stream.capture->thread == std::this_thread::get_id(),
                CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        Capture capture = std::move(*stream.capture);
        stream.capture.reset();
        require(!capture.is_spoiled, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        *phGraph = &every<CUgraph_st>().emplace_back(CUgraph_st{std::move(capture.tasks)});
    });
}

CUresult cuGraphGetNodes(CUgraph hGraph, CUgraphNode *nodes, size_t *numNodes) {
    return DRIVER_CALL({
        if (nodes) fail(CUDA_ERROR_NOT_SUPPORTED, "nodes can only be counted");
        required(numNodes) = find_handle(every<CUgraph_st>(), hGraph).tasks.size();
    });
}

CUresult cuGraphInstantiate(CUgraphExec *phGraphExec, CUgraph hGraph, unsigned long long flags) {
    return DRIVER_CALL({
        current_context();
        require(phGraphExec && flags == 0);
        const CUgraph_st &graph = find_handle(every<CUgraph_st>(), hGraph);
        *phGraphExec = &every<CUgraphExec_st>().emplace_back(CUgraphExec_st{graph});
    });
}

CUresult cuGraphLaunch(CUgraphExec hGraphExec, CUstream hStream) {
    return DRIVER_CALL({
        Stream &stream = find_stream(hStream);
        for (const Task &task : find_handle(every<CUgraphExec_st>(), hGraphExec).tasks)
            submit(stream, task);
    });
}

CUresult cuGraphDestroy(CUgraph hGraph) {
    return DRIVER_CALL(destroy(find_handle(every<CUgraph_st>(), hGraph)));
}

CUresult cuGraphExecDestroy(CUgraphExec hGraphExec) {
    return DRIVER_CALL(destroy(find_handle(every<CUgraphExec_st>(), hGraphExec)));
}
