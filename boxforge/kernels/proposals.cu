// A region proposal network's selection, as torchvision makes it: the best anchors of each pyramid
// level, less the small and the faint, through NMS within the level; then the best over all levels.
//
// proposals_count    grid (anchors / 4096, batch * levels), 256 threads. A histogram of each level's
//                    logits by their top 12 bits. The finest level has most of the anchors, so this
//                    and the next step spread it over many blocks.
// proposals_collect  The same grid. Makes keys of only those bins that hold the level's best.
// proposals_select   grid (levels, batch), 1024 threads. select.cuh has its algorithm.
// proposals_merge    grid (levels * slots / 256, batch), 256 threads. Each box that was kept finds its
//                    rank by a binary search in every other level.
//
// Equal logits go by row. Limits: 8 levels, and fewer than 2^31 anchors.

#include <select.cuh>

constexpr int THREADS = 256, SPAN = 4096;  // SPAN: anchors for one block
constexpr int BIN_BITS = 12, BINS = 1 << BIN_BITS;

// proposals.py lays this out. Each array of the workspace runs over [batch, levels] first.
struct Problem {
    const float* logits[MAX_LEVELS];  // each [batch, its anchors]
    const float4* boxes;              // [batch, anchors of all levels]
    const float* least_score;         // [1]: a probability
    Tally* tallies;
    unsigned* bins;                   // [.., BINS]
    int* counts;                      // of the boxes that each level kept
    Key* keys;                        // [batch, anchors of all levels]
    Key* windows;                     // [.., 2 * WINDOW]
    Kept kept;                        // [.., slots]; a label is an anchor's row
    int starts[MAX_LEVELS + 1];       // each level's first row, and then the end
    int levels, considered, slots;
    float iou, least_side;
};

// Calls visit(logit, row within the level) for this block's share of its level.
template <class Visit>
__device__ void visit_anchors(const float* logits, int anchors, Visit visit) {
    const int end = min(int(blockIdx.x + 1) * SPAN, anchors);
#pragma unroll 4
    for (int row = blockIdx.x * SPAN + threadIdx.x; row < end; row += THREADS) visit(logits[row], row);
}

extern "C" __global__ void __launch_bounds__(THREADS) proposals_count(const Problem problem) {
    __shared__ unsigned bins[BINS];
    const size_t list = blockIdx.y, picture = blockIdx.y / problem.levels;
    const int level = blockIdx.y % problem.levels, anchors = problem.starts[level + 1] - problem.starts[level];
    if (blockIdx.x * SPAN >= anchors) return;

    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) bins[bin] = 0;
    __syncthreads();
    visit_anchors(problem.logits[level] + picture * anchors, anchors, [&](float logit, int) {
        if (logit - logit != 0) atomicOr(&problem.tallies[list].not_finite, 1u);
        else atomicAdd(&bins[ordered(logit) >> (32 - BIN_BITS)], 1u);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin < BINS; bin += THREADS) {
        if (bins[bin]) atomicAdd(&problem.bins[list * BINS + bin], bins[bin]);
    }
}

// The highest bin from which up there are `wanted` logits, or 0 if there are fewer in all.
__device__ unsigned lowest_bin(const unsigned* bins, unsigned wanted) {
    constexpr int EACH = BINS / THREADS;
    __shared__ unsigned totals[THREADS], found;
    const int top = BINS - 1 - threadIdx.x * EACH;
    unsigned own = 0, above = 0;
    for (int i = 0; i < EACH; ++i) own += bins[top - i];
    totals[threadIdx.x] = own;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    for (int earlier = 0; own && earlier < threadIdx.x; ++earlier) above += totals[earlier];
    if (above < wanted && wanted <= above + own) {
        int bin = top;
        while ((above += bins[bin]) < wanted) --bin;
        found = bin;
    }
    __syncthreads();
    return found;
}

