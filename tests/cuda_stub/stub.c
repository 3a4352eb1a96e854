/* A stub of the CUDA driver and runtime. It executes no kernels, so it cannot test numerical results or performance.

   It does allocate and copy memory, and replay captured copies. Operations stay in one queue until a synchronization,
   so a missing synchronization gives wrong values. Device addresses encode their device in the high bits, so the host
   cannot dereference them. Invalid CUDA usage is counted as a fault. build.py defines all other functions as no-ops. */

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define DEVICE_COUNT 2
#define CAPABILITY 89
#define MAX_SHARED_BYTES 101376
#define DEVICE_BITS 48
#define MAX_BLOCKS 65536
#define LOCKED(...) pthread_mutex_lock(&lock); __VA_ARGS__; pthread_mutex_unlock(&lock)

/* Variables that the tests read and set. The field order must match Counts in control.py. */
struct {
    long syncs, kernels, captures, graph_launches, faults;
    long copies_in, copies_out, copies_within, bytes_in, bytes_out, bytes_within;
    long allocations, bytes_on[DEVICE_COUNT], global_captures, stream_waits, nanoseconds_queued;
} stub_counts;
int stub_captures_to_invalidate;
/* One pool serves all of a device's allocations, and never returns memory to the driver. */
long stub_reserved_bytes[DEVICE_COUNT];

typedef struct Operation {
    char *dst, *src; size_t size; int fill_value, staged, is_launch, is_peer_copy;
    void (*callback)(void); struct Operation *next;
} Operation;
typedef struct { Operation *head, *tail; } Queue;
typedef struct { int device, mode, invalidated; Queue *captured; } Stream;
typedef struct { char *start; size_t size; int device; } Block;  /* device -1 is page-locked host memory */

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Queue pending;
static Block blocks[MAX_BLOCKS];
static int block_count, active_capture_count;
static __thread intptr_t contexts[64];  /* a context is its device index plus 1 */
static __thread int context_depth, selected_device;

int stub_fault(const char *message) {
    fprintf(stderr, "CUDA stub: %s\n", message);
    __atomic_add_fetch(&stub_counts.faults, 1, __ATOMIC_RELAXED);
    return CUDA_ERROR_ILLEGAL_STATE;
}
static int get_current_device(void) { return contexts[context_depth] ? contexts[context_depth] - 1 : selected_device; }
static int get_pointer_device(const void *pointer) { return (int)((uintptr_t)pointer >> DEVICE_BITS) - 1; }
static char *get_host_address(const void *pointer) { return (char *)((uintptr_t)pointer & ((1UL << DEVICE_BITS) - 1)); }
static Stream *get_user_stream(void *stream) { return (uintptr_t)stream > 4096 ? stream : NULL; }

/* Memory */

