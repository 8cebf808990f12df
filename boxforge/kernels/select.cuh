// Greedy suppression by one block of 1024 threads, for final detections and for proposals alike.
//
// In each round the block takes the best candidates not yet seen, up to 1024 and sorted (keys.cuh),
// and suppresses among them, a warp's worth at a time. Few images need a second round, so weak
// candidates are neither sorted nor compared.
//
// Built without fused multiply-add, so that IoU rounds as it does on the CPU.
#pragma once

#include <keys.cuh>

constexpr int MAX_LEVELS = 8;  // of a feature pyramid

__device__ bool overlaps(float4 a, float4 b, float threshold) {
    const float width = fminf(a.z, b.z) - fmaxf(a.x, b.x);
    const float height = fminf(a.w, b.w) - fmaxf(a.y, b.y);
    if (!(width > 0 && height > 0)) return false;
    const float shared = width * height;
    return shared / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared) > threshold;
}

// Which lanes greedy NMS keeps, where `rivals` marks the earlier lanes that overlap this one. Lane
// i is right after i + 1 steps at the latest; long chains of overlaps are rare, so most take 2 or 3.
__device__ unsigned resolve_warp(bool alive, unsigned rivals) {
    for (unsigned standing = __ballot_sync(ALL_LANES, alive);;) {
        const unsigned next = __ballot_sync(ALL_LANES, alive && !(rivals & standing));
        if (next == standing) return standing;
        standing = next;
    }
}

struct Candidate {
    float4 box;
    int label;
    bool usable;  // if not, it counts as considered, but is never kept and suppresses nothing
};

struct Rules {
    float iou;
    bool across_labels;
    unsigned considered;  // only this many of the best keys take part
    int limit;            // the most to keep
};

// Later rounds read this again, so it lies in device memory: a Jetson does not cache mapped memory.
struct Kept {
    float4* boxes;
    float* scores;
    int* labels;

    __device__ Kept from(size_t slot) const { return {boxes + slot, scores + slot, labels + slot}; }
};

// Writes what it keeps, best first, and returns how many. `describe` turns a place into a Candidate.
template <class Describe>
__device__ int suppress(const Key* keys, Tally tally, Key* windows, Rules rules, Kept out, Describe describe) {
    __shared__ float4 chunk_boxes[CHUNK];
    __shared__ int chunk_groups[CHUNK];
    __shared__ unsigned kept_by_warp[CHUNK / WARP];

    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    const unsigned count = tally.candidates, considered = min(count, rules.considered);
    BestFirst candidates(keys, tally, windows);
    int kept = 0;
    for (unsigned seen = 0; seen < considered && kept < rules.limit;) {
        int taken;
        const Key key = candidates.next(count - seen, taken);
        taken = min(unsigned(taken), considered - seen);
        seen += taken;

        const Candidate mine = thread < taken ? describe(~unsigned(key)) : Candidate{};
        const float4 box = chunk_boxes[thread] = mine.box;
        const int group = chunk_groups[thread] = rules.across_labels ? 0 : mine.label;
        bool alive = mine.usable;
        __syncthreads();
        const auto loses_to = [&](int i) {
            return chunk_groups[i] == group && overlaps(chunk_boxes[i], box, rules.iou);
        };

        for (int i = 0; i < kept && alive && rules.iou < 1; ++i) {  // what earlier rounds kept
            if (rules.across_labels || out.labels[i] == group) alive = !overlaps(out.boxes[i], box, rules.iou);
        }
        if (!__syncthreads_count(alive)) continue;
        unsigned rivals = 0;
        for (int i = 0; i < lane && alive; ++i) rivals |= unsigned(loses_to(warp * WARP + i)) << i;

        // The warps take turns. Each settles its own boxes, and all later ones then yield to those.
        for (int turn = 0; turn * WARP < taken && kept < rules.limit; ++turn) {
            if (warp == turn) {
                const unsigned standing = resolve_warp(alive, rivals);
                const int slot = kept + __popc(standing & ((1u << lane) - 1));
                if (standing >> lane & 1 && slot < rules.limit) {
                    out.boxes[slot] = box, out.scores[slot] = score_of(key), out.labels[slot] = mine.label;
                }
                if (lane == 0) kept_by_warp[turn] = standing;
            }
            __syncthreads();
            unsigned fresh = kept_by_warp[turn];
            kept = min(kept + __popc(fresh), rules.limit);
            for (; warp > turn && kept < rules.limit && alive && fresh; fresh &= fresh - 1) {
                alive = !loses_to(turn * WARP + __ffs(fresh) - 1);
            }
        }
    }
    return kept;
}
