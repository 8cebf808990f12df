// From pinned host memory to the network's input. Sizes are read from memory, never passed as
// arguments, so one captured graph serves frames of any size.
//
// upload      any grid, 256 threads. Copies the staging buffer, whose first word is its own length.
//             A copy node would fix that length when the graph is captured.
// preprocess  grid (height * (width / 128), batch), 128 threads, for as many pixels of one row of the canvas.
//             Converts, resizes, pads and normalises. It rounds to 8 bits after resizing where
//             the library that it follows does.

#include <frame.cuh>
#include <half.cuh>

constexpr int TILE = 128;

enum Interpolation { HALF_PIXEL, ALIGNED_CORNERS, ANTIALIASED, UNROUNDED };

// preprocess.py lays this out.
struct Recipe {
    int height, width;  // of the canvas
    int interpolation;
    int rgb;
    int half;           // whether to write packed FP16, and not planes of FP32
    float scale[3], shift[3], padding[3];  // for each output channel
};

extern "C" __global__ void upload(const uint4* __restrict__ host, uint4* __restrict__ device) {
    __shared__ unsigned words;  // read once for each block: every read crosses the bus
    if (threadIdx.x == 0) words = host[0].x;
    __syncthreads();
    const size_t stride = size_t(gridDim.x) * blockDim.x;
#pragma unroll 4
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += stride) device[i] = host[i];
}

// The first of two neighbours, and how far towards the second a position lies.
struct Between {
    int first;
    float fraction;

    __device__ explicit Between(float position) : first(floorf(position)), fraction(position - first) {}
};

// Where the centre of pixel i of the resized image lies in the source.
__device__ Between centre(int i, int from, int to) {
    return Between(float((2LL * i + 1) * from - to) / float(2 * to));
}

struct Corners {
    Colour top_left, top_right, bottom_left, bottom_right;

    __device__ Corners(const Frame& frame, int y, int x)
        : top_left(colour_at(frame, y, x)), top_right(colour_at(frame, y, x + 1)),
          bottom_left(colour_at(frame, y + 1, x)), bottom_right(colour_at(frame, y + 1, x + 1)) {}
};

__device__ void bilinear(const Frame& frame, Between row, Between column, float* bgr) {
    const Corners near(frame, row.first, column.first);
    const auto mix = [](float from, float to, float fraction) { return from + (to - from) * fraction; };
    for (int c = 0; c < 3; ++c) {
        const float upper = mix(near.top_left.bgr[c], near.top_right.bgr[c], column.fraction);
        const float lower = mix(near.bottom_left.bgr[c], near.bottom_right.bgr[c], column.fraction);
        bgr[c] = mix(upper, lower, row.fraction);
    }
}

// OpenCV's INTER_LINEAR on 8 bits: weights in 11-bit fixed point, and its order of rounding.
__device__ void half_pixel(const Frame& frame, int y, int x, float* bgr) {
    const auto fixed = [](float weight) { return int(rintf(weight * 2048)); };
    const Between row = centre(y, frame.height, frame.resized_height);
    const Between column = centre(x, frame.width, frame.resized_width);
    const int left = fixed(1 - column.fraction), right = fixed(column.fraction);
    const int up = fixed(1 - row.fraction), down = fixed(row.fraction);
    const Corners near(frame, row.first, column.first);
    for (int c = 0; c < 3; ++c) {
        const int upper = (near.top_left.bgr[c] * left + near.top_right.bgr[c] * right) >> 4;
        const int lower = (near.bottom_left.bgr[c] * left + near.bottom_right.bgr[c] * right) >> 4;
        bgr[c] = ((up * upper >> 16) + (down * lower >> 16) + 2) >> 2;
    }
}

// torch's, on floats.
__device__ void unrounded(const Frame& frame, int y, int x, float* bgr) {
    const Between row = centre(y, frame.height, frame.resized_height);
    bilinear(frame, row, centre(x, frame.width, frame.resized_width), bgr);
}

// Darknet's: the first and last pixels of both images coincide.
__device__ Between aligned(int i, int from, int to) { return Between(i * (float(from - 1) / max(to - 1, 1))); }

__device__ void aligned_corners(const Frame& frame, int y, int x, float* bgr) {
    const Between row = aligned(y, frame.height, frame.resized_height);
    bilinear(frame, row, aligned(x, frame.width, frame.resized_width), bgr);
    for (int c = 0; c < 3; ++c) bgr[c] = rintf(bgr[c]);
}

// A triangle filter along one axis, which widens when the image shrinks.
struct Window {
    int start, end;
    float centre, slope;  // the centre is measured from `start`, to keep its precision