static Block *find_block(const void *pointer, size_t size) {
    for (Block *block = blocks + block_count; block-- > blocks;)
        if (block->start <= (char *)pointer && (char *)pointer + size <= block->start + block->size) return block;
    return NULL;
}
static int allocate_block(void *result, size_t size, int device) {
    char *start = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    memset(start, 0xff, size < 4096 ? size : 4096);  /* poison new memory */
    start += (uintptr_t)(device + 1) << DEVICE_BITS;
    LOCKED(blocks[block_count++] = ((Block){start, size, device});
           if (device >= 0) stub_counts.allocations++, stub_counts.bytes_on[device] += size;
           if (device >= 0 && stub_counts.bytes_on[device] > stub_reserved_bytes[device])
               stub_reserved_bytes[device] = stub_counts.bytes_on[device]);
    *(void **)result = start;
    return 0;
}
static void drain_queue(void);
static int free_block(void *pointer) {
    pthread_mutex_lock(&lock);
    Block *block = pointer ? find_block(pointer, 0) : NULL;
    if (block) {
        for (Operation *op = pending.head; op; op = op->next)
            if (op->callback || find_block(op->dst, 0) == block || find_block(op->src, 0) == block) {
                drain_queue();  /* a free is ordered after queued operations */
                break;
            }
        if (block->device >= 0) stub_counts.bytes_on[block->device] -= block->size;
        munmap(get_host_address(block->start), block->size + 1);
        *block = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return 0;
}

/* Operation queue */

static void append_operation(Queue *queue, Operation op) {
    Operation *node = memcpy(malloc(sizeof op), &op, sizeof op);
    node->next = NULL;
    queue->tail = *(queue->head ? &queue->tail->next : &queue->head) = node;
}
static void enqueue_operation(Operation op) {
    if (op.is_launch) { stub_counts.kernels++; return; }
    int dst_on_device = get_pointer_device(op.dst) >= 0, src_on_device = get_pointer_device(op.src) >= 0;
    if (op.src) {
        (&stub_counts.copies_in)[dst_on_device && src_on_device ? 2 : src_on_device]++;
        (&stub_counts.bytes_in)[dst_on_device && src_on_device ? 2 : src_on_device] += op.size;
    }
    append_operation(&pending, op);
}
static long get_time_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}
static void drain_queue(void) {
    long start_ns = get_time_ns();
    for (Operation *op; (op = pending.head); free(op)) {
        pending.head = op->next;
        if (op->callback) op->callback();
        else if (op->src) memmove(get_host_address(op->dst), get_host_address(op->src), op->size);
        else if (op->fill_value || op->size < 1 << 20 || (uintptr_t)op->dst % 4096 || op->size % 4096)
            memset(get_host_address(op->dst), op->fill_value, op->size);
        else madvise(get_host_address(op->dst), op->size, MADV_DONTNEED);  /* zero-fill without committing pages */
        if (op->staged) free(op->src);
    }
    stub_counts.nanoseconds_queued += get_time_ns() - start_ns;  /* device time, not host time, on a real GPU */
}
static int synchronize(void) { LOCKED(stub_counts.syncs++; drain_queue()); return 0; }
static int is_accessible(const char *pointer, size_t size) {
    return get_pointer_device(pointer) < 0
        || (get_pointer_device(pointer) == get_current_device() && find_block(pointer, size));
}
static int submit_operation(void *handle, Operation op) {
    Stream *stream = get_user_stream(handle);
    int status = 0;
    pthread_mutex_lock(&lock);
    int pageable_in = op.src && get_pointer_device(op.src) < 0 && !find_block(op.src, op.size);
    int pageable_out = op.src && get_pointer_device(op.dst) < 0 && !find_block(op.dst, op.size);
    if (!contexts[context_depth] || (stream && stream->device != get_current_device()))
        status = stub_fault("the stream's device is not current");
    else if (!is_accessible(op.dst, op.size) || !(op.is_peer_copy ? !!find_block(op.src, op.size) : is_accessible(op.src, op.size)))
        status = stub_fault("an address is not in an allocation of the current device");
    else if (stream && stream->captured && (pageable_in || pageable_out))
        status = stub_fault("copy of pageable memory during stream capture");
    else if (stream && stream->captured) append_operation(stream->captured, op);
    else {
        if ((op.staged = pageable_in)) op.src = memcpy(malloc(op.size), op.src, op.size);
        enqueue_operation(op);
        if (pageable_out) synchronize();
    }
    pthread_mutex_unlock(&lock);
    return status;
}
static int submit_copy(const void *dst, const void *src, size_t size, void *stream) {
    return size ? submit_operation(stream, (Operation){(char *)dst, (char *)src, size}) : 0;
}
static int submit_memset(void *dst, int value, size_t size, void *stream) {
    if (size && get_pointer_device(dst) < 0) return stub_fault("memset destination is host memory");
    return size ? submit_operation(stream, (Operation){dst, NULL, size, value}) : 0;
}
static int count_launch(void *handle) {
    Stream *stream = get_user_stream(handle);
    LOCKED(if (stream && stream->captured) append_operation(stream->captured, (Operation){.is_launch = 1});
           else stub_counts.kernels++);
    return 0;
}
static int synchronize_stream(void *stream) {
    return get_user_stream(stream) && get_user_stream(stream)->captured
        ? stub_fault("stream synchronization during its capture") : synchronize();
}
static int create_stream(void *result) {
    Stream *stream = *(Stream **)result = calloc(1, sizeof *stream);
    stream->device = get_current_device();
    return 0;
}
static int get_device_attribute(int *value, int attribute) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = CAPABILITY / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = CAPABILITY % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 49152; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: *value = 32; break;
    default: *value = 1024;
    }
    return 0;
}

