// Batched greedy NMS. It keeps exactly what torchvision.ops.nms keeps for each class, best first,
// and stops once it has `max_detections` boxes. Nothing is read back by the host.
//
// nms_collect         grid (rows / 32, batch), 256 threads. Each candidate above the score threshold
//                     becomes a key. Equal scores go by class, then by row.
// nms_collect_logits  The same, from the FP16 logits that a head's convolutions wrote. It computes a
//                     score, in FP32, only where the logit is large enough for it to pass.
// nms_select          grid (1, batch), 1024 threads. select.cuh has its algorithm.
//
// Any number of candidates is exact. Limits: classes * rows < 2^32; the IoU threshold is not negative.

#include <half.cuh>
#include <select.cuh>

constexpr int SLICES = 8;  // warps that collect: each scans an eighth of the classes

// nms.py lays out these structs.
struct Problem {
    const float4* boxes;  // [batch, rows], or [batch, classes, rows]
    const float *score, *iou;
    const int *max_detections, *agnostic, *best_class_only;
    Tally* tallies;       // [batch]
    Key* keys;            // [batch, classes * rows]
    Key* windows;         // [batch, 2 * WINDOW]
    Kept kept;            // [batch, slots]
    int classes, rows, slots;
    int own_boxes;        // whether each class has boxes of its own
};

// A cell holds each anchor's classes, then maybe each anchor's objectness. Rows go by anchor, then cell.
struct Level {
    const uint4* map;  // [batch, cells, words], with eight FP16 logits in a word
    int words, cells, anchors, first_row;
};

struct Head {
    Level levels[MAX_LEVELS];
    int count;
    int objectness;
};

// The thresholds may lie in mapped memory, which a Jetson does not cache, so one thread reads them.
struct Thresholds {
    float score, iou;
    int max_detections;
    bool across_classes, one_label;
};

__device__ Thresholds read_thresholds(const Problem& problem) {
    __shared__ Thresholds read;
    if (threadIdx.x == 0) {
        const bool agnostic = *problem.agnostic, best_only = *problem.best_class_only;
        read = {*problem.score, *problem.iou, *problem.max_detections, agnostic, agnostic || best_only};
    }
    __syncthreads();
    return read;
}

