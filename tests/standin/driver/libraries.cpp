// Libraries of kernels, and launches.
#include "driver/libraries.hpp"

#include "driver/fatbin.hpp"
#include "driver/streams.hpp"
#include "machine/launch.hpp"

#include <cstring>

using namespace standin;

struct CUkern_st {
    const CUlib_st &library;
    const Function *function; // null if the library has nothing for the devices
    const Context *context;   // null for a CUkernel, and set for a CUfunction
    std::map<const Context *, CUkern_st *> functions{}; // a CUkernel's, each made once
    bool is_destroyed = false;
};

struct CUlib_st {
    std::shared_ptr<const Module> module; // null if it has nothing for the devices
    std::map<std::string, bool, std::less<>> was_launched{};
    bool is_destroyed = false;
};

namespace {

constexpr size_t most_argument_bytes = 32764, most_shared_bytes = 48 << 10;
constexpr Extent most_blocks = {INT32_MAX, 65535, 65535}, most_threads = {1024, 1024, 64};

// Loading is lazy, so this is where a library turns out not to suit the device.
LoadedModule &load(const CUlib_st &library, Context &context) {
    require(library.module != nullptr, CUDA_ERROR_NO_BINARY_FOR_GPU);
    return context.modules.try_emplace(&library, library.module, driver().memory, &context)
        .first->second;
}

// Unlike a launch, the calls that load on request are not known to be safe during a capture.
LoadedModule &load_on_request(const CUlib_st &library) {
    Context &context = current_context();
    if (!context.modules.count(&library)) refuse_during_capture();
    return load(library, context);
}

void check_limits(const Program &program, const Launch &launch) {
    for (unsigned axis = 0; axis < 3; axis++)
        require(launch.blocks[axis] > 0 && launch.blocks[axis] <= most_blocks[axis] &&
                launch.threads[axis] > 0 && launch.threads[axis] <= most_threads[axis]);
    require(launch.threads[0] * launch.threads[1] * launch.threads[2] <= program.most_threads);
    require(size_t{program.shared_bytes} + launch.dynamic_shared_bytes <= most_shared_bytes);
    require(program.parameter_bytes <= most_argument_bytes);
}

void queue(const CUkern_st &kernel, Launch launch, void **arguments, Stream &stream) {
    require(!kernel.context || kernel.context == &stream.context, CUDA_ERROR_INVALID_HANDLE);
    Program &program = load(kernel.library, stream.context).program_of(*kernel.function);
    check_limits(program, launch);
    require(arguments || program.parameter_count == 0);
    launch.context = &stream.context;
    launch.arguments.resize(program.parameter_bytes);
    for (uint32_t i = 0; i < program.parameter_count; i++) {
        const Variable &parameter = program.variables[i];
        std::memcpy(&launch.arguments[parameter.offset], arguments[i], parameter.size);
    }
    submit(stream,
           [&program, launch = std::move(launch)] { run(program, launch, driver().memory); });
    driver().counters.launches++;
    find_handle(every<CUlib_st>(), &kernel.library).was_launched.find(program.name)->second = true;
}

} // namespace

namespace standin {

const char *idle_kernel(size_t index) {
    for (const CUlib_st &library : every<CUlib_st>())
        for (const auto &[name, was_launched] : library.was_launched)
            if (!was_launched && index-- == 0) return name.c_str();
    return nullptr;
}

void restart_kernel_count() {
    for (CUlib_st &library : every<CUlib_st>())
        for (auto &kernel : library.was_launched) kernel.second = false;
}

} // namespace standin

CUresult cuLibraryLoadData(CUlibrary *library, const void *code, CUjit_option * /*jitOptions*/,
                           void ** /*jitOptionsValues*/, unsigned numJitOptions,
                           CUlibraryOption *libraryOptions, void ** /*libraryOptionValues*/,
                           unsigned numLibraryOptions) {
    return DRIVER_CALL({
        require(library && code);
        bool knows_options = numJitOptions == 0;
        for (unsigned i = 0; i < numLibraryOptions; i++)
            knows_options &= libraryOptions[i] == CU_LIBRARY_BINARY_IS_PRESERVED;
        if (!knows_options) fail(CUDA_ERROR_NOT_SUPPORTED, "these options are not implemented");
        refuse_during_capture();

        CUlib_st loaded;
        if (std::string ptx = ptx_in(code, driver().architecture); !ptx.empty()) {
            loaded.module = std::make_shared<Module>(std::move(ptx));
            require(static_cast<int>(loaded.module->architecture) <= driver().architecture,
                    CUDA_ERROR_INVALID_PTX);
            for (const auto &[name, function] : loaded.module->functions)
                if (function.is_kernel) loaded.was_launched.emplace(name, false);
        }
        *library = &every<CUlib_st>().emplace_back(std::move(loaded));
    });
}

CUresult cuLibraryGetKernel(CUkernel *pKernel, CUlibrary library, const char *name) {
    return DRIVER_CALL({
        require(pKernel && name);
        const CUlib_st &found = find_handle(every<CUlib_st>(), library);
        require(!found.module || found.was_launched.count(name), CUDA_ERROR_NOT_FOUND);
        const Function *function = found.module ? &found.module->functions.at(name) : nullptr;
        *pKernel = &every<CUkern_st>().emplace_back(CUkern_st{found, function, nullptr});
    });
}

CUresult cuKernelGetFunction(CUfunction *pFunc, CUkernel kernel) {
    return DRIVER_CALL({
        CUkern_st &found = find_handle(every<CUkern_st>(), kernel);
        load_on_request(found.library);
        CUkern_st *&function = found.functions[&current_context()];
        if (!function)
            function = &every<CUkern_st>().emplace_back(
                CUkern_st{found.library, found.function, &current_context()});
        required(pFunc) = reinterpret_cast<CUfunction>(function);
    });
}

CUresult cuLibraryGetGlobal(CUdeviceptr *dptr, size_t *bytes, CUlibrary library, const char *name) {
    return DRIVER_CALL({
        require((dptr || bytes) && name);
        LoadedModule &loaded = load_on_request(find_handle(every<CUlib_st>(), library));
        const auto variable = loaded.module->variables.find(name);
        require(variable != loaded.module->variables.end(), CUDA_ERROR_NOT_FOUND);
        if (dptr) *dptr = loaded.address_of(variable->second);
        if (bytes) *bytes = variable->second.size;
    });
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra) {
    return DRIVER_CALL({
        if (extra) fail(CUDA_ERROR_NOT_SUPPORTED, "arguments in `extra` are not implemented");
        queue(find_handle(every<CUkern_st>(), f),
              {{gridDimX, gridDimY, gridDimZ},
               {blockDimX, blockDimY, blockDimZ},
               sharedMemBytes,
               {},
               nullptr},
              kernelParams, find_stream(hStream));
    });
}