/* Test hook: enqueue a host callback that emulates a kernel. */
int stub_queue_call(void *stream, void (*callback)(void)) {
    return submit_operation(stream, (Operation){.callback = callback});
}

int stub_is_allocated(void *pointer) {
    LOCKED(int is_allocated = get_pointer_device(pointer) >= 0 && find_block(pointer, 1));
    return is_allocated;
}

/* cuBLAS and cuDNN. A call that computes counts as one launch, although the library may make several. build.py defines
   those functions. A handle holds its stream, and cuBLASLt's calls use the stream that was set last. */

static void *last_library_stream;
int stub_create_handle(void ***handle) { *handle = calloc(1, sizeof(void *)); return 0; }
int stub_set_stream(void **handle, void *stream) { *handle = last_library_stream = stream; return 0; }
int stub_count_library_call(void **handle) { return count_launch(handle ? *handle : last_library_stream); }

/* The driver, which cuda.core calls */

static CUresult return_success(void) { return 0; }
#define NO_EFFECT(name) extern __typeof(name) name __attribute__((alias("return_success")));
#pragma GCC diagnostic ignored "-Wattribute-alias"
NO_EFFECT(cuMemPoolSetAttribute) NO_EFFECT(cuUserObjectRelease)
NO_EFFECT(cuGraphRetainUserObject) NO_EFFECT(cuGraphReleaseUserObject)
NO_EFFECT(cuInit) NO_EFFECT(cuDevicePrimaryCtxRelease) NO_EFFECT(cuStreamDestroy) NO_EFFECT(cuEventRecord)
NO_EFFECT(cuEventDestroy) NO_EFFECT(cuGraphDestroy) NO_EFFECT(cuGraphExecDestroy)
NO_EFFECT(cuThreadExchangeStreamCaptureMode)

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char versioned_name[256];
    *function = NULL;
    for (int suffix = 3; suffix && !*function; suffix--) {
        snprintf(versioned_name, sizeof versioned_name, suffix > 1 ? "%s_v%d" : "%s", name, suffix);
        *function = dlsym(RTLD_DEFAULT, versioned_name);
    }
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
CUresult cuGetErrorName(CUresult error, const char **text) { *text = "CUDA_ERROR_IN_THE_STUB"; return 0; }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = "rejected by the stub"; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = DEVICE_COUNT; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { snprintf(name, size, "CUDA stub"); return 0; }
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return get_device_attribute(value, attribute);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(device + 1L);
    return 0;
}
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)contexts[context_depth]; return 0; }
CUresult cuCtxSetCurrent(CUcontext context) { contexts[context_depth] = (intptr_t)context; return 0; }
CUresult cuCtxPushCurrent(CUcontext context) { contexts[++context_depth] = (intptr_t)context; return 0; }
CUresult cuCtxPopCurrent(CUcontext *context) {
    if (context) *context = (CUcontext)contexts[context_depth];
    context_depth--;
    return 0;
}
CUresult cuCtxGetDevice(CUdevice *device) {
    *device = get_current_device();
    return contexts[context_depth] ? 0 : CUDA_ERROR_INVALID_CONTEXT;
}
CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) { *least = *greatest = 0; return 0; }
CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) { return create_stream(stream); }
CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    *context = (CUcontext)(get_user_stream(stream) ? get_user_stream(stream)->device + 1L : contexts[context_depth]);
    return 0;
}
CUresult cuStreamSynchronize(CUstream stream) { return synchronize_stream(stream); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    LOCKED(stub_counts.stream_waits++);
    return 0;
}
CUresult cuEventCreate(CUevent *event, unsigned flags) { *event = (CUevent)8; return 0; }
CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device) { *pool = (CUmemoryPool)(device + 1L); return 0; }
CUresult cuMemGetMemPool(CUmemoryPool *pool, CUmemLocation *location, CUmemAllocationType type) {
    return cuDeviceGetMemPool(pool, location->id);
}
CUresult cuMemAllocFromPoolAsync(CUdeviceptr *result, size_t size, CUmemoryPool pool, CUstream stream) {
    return allocate_block(result, size, (intptr_t)pool - 1);
}
CUresult cuMemAllocAsync(CUdeviceptr *result, size_t size, CUstream stream) {
    return allocate_block(result, size, get_current_device());
}
CUresult cuMemAllocHost(void **result, size_t size) { return allocate_block(result, size, -1); }
CUresult cuMemFreeAsync(CUdeviceptr pointer, CUstream stream) { return free_block((void *)pointer); }
CUresult cuMemFreeHost(void *pointer) { return free_block(pointer); }
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream stream) {
    return submit_copy((void *)dst, (void *)src, size, stream);
}
CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src, CUcontext src_context, size_t size,
                           CUstream stream) {
    if (get_pointer_device((void *)dst) + 1L != (intptr_t)dst_context
        || get_pointer_device((void *)src) + 1L != (intptr_t)src_context)
        return stub_fault("an address of a peer copy is not in its context");
    return submit_operation(stream, (Operation){(char *)dst, (char *)src, size, .is_peer_copy = 1});
}
CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t size, CUstream stream) {
    return submit_memset((void *)dst, value, size, stream);
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr pointer) {
    int device = get_pointer_device((void *)pointer);
    for (unsigned i = 0; i < count; i++)
        if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(int *)values[i] = device < 0 ? 0 : CU_MEMORYTYPE_DEVICE;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)values[i] = device;
    return 0;
}
CUresult cuMemGetInfo(size_t *free, size_t *total) {
    *total = 80UL << 30;
    long reserved = stub_reserved_bytes[get_current_device()];
    *free = reserved < *total ? *total - reserved : 0;
    return 0;
}
CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
    int device = (intptr_t)pool - 1;
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) *(cuuint64_t *)value = stub_reserved_bytes[device];
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) *(cuuint64_t *)value = stub_counts.bytes_on[device];
    return 0;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)8;
    return memcmp(image, "\177ELF", 4) ? stub_fault("the module is not a cubin") : 0;
}
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)8;
    return 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    int is_shared_size = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    return is_shared_size && value > MAX_SHARED_BYTES ? stub_fault("a kernel needs too much shared memory") : 0;
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments,
                        void **extra) {
    if (!contexts[context_depth] || (get_user_stream(stream) && get_user_stream(stream)->device != get_current_device()))
        return stub_fault("the stream's device is not current");
    if (!grid_x || !grid_y || !grid_z || grid_y > 65535 || grid_z > 65535) return stub_fault("the grid is invalid");
    return count_launch(stream);
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    Stream *stream = get_user_stream(handle);
    stream->captured = calloc(1, sizeof(Queue));
    LOCKED(active_capture_count++; stub_counts.global_captures += mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
           stream->invalidated = stub_captures_to_invalidate > 0; stub_captures_to_invalidate -= stream->invalidated);
    return 0;
}
CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    Stream *stream = get_user_stream(handle);
    *graph = stream->invalidated ? NULL : (CUgraph)stream->captured;
    stream->captured = NULL;
    LOCKED(active_capture_count--; stub_counts.captures += !stream->invalidated);
    return stream->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : 0;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    *status = get_user_stream(stream) && get_user_stream(stream)->captured
        ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return 0;
}
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **nodes, const CUgraphEdgeData **edges, size_t *count) {
    if (graph) *graph = get_user_stream(stream) ? (CUgraph)get_user_stream(stream)->captured : NULL;
    if (count) *count = 0;
    return cuStreamIsCapturing(stream, status);
}
CUresult cuUserObjectCreate(CUuserObject *user_object, void *object, CUhostFn destroy, unsigned count, unsigned flags) {
    *user_object = object;
    return 0;
}
CUresult cuGraphInstantiateWithParams(CUgraphExec *graph_exec, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS *options) {
    *graph_exec = (CUgraphExec)graph;
    options->result_out = CUDA_GRAPH_INSTANTIATE_SUCCESS;
    return 0;
}
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    if (!contexts[context_depth] || get_user_stream(stream)->device != get_current_device())
        return stub_fault("the stream's device is not current");
    LOCKED(stub_counts.graph_launches++;
           for (Operation *op = ((Queue *)graph)->head; op; op = op->next) enqueue_operation(*op));
    return 0;
}

