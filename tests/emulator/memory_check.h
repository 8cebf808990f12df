// Ends a launch that touches memory which a GPU could not reach.
//
// With -fsanitize=kernel-address, g++ calls one of the hooks below before each load and store. A
// kernel may touch what the driver lists, and this library's own memory: its statics are the shared
// memory, and its arena holds the threads' stacks. Include this before anything else.
#pragma once

#include <setjmp.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>

#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace memory_check {

struct Span { uintptr_t start, end; };

constexpr uintptr_t SCHEDULER_STACK_BYTES = 64 << 10;

static const Span* spans;  // sorted and disjoint; null outside a launch
static size_t span_count;
static Span scheduler_stack, recent;
static uintptr_t refused;
static jmp_buf abandon;

UNCHECKED inline bool holds(Span span, uintptr_t at, size_t size) {
    return span.start <= at && at + size <= span.end;
}

UNCHECKED inline void require(uintptr_t at, size_t size) {
    if (holds({uintptr_t(__ehdr_start), uintptr_t(_end)}, at, size) || holds(recent, at, size)) return;
    if (!spans || holds(scheduler_stack, at, size)) return;
    size_t low = 0, high = span_count;
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        (spans[middle].start <= at ? low : high) = middle;
    }
    if (holds(recent = spans[low], at, size)) return;
    refused = at;
    _longjmp(abandon, 1);
}

// Blocks of 2^n bytes, each after a word that holds its n. Those that are free form a list for each n.
alignas(16) static char arena[192 << 20];
static size_t arena_used;
static void* free_blocks[64];

}  // namespace memory_check

UNCHECKED void* operator new(size_t size) {
    using namespace memory_check;
    size_t order = 4;
    while (size_t(1) << order < size) ++order;
    if (void* block = free_blocks[order]) {
        free_blocks[order] = *static_cast<void**>(block);
        return block;
    }
    char* header = arena + arena_used;
    if ((arena_used += 16 + (size_t(1) << order)) > sizeof arena) abort();
    *header = order;
    return header + 16;
}

UNCHECKED void operator delete(void* block) noexcept {
    if (!block) return;
    void*& first = memory_check::free_blocks[size_t(static_cast<char*>(block)[-16])];
    *static_cast<void**>(block) = first;
    first = block;
}

UNCHECKED void operator delete(void* block, size_t) noexcept { operator delete(block); }

#define HOOKS(access)                                                                                \
    UNCHECKED void __asan_##access##N_noabort(void* at, long size) { memory_check::require(uintptr_t(at), size); } \
    HOOK(access, 1) HOOK(access, 2) HOOK(access, 4) HOOK(access, 8) HOOK(access, 16)
#define HOOK(access, size) \
    UNCHECKED void __asan_##access##size##_noabort(void* at) { memory_check::require(uintptr_t(at), size); }

extern "C" {

HOOKS(load)
HOOKS(store)
UNCHECKED void __asan_handle_no_return() {}
UNCHECKED void __asan_before_dynamic_init(const void*) {}
UNCHECKED void __asan_after_dynamic_init() {}

// 1 if the launch ended, 0 if it deadlocked, and -1 if it was refused the memory at `address`.
// After a refusal the threads are in no state to go on, and the library must not be used again.
UNCHECKED int checked_launch(
    bool (*launch)(const unsigned*, void**), const unsigned* shape, void** arguments,
    const memory_check::Span* reachable, size_t count, uintptr_t* address
) {
    using namespace memory_check;
    const auto frame = uintptr_t(__builtin_frame_address(0));
    scheduler_stack = {frame - SCHEDULER_STACK_BYTES, frame};
    spans = reachable, span_count = count, recent = {};
    const int outcome = _setjmp(abandon) ? -1 : launch(shape, arguments);
    spans = nullptr, *address = refused;
    return outcome;
}

}  // extern "C"
