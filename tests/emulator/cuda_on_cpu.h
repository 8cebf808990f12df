// Enough of CUDA C++ for g++ to run our kernels.
//
// Blocks run one after another. Each thread of a block is a fiber that runs until it meets a barrier.
// A warp that a warp barrier releases goes straight on, so warps drift as far apart as the code
// allows, and a missing __syncthreads shows as a wrong result in one direction or the other.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(...)

using std::max;
using std::min;

struct dim3 { unsigned x, y, z; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned WARP = 32, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 64 << 10;

template <class To, class From>
To bit_cast(From from) {
    To to{};
    std::memcpy(&to, &from, min(sizeof to, sizeof from));
    return to;
}

struct Fiber {
    jmp_buf resume_at;
    std::vector<char> stack;
    bool started = false;
};

struct Barrier {
    unsigned members = 0;  // threads that have not yet returned
    std::vector<unsigned> waiting;
};

static Fiber fibers[MAX_THREADS];
static jmp_buf scheduler;
static std::vector<unsigned> ready;  // a stack: the last one runs next
static Barrier block, warps[MAX_THREADS / WARP];
static std::function<void()> kernel_body;
static bool backwards;

// swapcontext makes a system call for each switch, so ucontext only starts a fiber.
[[gnu::noipa]] static void suspend() {
    if (!_setjmp(fibers[threadIdx.x].resume_at)) _longjmp(scheduler, 1);
}

static void release_if_complete(Barrier& barrier) {
    if (barrier.waiting.size() != barrier.members) return;
    std::sort(barrier.waiting.begin(), barrier.waiting.end());
    if (!backwards) std::reverse(barrier.waiting.begin(), barrier.waiting.end());
    ready.insert(ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
}

static void wait_at(Barrier& barrier) {
    barrier.waiting.push_back(threadIdx.x);
    release_if_complete(barrier);
    suspend();
}

// A fiber serves the same thread of every block.
static void serve() {
    for (;;) {
        kernel_body();
        for (Barrier* barrier : {&block, &warps[threadIdx.x / WARP]}) {
            --barrier->members;
            release_if_complete(*barrier);
        }
        suspend();
    }
}

[[gnu::noipa]] static void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.resume_at, 1);
    fiber.started = true;
    fiber.stack.resize(STACK_BYTES);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fiber.stack.data();
    context.uc_stack.ss_size = fiber.stack.size();
    makecontext(&context, serve, 0);
    setcontext(&context);
}

// False if the block deadlocks.
static bool run_block() {
    block = {blockDim.x};
    for (Barrier& warp : warps) warp = {};
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
        ++warps[thread / WARP].members;
        block.waiting.push_back(thread);
    }
    release_if_complete(block);
    while (!ready.empty()) {
        threadIdx = {ready.back(), 0, 0};
        ready.pop_back();
        resume(fibers[threadIdx.x]);
    }
    if (block.members == 0) return true;
    for (Fiber& fiber : fibers) fiber.started = false;
    return false;
}

template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<I...>) {
    kernel(*static_cast<Parameters*>(arguments[I])...);
}

// `shape` is the grid's x and y, the block's size, and whether to run everything backwards.
template <class... Parameters>
bool launch(void (*kernel)(Parameters...), const unsigned* shape, void** arguments) {
    gridDim = {shape[0], shape[1], 1}, blockDim = {shape[2], 1, 1}, backwards = shape[3];
    kernel_body = [=] { call(kernel, arguments, std::index_sequence_for<Parameters...>()); };
    const unsigned blocks = gridDim.x * gridDim.y;
    for (unsigned step = 0; step < blocks; ++step) {
        const unsigned index = backwards ? blocks - 1 - step : step;
        blockIdx = {index % gridDim.x, index / gridDim.x, 0};
        if (!run_block()) return false;
    }
    return true;
}

template <class... Parameters>
int parameter_sizes(void (*)(Parameters...), int* sizes) {
    ((*sizes++ = sizeof(Parameters)), ...);
    return sizeof...(Parameters);
}

// Every member offers a value, then reads whichever it likes. Only full masks are supported.
template <class T, class Read>
auto exchange(Barrier& barrier, unsigned first, T value, Read read) {
    static unsigned long long offers[MAX_THREADS];
    offers[threadIdx.x] = bit_cast<unsigned long long>(value);
    wait_at(barrier);
    const auto result = read([=](unsigned member) { return bit_cast<T>(offers[first + member]); });
    wait_at(barrier);
    return result;
}

template <class T, class Read>
auto exchange_in_warp(T value, Read read) {
    return exchange(warps[threadIdx.x / WARP], threadIdx.x / WARP * WARP, value, read);
}

inline unsigned lane() { return threadIdx.x % WARP; }

}  // namespace emulator

#define EMULATE(kernel)                                                        \
    extern "C" bool launch_##kernel(const unsigned* shape, void** arguments) { \
        return emulator::launch(kernel, shape, arguments);                     \
    }                                                                          \
    extern "C" int sizes_##kernel(int* sizes) { return emulator::parameter_sizes(kernel, sizes); }

inline void __syncthreads() { emulator::wait_at(emulator::block); }

inline int __syncthreads_count(bool holds) {
    static int count;
    __syncthreads();
    count = 0;
    __syncthreads();
    count += holds;
    __syncthreads();
    return count;
}

inline unsigned __ballot_sync(unsigned, bool holds) {
    return emulator::exchange_in_warp(holds, [](auto offer) {
        unsigned mask = 0;
        for (unsigned lane = 0; lane < emulator::WARP; ++lane) mask |= unsigned(offer(lane)) << lane;
        return mask;
    });
}

template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) {
    return emulator::exchange_in_warp(value, [=](auto offer) { return offer(lane); });
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) {
    return __shfl_sync(mask, value, emulator::lane() ^ bits);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned step) {
    return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() >= step ? step : 0));
}

// Only one fiber runs at a time.
template <class T> T atomicAdd(T* to, T value) { return std::exchange(*to, *to + value); }
template <class T> T atomicOr(T* to, T value) { return std::exchange(*to, *to | value); }
template <class T> T atomicMax(T* to, T value) { return std::exchange(*to, T(max(*to, value))); }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clzll(unsigned long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __float_as_uint(float value) { return emulator::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return emulator::bit_cast<float>(bits); }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
