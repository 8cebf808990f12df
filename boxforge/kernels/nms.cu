// Batched greedy NMS. It keeps exactly what torchvision.ops.nms keeps for each class, best first,
// and stops once it has `max_detections` boxes. Nothing is read back by the host.
//
// nms_collect  grid (rows / 32, batch), 256 threads. Each candidate above the score threshold becomes
//              a 64-bit key: its score, then its place. Keys are unique, so the result does not
//              depend on the order in which blocks run. Equal scores go by class, then by row.
// nms_select   grid (1, batch), 1024 threads. In each round it finds the best keys not yet seen, up
//              to 1024, by histogram; sorts them; and suppresses, a warp's worth at a time. Few
//              pictures need a second round, so weak candidates are neither sorted nor compared.
//
// Any number of candidates is exact. Limits: classes * rows < 2^32; the IoU threshold is not negative.
// Built without fused multiply-add, so that IoU rounds as it does on the CPU.

typedef unsigned long long Key;

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int WARP = 32;
constexpr int SLICES = 8;    // warps in nms_collect: each scans every eighth class
constexpr int CHUNK = 1024;  // threads in nms_select: one for each candidate of a round

// One for each picture, zeroed before nms_collect.
struct Tally {
    unsigned candidates;
    unsigned best_score;  // as `ordered` gives it
    unsigned not_finite;
    unsigned unused;
};