    __device__ Window(int i, int from, int to) {
        const float radius = fmaxf(float(from) / to, 1), middle = (i + 0.5f) * from / to;
        start = max(int(middle - radius + 0.5f), 0);
        end = min(int(middle + radius + 0.5f), from);
        centre = float((2LL * i + 1) * from - (2LL * start + 1) * to) / float(2 * to);
        slope = 1 / radius;
    }

    __device__ float weight(int i) const { return fmaxf(1 - fabsf(i - start - centre) * slope, 0); }
};

// Pillow's BILINEAR: across, rounded to 8 bits, then down.
__device__ void antialiased(const Frame& frame, int y, int x, float* bgr) {
    const Window rows(y, frame.height, frame.resized_height);
    const Window columns(x, frame.width, frame.resized_width);
    float total[3] = {}, total_weight = 0;
    for (int r = rows.start; r < rows.end; ++r) {
        float line[3] = {}, line_weight = 0;
        for (int i = columns.start; i < columns.end; ++i) {
            const Colour pixel = colour_at(frame, r, i);
            const float weight = columns.weight(i);
            for (int c = 0; c < 3; ++c) line[c] += pixel.bgr[c] * weight;
            line_weight += weight;
        }
        const float weight = rows.weight(r), share = 1 / line_weight;
        for (int c = 0; c < 3; ++c) total[c] += floorf(line[c] * share + 0.5f) * weight;
        total_weight += weight;
    }
    for (int c = 0; c < 3; ++c) bgr[c] = floorf(total[c] / total_weight + 0.5f);
}

// The rows or columns of the frame that these ones of the resized image are made from.
__device__ Span sources(int interpolation, Span resized, int from, int to) {
    if (interpolation == ANTIALIASED) {
        return {Window(resized.first, from, to).start, Window(resized.last, from, to).end - 1};
    }
    const auto first = [&](int i) {
        return (interpolation == ALIGNED_CORNERS ? aligned(i, from, to) : centre(i, from, to)).first;
    };
    return {first(resized.first), first(resized.last) + 1};
}

extern "C" __global__ void __launch_bounds__(TILE) preprocess(
    const Picture* __restrict__ pictures,  // [batch]
    const Recipe recipe,
    void* __restrict__ images              // FP32 [batch, 3, height, width], or FP16 [batch, height, width, 4]
) {
    __shared__ Frame frame;  // read once for each block: it too may lie in mapped memory
    if (threadIdx.x == 0) static_cast<Picture&>(frame) = pictures[blockIdx.y];
    __syncthreads();
    const int tiles = (recipe.width + TILE - 1) / TILE, row = blockIdx.x / tiles, start = blockIdx.x % tiles * TILE;
    const int y = row - frame.top, x = start + threadIdx.x - frame.left;
    const Span columns = {max(start - frame.left, 0), min(start + TILE - frame.left, frame.resized_width) - 1};
    const bool any_inside = y >= 0 && y < frame.resized_height && columns.first <= columns.last;
    if (any_inside) {
        stage(frame, sources(recipe.interpolation, {y, y}, frame.height, frame.resized_height),
              sources(recipe.interpolation, columns, frame.width, frame.resized_width));
    }
    if (start + threadIdx.x >= recipe.width) return;
    const bool inside = any_inside && x >= 0 && x < frame.resized_width;

    float bgr[3] = {}, values[3];
    if (inside) {
        if (recipe.interpolation == HALF_PIXEL) half_pixel(frame, y, x, bgr);
        else if (recipe.interpolation == ALIGNED_CORNERS) aligned_corners(frame, y, x, bgr);
        else if (recipe.interpolation == UNROUNDED) unrounded(frame, y, x, bgr);
        else antialiased(frame, y, x, bgr);
    }
#pragma unroll
    for (int c = 0; c < 3; ++c) {
        const float level = recipe.rgb ? bgr[2 - c] : bgr[c];
        values[c] = inside ? level * recipe.scale[c] - recipe.shift[c] : recipe.padding[c];
    }
    const size_t area = size_t(recipe.height) * recipe.width, index = size_t(row) * recipe.width + start + threadIdx.x;
    if (recipe.half) {
        const uint2 pixel = {to_half(values[0]) | unsigned(to_half(values[1])) << 16, to_half(values[2])};
        static_cast<uint2*>(images)[blockIdx.y * area + index] = pixel;
    } else {
        for (int c = 0; c < 3; ++c) static_cast<float*>(images)[(blockIdx.y * 3 + c) * area + index] = values[c];
    }
}