/* The runtime, which ONNX Runtime's CUDA provider calls */

cudaError_t cudaGetDeviceCount(int *count) { *count = DEVICE_COUNT; return 0; }
cudaError_t cudaGetDevice(int *device) { *device = get_current_device(); return 0; }
cudaError_t cudaSetDevice(int device) { contexts[context_depth] = (selected_device = device) + 1; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorInTheStub"; }
const char *cudaGetErrorString(cudaError_t error) { return "rejected by the stub"; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    return get_device_attribute(value, attribute);
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "CUDA stub", .major = CAPABILITY / 10, .minor = CAPABILITY % 10, .warpSize = 32,
        .totalGlobalMem = 80UL << 30, .multiProcessorCount = 128, .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 1536, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = MAX_SHARED_BYTES, .sharedMemPerMultiprocessor = 102400};
    return 0;
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return cuMemGetInfo(free, total); }
cudaError_t cudaMalloc(void **result, size_t size) { return allocate_block(result, size, get_current_device()); }
cudaError_t cudaMallocHost(void **result, size_t size) { return allocate_block(result, size, -1); }
cudaError_t cudaFree(void *pointer) { return free_block(pointer); }
cudaError_t cudaFreeHost(void *pointer) { return free_block(pointer); }
cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    return submit_copy(dst, src, size, stream);
}
cudaError_t cudaMemcpy(void *dst, const void *src, size_t size, enum cudaMemcpyKind kind) {
    return submit_copy(dst, src, size, NULL) ?: synchronize();
}
cudaError_t cudaMemsetAsync(void *dst, int value, size_t size, cudaStream_t stream) {
    return submit_memset(dst, value, size, stream);
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return create_stream(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize_stream(stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronize(); }
cudaError_t cudaDeviceSynchronize(void) {
    return active_capture_count ? stub_fault("device synchronization during stream capture") : synchronize();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return cuStreamIsCapturing(stream, (CUstreamCaptureStatus *)status);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    return cuStreamBeginCapture(stream, (CUstreamCaptureMode)mode);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) { return cuStreamEndCapture(stream, graph); }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t callback, void *data) {
    if (get_user_stream(stream) && get_user_stream(stream)->captured)
        return stub_fault("host function launched during capture: every replay would repeat it");
    LOCKED(drain_queue());
    callback(data);
    return 0;
}
cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes,
                             cudaStream_t stream) {
    return count_launch(stream);
}
static __thread void *configured_stream;
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
    configured_stream = stream;
    return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
    *stream = configured_stream;
    return 0;
}
int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared_bytes, void *stream) {
    return count_launch(stream);
}
cudaError_t cudaLaunchCooperativeKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
    return count_launch(stream);
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *graph_exec, cudaGraph_t graph, unsigned long long flags) {
    *graph_exec = (cudaGraphExec_t)graph;
    return 0;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return cuGraphLaunch(graph, stream); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return count_launch(config->stream);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int size,
                                                                   size_t shared_bytes, unsigned flags) {
    *blocks = 1;
    return 0;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){
        .ptxVersion = CAPABILITY, .binaryVersion = CAPABILITY, .maxThreadsPerBlock = 1024};
    return 0;
}