// scan(row, slice, threshold, visit) calls visit(score, class), in the order of the classes, for at
// least those scores of its slice that pass or are not finite.
template <class Scan>
__device__ void collect(const Problem& problem, Scan scan) {
    const int lane = threadIdx.x % WARP, slice = threadIdx.x / WARP;
    const int row = blockIdx.x * WARP + lane, classes = problem.classes, rows = problem.rows;
    const size_t image = blockIdx.y, first = image * classes * rows;
    const Thresholds thresholds = read_thresholds(problem);
    const float threshold = thresholds.score;
    Tally& tally = problem.tallies[image];

    // This pass only reads, so its loads overlap. x - x is NaN unless x is finite.
    float best = threshold, residue = 0;
    int label = classes;
    unsigned passing = 0;
    if (row < rows) {
        scan(row, slice, threshold, [&](float score, int c) {
            residue += score - score;
            passing += score > threshold;
            if (score > best) best = score, label = c;
        });
    }

    if (thresholds.one_label) {
        __shared__ Key leaders[SLICES][WARP];
        const Key mine = leaders[slice][lane] = make_key(best, label);
        __syncthreads();
        passing = passing > 0;
        for (int other = 0; other < SLICES; ++other) passing &= leaders[other][lane] <= mine;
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
    Key* out = problem.keys + first + (__shfl_sync(ALL_LANES, start, WARP - 1) + end - passing);
    if (!passing) return;
    const auto emit = [&](float score, unsigned c) {
        *out++ = make_key(score, thresholds.across_classes ? unsigned(row) * classes + c : c * rows + row);
        const float4 box = problem.boxes[problem.own_boxes ? first + size_t(c) * rows + row : image * rows + row];
        if ((box.x - box.x) + (box.y - box.y) + (box.z - box.z) + (box.w - box.w) != 0) {
            atomicOr(&tally.not_finite, 1u);
        }
    };
    if (passing == 1) return emit(best, label);
    scan(row, slice, threshold, [&](float score, int c) {
        if (score > threshold) emit(score, c);
    });
}

extern "C" __global__ void __launch_bounds__(SLICES * WARP) nms_collect(
    const Problem problem,
    const float* __restrict__ scores  // [batch, classes, rows]
) {
    collect(problem, [&](int row, int slice, float, auto visit) {
        const float* column = scores + size_t(blockIdx.y) * problem.classes * problem.rows + row;
#pragma unroll 5
        for (int c = slice; c < problem.classes; c += SLICES) visit(column[size_t(c) * problem.rows], c);
    });
}

__device__ float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

__device__ float logit_in(uint4 word, int i) {
    const unsigned pair = i < 4 ? (i < 2 ? word.x : word.y) : (i < 6 ? word.z : word.w);
    return from_half(pair >> i % 2 * 16);
}

extern "C" __global__ void __launch_bounds__(SLICES * WARP) nms_collect_logits(const Problem problem, const Head head) {
    collect(problem, [&](int row, int slice, float threshold, auto visit) {
        Level level = head.levels[0];
#pragma unroll
        for (int i = 1; i < MAX_LEVELS; ++i) {
            if (i < head.count && row >= head.levels[i].first_row) level = head.levels[i];
        }
        const int anchor = (row - level.first_row) / level.cells, cell = (row - level.first_row) % level.cells;
        const uint4* words = level.map + (size_t(blockIdx.y) * level.cells + cell) * level.words;
        const int classes = problem.classes, start = anchor * classes, own = level.anchors * classes + anchor;
        const float objectness = head.objectness ? sigmoid(logit_in(words[own / 8], own % 8)) : 1;

        // sigmoid(x) < exp(x), so no logit below this can pass; the margin covers rounding. Nothing
        // is below NaN, nor is NaN below anything, so a NaN in either factor is visited.
        const float least = logf(threshold / objectness) - 0.01f;
        for (int w = start / 8 + slice; w * 8 < start + classes; w += SLICES) {
            const uint4 word = words[w];
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const float logit = logit_in(word, i);
                const int c = w * 8 + i - start;
                if (c >= 0 && c < classes && !(logit < least)) visit(sigmoid(logit) * objectness, c);
            }
        }
    });
}

extern "C" __global__ void __launch_bounds__(CHUNK, 1) nms_select(
    const Problem problem,
    int* counts,         // [batch]
    float4* kept_boxes,  // [batch, slots], as are the next two
    float* kept_scores,
    int* kept_classes,
    int* status          // [batch, 2]
) {
    const int classes = problem.classes, rows = problem.rows, slots = problem.slots;
    const size_t image = blockIdx.y, first = image * classes * rows;
    const float4* boxes = problem.boxes + (problem.own_boxes ? first : image * rows);
    const Thresholds thresholds = read_thresholds(problem);
    const Rules rules = {thresholds.iou, thresholds.across_classes, ~0u, max(min(thresholds.max_detections, slots), 0)};
    Tally tally = problem.tallies[image];
    tally.least_score = ordered(thresholds.score);

    const Kept kept = problem.kept.from(image * slots);
    Key* windows = problem.windows + image * 2 * WINDOW;
    const int count = suppress(problem.keys + first, tally, windows, rules, kept, [&](unsigned place) {
        const unsigned label = rules.across_labels ? place % classes : place / rows;
        const unsigned row = rules.across_labels ? place / classes : place % rows;
        return Candidate{boxes[problem.own_boxes ? label * rows + row : row], int(label), true};
    });

    // The outputs may lie in mapped memory too, so they are written once and never read.
    const Kept out = Kept{kept_boxes, kept_scores, kept_classes}.from(image * slots);
    for (int slot = threadIdx.x; slot < slots; slot += CHUNK) {
        const bool used = slot < count;
        out.boxes[slot] = used ? kept.boxes[slot] : make_float4(0, 0, 0, 0);
        out.scores[slot] = used ? kept.scores[slot] : 0;
        out.labels[slot] = used ? kept.labels[slot] : -1;
    }
    if (threadIdx.x == 0) {
        counts[image] = count;
        status[2 * image] = tally.not_finite, status[2 * image + 1] = tally.candidates;
    }
}
