// Hands out candidates best first, up to 1024 at a time, to one block of 1024 threads.
//
// A candidate is a 64-bit key: its score, then its place. Keys are unique, so the result does not
// depend on the order in which they were collected. A histogram finds the best keys, up to a window's
// worth, and they are copied into the window in the order of their bins. Each chunk is then a run of
// whole bins, and only a chunk that is asked for is sorted. A bin too large for a chunk is divided in
// the same way. So the whole list is read twice for each window, and not again for each chunk.
#pragma once

typedef unsigned long long Key;

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int WARP = 32;
constexpr int CHUNK = 1024;  // one thread for each candidate of a round
constexpr unsigned WINDOW = 32768;  // nms.py has this too

// One for each list of keys, zeroed before they are collected. Scores are as `ordered` gives them.
struct Tally {
    unsigned candidates;
    unsigned best_score;
    unsigned least_score;  // no more than any candidate's
    unsigned not_finite;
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

// Keys in the order of their bins. Bin 0 lies just below `high`, and each is 2^shift wide.
struct Bins {
    Key low, high;
    int shift;
    unsigned end;  // the position in the window after the last key

    __device__ Key of(Key key) const { return (high - 1 - key) >> shift; }
    // Every key of the earlier bins is at least this, and every other key is less.
    __device__ Key top(Key bin) const { return bin > of(low) ? low : high - (bin << shift); }
};

// Copies the best keys in [low, high), which must hold some, to `window` from position `at` on. It
// takes as many whole bins as fit in WINDOW, and looks inside the best bin if that alone is too large.
__device__ Bins distribute(const Key* keys, unsigned count, Key low, Key high, Key* window, unsigned at) {
    __shared__ unsigned totals[CHUNK], warp_totals[CHUNK / WARP];
    const int thread = threadIdx.x, lane = thread % WARP, warp = thread / WARP;
    for (;;) {
        const Bins bins = {low, high, max(64 - __clzll(high - low - 1) - 10, 0), 0};  // 2^10 of them
        totals[thread] = 0;
        __syncthreads();
        visit_keys(keys, count, low, high, [&](Key key) { atomicAdd(&totals[bins.of(key)], 1u); });
        __syncthreads();

        const unsigned own = totals[thread];
        unsigned total = warp_running_sum(own);
        if (lane == WARP - 1) warp_totals[warp] = total;
        __syncthreads();
        const unsigned earlier_warps = warp_running_sum(lane < warp ? warp_totals[lane] : 0);
        total += __shfl_sync(ALL_LANES, earlier_warps, WARP - 1);
        totals[thread] = at + total - own;  // where the bin's next key goes
        const int fitting = __syncthreads_count(total <= WINDOW);
        if (__syncthreads_count(total == 0) == fitting) {
            low = bins.top(fitting + 1), high = bins.top(fitting);
            continue;
        }
        low = bins.top(fitting);
        visit_keys(keys, count, low, high, [&](Key key) { window[atomicAdd(&totals[bins.of(key)], 1u)] = key; });
        __syncthreads();
        return {low, high, bins.shift, totals[fitting - 1]};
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

// Every thread of the block holds the same state.
class BestFirst {
public:
    // `windows` is scratch memory for 2 * WINDOW keys: a bin of one window is divided into the other.
    __device__ BestFirst(const Key* keys, Tally tally, Key* windows)
        : keys(keys), windows(windows), count(tally.candidates), least_score(tally.least_score),
          ceiling((Key(tally.best_score) + 1) << 32) {}

    // Thread i gets the i-th best of the next `taken` keys. `left` keys have not been handed out yet.
    __device__ Key next(unsigned left, int& taken) {
        __shared__ Bins nested[7];  // each divides a bin of the one before, and settles 10 bits of 64
        while (depth && at == nested[depth - 1].end) --depth;
        const Key* list = keys;
        unsigned length = count;
        Key floor = Key(least_score) << 32;
        for (bool fits = left <= CHUNK;;) {
            if (depth) {
                const Bins bins = nested[depth - 1];
                list = window(depth - 1) + at, length = bins.end - at;
                const Key beyond = length > CHUNK ? bins.of(list[CHUNK]) : CHUNK;  // the first bin not to fit
                fits = bins.of(list[0]) < beyond;
                floor = bins.top(fits ? beyond : beyond + 1);
                if (fits) {
                    length = min(length, unsigned(CHUNK));
                } else {  // the end of that one bin, to within a chunk
                    ceiling = min(ceiling, bins.top(beyond));
                    const unsigned probe = threadIdx.x * CHUNK;
                    const unsigned chunks = __syncthreads_count(probe < length && list[probe] >= floor);
                    length = min(length, chunks * CHUNK);
                }
            } else {
                at = 0;
            }
            if (fits) break;
            const Bins finer = distribute(list, length, floor, ceiling, window(depth), at);
            if (threadIdx.x == 0) nested[depth] = finer;
            ++depth;
            __syncthreads();
        }
        const Key key = take_sorted(list, length, floor, ceiling, taken);
        ceiling = floor, at += taken;
        return key;
    }

private:
    __device__ Key* window(int level) const { return windows + level % 2 * WINDOW; }

    const Key* keys;
    Key* windows;
    unsigned count, least_score;
    Key ceiling;      // all keys from here up have been handed out
    unsigned at = 0;  // the position of the next key in either window
    int depth = 0;
};