extern "C" __global__ void __launch_bounds__(THREADS) proposals_collect(const Problem problem) {
    const size_t list = blockIdx.y, picture = blockIdx.y / problem.levels;
    const int level = blockIdx.y % problem.levels, start = problem.starts[level];
    const int anchors = problem.starts[level + 1] - start;
    if (blockIdx.x * SPAN >= anchors) return;

    const unsigned least = lowest_bin(problem.bins + list * BINS, problem.considered) << (32 - BIN_BITS);
    Tally& tally = problem.tallies[list];
    Key* keys = problem.keys + picture * problem.starts[problem.levels] + start;
    if (blockIdx.x == 0 && threadIdx.x == 0) tally.least_score = least;
    const float least_logit = logf(*problem.least_score / (1 - *problem.least_score));
    unsigned best = 0;
    visit_anchors(problem.logits[level] + picture * anchors, anchors, [&](float logit, int row) {
        if (logit - logit != 0 || logit < least_logit || ordered(logit) < least) return;
        keys[atomicAdd(&tally.candidates, 1u)] = make_key(logit, start + row);
        best = max(best, ordered(logit));
    });
    best = warp_max(best);
    if (best && threadIdx.x % WARP == 0) atomicMax(&tally.best_score, best);
}

extern "C" __global__ void __launch_bounds__(CHUNK, 1) proposals_select(const Problem problem) {
    const size_t picture = blockIdx.y, list = picture * problem.levels + blockIdx.x;
    const size_t first = picture * problem.starts[problem.levels];
    const Kept out = problem.kept.from(list * problem.slots);
    const Rules rules = {problem.iou, true, unsigned(problem.considered), problem.slots};
    const Key* keys = problem.keys + first + problem.starts[blockIdx.x];
    const float4* boxes = problem.boxes + first;
    const float least_side = problem.least_side;

    Key* windows = problem.windows + list * 2 * WINDOW;
    const int kept = suppress(keys, problem.tallies[list], windows, rules, out, [&](unsigned row) {
        const float4 box = boxes[row];
        return Candidate{box, int(row), box.z - box.x >= least_side && box.w - box.y >= least_side};
    });
    if (threadIdx.x == 0) problem.counts[list] = kept;
}

extern "C" __global__ void __launch_bounds__(THREADS) proposals_merge(
    const Problem problem,
    float4* __restrict__ proposals,  // [batch, slots]; zeros in unused slots
    int* __restrict__ rows,          // [batch, slots]; -1 in unused slots
    float* __restrict__ taint        // [batch]: 0, or NaN if a logit was not finite
) {
    const int index = blockIdx.x * THREADS + threadIdx.x, slots = problem.slots;
    const int level = index / slots, own = index % slots;
    if (level >= problem.levels) return;
    const size_t picture = blockIdx.y, lists = picture * problem.levels;
    const int* counts = problem.counts + lists;
    proposals += picture * slots, rows += picture * slots;

    if (level == 0) {
        unsigned total = 0, not_finite = 0;
        for (int other = 0; other < problem.levels; ++other) {
            total += counts[other], not_finite |= problem.tallies[lists + other].not_finite;
        }
        if (own >= total) proposals[own] = make_float4(0, 0, 0, 0), rows[own] = -1;
        if (own == 0) taint[picture] = __uint_as_float(not_finite ? 0x7fc00000u : 0);
    }
    if (own >= counts[level]) return;

    const float* logits = problem.kept.scores + lists * slots;
    const float mine = logits[index];
    int rank = own;
    for (int other = 0; other < problem.levels; ++other) {
        int ahead = 0, end = other == level ? 0 : counts[other];
        while (ahead < end) {
            const int middle = (ahead + end) / 2;
            const float theirs = logits[other * slots + middle];
            if (theirs > mine || (theirs == mine && other < level)) ahead = middle + 1;
            else end = middle;
        }
        rank += ahead;
    }
    if (rank >= slots) return;
    proposals[rank] = problem.kept.boxes[lists * slots + index];
    rows[rank] = problem.kept.labels[lists * slots + index];
}