// Unsigned integers that compare as the floats do.
__device__ unsigned ordered(float score) {
    const unsigned bits = __float_as_uint(score);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ float score_of(Key key) {
    const unsigned bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// A larger key is a better candidate: a higher score, or an earlier place.
__device__ Key make_key(float score, unsigned place) { return Key(ordered(score)) << 32 | ~place; }

// The sum over this lane and the ones before it.
__device__ unsigned warp_running_sum(unsigned value) {
    for (int step = 1; step < WARP; step *= 2) {
        const unsigned before = __shfl_up_sync(ALL_LANES, value, step);
        if (threadIdx.x % WARP >= step) value += before;
    }
    return value;
}

__device__ unsigned warp_max(unsigned value) {
    for (int step = 1; step < WARP; step *= 2) {
        value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    return value;
}

extern "C" __global__ void __launch_bounds__(SLICES * WARP) nms_collect(
    const float4* __restrict__ boxes,  // [batch, rows]
    const float* __restrict__ scores,  // [batch, classes, rows]
    const float* __restrict__ score_threshold,
    const int* __restrict__ agnostic,
    const int* __restrict__ best_class_only,
    int classes,
    int rows,
    Tally* __restrict__ tallies,       // [batch]
    Key* __restrict__ keys             // [batch, classes * rows]
) {
    const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP;
    const int row = blockIdx.x * WARP + lane;
    const size_t picture = blockIdx.y, first = picture * classes * rows;
    const float* column = scores + first + row;
    const float threshold = *score_threshold;
    const bool across_classes = *agnostic, one_label = across_classes || *best_class_only;
    Tally& tally = tallies[picture];

    // This pass only reads, so its loads overlap. x - x is NaN unless x is finite.
    float best = threshold, residue = 0;
    int label = classes;
    unsigned passing = 0;
    if (row < rows) {
#pragma unroll 5
        for (int c = slice; c < classes; c += SLICES) {
            const float score = column[size_t(c) * rows];
            residue += score - score;
            passing += score > threshold;
            if (score > best) best = score, label = c;
        }
    }

    if (one_label) {
        __shared__ Key leaders[SLICES][WARP];
        const Key mine = leaders[slice][lane] = make_key(best, label);
        __syncthreads();
        passing = passing > 0;
        for (int other = 0; other < SLICES; ++other) passing &= leaders[other][lane] <= mine;
    }
    if (passing) {
        const float4 box = boxes[picture * rows + row];
        residue += (box.x - box.x) + (box.y - box.y) + (box.z - box.z) + (box.w - box.w);
    }
    if (residue != 0) atomicOr(&tally.not_finite, 1u);
    if (!__ballot_sync(ALL_LANES, passing)) return;

    // One lane reserves room for the whole warp.
    const unsigned end = warp_running_sum(passing), warp_best = warp_max(ordered(best));
    unsigned start = 0;
    if (lane == WARP - 1) {
        start = atomicAdd(&tally.candidates, end);
        atomicMax(&tally.best_score, warp_best);
    }
    Key* out = keys + first + (__shfl_sync(ALL_LANES, start, WARP - 1) + end - passing);
    if (!passing) return;
    if (across_classes) {
        *out = make_key(best, unsigned(row) * classes + label);
    } else if (passing == 1) {
        *out = make_key(best, unsigned(label) * rows + row);
    } else {
        for (int c = slice; c < classes; c += SLICES) {
            const float score = column[size_t(c) * rows];
            if (score > threshold) *out++ = make_key(score, unsigned(c) * rows + row);
        }
    }
}

// The block visits every key in [low, high). Loads go in groups, to hide their latency.
template <class Visit>
__device__ void visit_keys(const Key* keys, unsigned count, Key low, Key high, Visit visit) {
    constexpr int GROUP = 4;
    for (size_t start = threadIdx.x; start < count; start += GROUP * CHUNK) {
        Key group[GROUP];
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            group[i] = start + i * CHUNK < count ? keys[start + i * CHUNK] : high;
        }
#pragma unroll
        for (int i = 0; i < GROUP; ++i) {
            if (low <= group[i] && group[i] < high) visit(group[i]);
        }
    }
}

// A floor such that [floor, high) holds from 3/4 of a chunk to a whole one, given that [low, high)
// holds more. It takes whole bins from the top, and looks inside the next bin if they are too few.
__device__ Key find_floor(const Key* keys, unsigned count, Key low, Key high) {
    __shared__ unsigned bins[CHUNK], warp_totals[CHUNK / WARP];
    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    for (unsigned taken = 0;;) {
        const int shift = max(64 - __clzll(high - low - 1) - 10, 0);  // 2^10 bins span the range
        bins[thread] = 0;
        __syncthreads();
        visit_keys(keys, count, low, high, [&](Key key) {
            atomicAdd(&bins[(high - 1 - key) >> shift], 1u);
        });
        __syncthreads();

        unsigned total = warp_running_sum(bins[thread]);
        if (lane == WARP - 1) warp_totals[warp] = total;
        __syncthreads();
        const unsigned earlier_warps = warp_running_sum(lane < warp ? warp_totals[lane] : 0);
        total += taken + __shfl_sync(ALL_LANES, earlier_warps, WARP - 1);
        bins[thread] = total;
        const int fitting = __syncthreads_count(total <= CHUNK);
        if (fitting) taken = bins[fitting - 1];
        high -= Key(fitting) << shift;
        if (taken >= CHUNK * 3 / 4) return high;
        if (high - low > Key(1) << shift) low = high - (Key(1) << shift);
        __syncthreads();
    }
}

// Gathers the keys in [low, high), of which there are at most CHUNK, and sorts them. Thread i gets
// the i-th best, and 0 if there is none.
__device__ Key take_sorted(const Key* keys, unsigned count, Key low, Key high, int& taken) {
    __shared__ Key chunk[CHUNK];
    __shared__ unsigned filled;
    const int thread = threadIdx.x;
    if (thread == 0) filled = 0;
    __syncthreads();
    visit_keys(keys, count, low, high, [&](Key key) { chunk[atomicAdd(&filled, 1u)] = key; });
    __syncthreads();
    taken = filled;
    Key mine = thread < taken ? chunk[thread] : 0;

    // A bitonic sort, only as wide as it needs to be. Near partners trade through registers.
    const bool warp_has_keys = thread - thread % WARP < 2 * taken;
    for (int run = 2; run < 2 * taken; run *= 2) {
        for (int gap = run / 2; gap > 0; gap /= 2) {
            Key other = 0;
            if (gap >= WARP) {
                chunk[thread] = mine;
                __syncthreads();
                other = chunk[thread ^ gap];
                __syncthreads();
            } else if (warp_has_keys) {
                other = __shfl_xor_sync(ALL_LANES, mine, gap);
            }
            const bool wants_larger = ((thread & gap) == 0) == ((thread & run) == 0);
            if (wants_larger == (other > mine)) mine = other;
        }
    }
    return mine;
}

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

extern "C" __global__ void __launch_bounds__(CHUNK, 1) nms_select(
    const float4* __restrict__ boxes,  // [batch, rows]
    const float* __restrict__ score_threshold,
    const float* __restrict__ iou_threshold,
    const int* __restrict__ max_detections,
    const int* __restrict__ agnostic,
    int classes,
    int rows,
    int slots,
    const Tally* __restrict__ tallies,
    const Key* __restrict__ keys,
    int* counts,                       // [batch]
    float4* kept_boxes,                // [batch, slots], as are the next two
    float* kept_scores,
    int* kept_classes,
    int* status                        // [batch, 2]
) {
    __shared__ float4 chunk_boxes[CHUNK];
    __shared__ int chunk_groups[CHUNK];
    __shared__ unsigned kept_by_warp[CHUNK / WARP];

    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    const size_t picture = blockIdx.y;
    boxes += picture * rows;
    keys += picture * classes * rows;
    kept_boxes += picture * slots, kept_scores += picture * slots, kept_classes += picture * slots;
    const Tally tally = tallies[picture];
    const int limit = max(min(*max_detections, slots), 0);
    const float iou = *iou_threshold;
    const bool across_classes = *agnostic;

    const Key lowest = Key(ordered(*score_threshold)) << 32;
    Key ceiling = (Key(tally.best_score) + 1) << 32;
    int kept = 0;
    for (unsigned unseen = tally.candidates; unseen > 0 && kept < limit;) {
        const Key floor = unseen <= CHUNK ? 0 : find_floor(keys, tally.candidates, lowest, ceiling);
        int taken;
        const Key key = take_sorted(keys, tally.candidates, floor, ceiling, taken);
        ceiling = floor, unseen -= taken;

        bool alive = thread < taken;
        const unsigned place = alive ? ~unsigned(key) : 0;
        const int label = across_classes ? place % classes : place / rows;
        const int group = chunk_groups[thread] = across_classes ? 0 : label;
        const float4 box = chunk_boxes[thread] = boxes[across_classes ? place / classes : place % rows];
        __syncthreads();
        const auto loses_to = [&](int i) {
            return chunk_groups[i] == group && overlaps(chunk_boxes[i], box, iou);
        };

        for (int i = 0; i < kept && alive; ++i) {  // what earlier rounds kept
            if (across_classes || kept_classes[i] == label) alive = !overlaps(kept_boxes[i], box, iou);
        }
        unsigned rivals = 0;
        for (int i = 0; i < lane && alive; ++i) rivals |= unsigned(loses_to(warp * WARP + i)) << i;

        // The warps take turns. Each settles its own boxes, and all later ones then yield to those.
        for (int turn = 0; turn * WARP < taken && kept < limit; ++turn) {
            if (warp == turn) {
                const unsigned standing = resolve_warp(alive, rivals);
                const int slot = kept + __popc(standing & ((1u << lane) - 1));
                if (standing >> lane & 1 && slot < limit) {
                    kept_boxes[slot] = box, kept_scores[slot] = score_of(key), kept_classes[slot] = label;
                }
                if (lane == 0) kept_by_warp[turn] = standing;
            }
            __syncthreads();
            unsigned fresh = kept_by_warp[turn];
            kept = min(kept + __popc(fresh), limit);
            for (; warp > turn && kept < limit && alive && fresh; fresh &= fresh - 1) {
                alive = !loses_to(turn * WARP + __ffs(fresh) - 1);
            }
        }
    }

    for (int slot = kept + thread; slot < slots; slot += CHUNK) {
        kept_boxes[slot] = make_float4(0, 0, 0, 0), kept_scores[slot] = 0, kept_classes[slot] = -1;
    }
    if (thread == 0) {
        counts[picture] = kept;
        status[2 * picture] = tally.not_finite, status[2 * picture + 1] = tally.candidates;
    }
}
