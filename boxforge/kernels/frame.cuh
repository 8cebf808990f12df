// Reading a frame's pixels in any encoding, by way of shared memory.
//
// A frame may lie in mapped host memory, which a Jetson's GPU does not cache: every load of a byte
// would go to DRAM. So a block first copies the pixels that it needs, in aligned 16-byte words. It
// reads them in place only if they do not fit, or if a row's pixels do not lie side by side.
#pragma once

enum Encoding { RGB, BGR, NV12, YUYV };

constexpr int WORD = sizeof(uint4);
constexpr int STAGED_BYTES = 10240;  // for 128 pixels of a row, bilinear, from 12 times as many

// preprocess.py lays this out.
struct Picture {
    const unsigned char* pixels;     // in the staging buffer, or wherever the caller has them
    long long row, pixel, channel;   // strides
    int encoding;
    int height, width;
    int resized_height, resized_width;
    int top, left;
    int unused;
};

// Rows or columns. The last is included.
struct Span {
    int first, last;
};

// Where a block finds the pixel at (top, left), and those after it.
struct Plane {
    const unsigned char* start;
    long long row;
    int top, left;
};

struct Frame : Picture {
    Plane planes[2];  // the second holds NV12's U and V

    __device__ const unsigned char* at(int plane, int y, int x) const {
        const Plane& own = planes[plane];
        return own.start + (y - own.top) * own.row + (x - own.left) * pixel;
    }
};

// The whole block calls this, with the pixels that it will read. They may reach past the edges.
__device__ void stage(Frame& frame, Span rows, Span columns) {
    __shared__ uint4 staged[STAGED_BYTES / WORD];
    const auto inside = [](Span span, int size) {
        return Span{min(max(span.first, 0), size - 1), min(max(span.last, 0), size - 1)};
    };
    const bool nv12 = frame.encoding == NV12, yuv = nv12 || frame.encoding == YUYV;
    if (yuv) columns = {max(columns.first, 0) & ~1, max(columns.last, 0) | 1};
    rows = inside(rows, frame.height), columns = inside(columns, frame.width);

    // A row keeps its place within a word, and shares no word with the next.
    const long long depth = (yuv ? 1 : 2) * frame.channel + 1;
    const int bytes = (columns.last - columns.first) * frame.pixel + depth, words = (bytes + 2 * WORD - 2) / WORD;
    const int pitch = (words + 1) * WORD + frame.row % WORD;
    const int lines = rows.last - rows.first + 1, chroma_lines = nv12 ? rows.last / 2 - rows.first / 2 + 1 : 0;
    const bool dense = frame.row >= 0 && frame.channel >= 0 && depth <= frame.pixel && frame.pixel <= 4;
    const bool fits = dense && (long long)(lines + chroma_lines) * pitch + 3 * WORD <= STAGED_BYTES;

    const unsigned char* const begin = frame.pixels;
    const int height = nv12 ? frame.height / 2 * 3 : frame.height;
    const unsigned char* const end = begin + (height - 1) * frame.row + (frame.width - 1) * frame.pixel + depth;
    int used = 0;  // words of `staged`
    for (int plane = 0; plane <= nv12; ++plane) {
        const int top = rows.first >> plane, count = plane ? chroma_lines : lines;
        const unsigned char* from = begin + (plane * frame.height + top) * frame.row + columns.first * frame.pixel;
        unsigned char* to = reinterpret_cast<unsigned char*>(staged + used) + size_t(from) % WORD;
        if (threadIdx.x == 0) frame.planes[plane] = {fits ? to : from, fits ? pitch : frame.row, top, columns.first};
        if (!fits) continue;
        for (int i = threadIdx.x; i < count * words; i += blockDim.x) {
            const unsigned char* line = from + i / words * frame.row;
            const int offset = i % words * WORD - int(size_t(line) % WORD);
            const unsigned char* source = line + offset;
            unsigned char* target = to + i / words * pitch + offset;
            if (offset >= bytes) continue;
            if (source >= begin && source + WORD <= end) {
                *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
            } else {  // the frame's first or last word
                for (int b = max(-offset, 0); b < min(bytes - offset, WORD); ++b) target[b] = source[b];
            }
        }
        used += count * pitch / WORD + 1;
    }
    __syncthreads();
}

struct Colour {
    int bgr[3];
};

// BT.601 with limited range, in OpenCV's 20-bit fixed point.
__device__ Colour from_yuv(int y, int u, int v) {
    const int luma = max(y - 16, 0) * 1220542 + (1 << 19);
    const auto level = [&](int chroma) { return min(max((luma + chroma) >> 20, 0), 255); };
    u -= 128, v -= 128;
    return {{level(2116026 * u), level(-409993 * u - 852492 * v), level(1673527 * v)}};
}

// Past an edge, the edge repeats.
__device__ Colour colour_at(const Frame& frame, int y, int x) {
    y = min(max(y, 0), frame.height - 1), x = min(max(x, 0), frame.width - 1);
    const unsigned char* own = frame.at(0, y, x);
    if (frame.encoding == BGR) return {{own[0], own[frame.channel], own[2 * frame.channel]}};
    if (frame.encoding == RGB) return {{own[2 * frame.channel], own[frame.channel], own[0]}};
    // Two neighbours share a U and a V: in NV12 two rows do, in a plane below the image.
    const unsigned char* shared = frame.encoding == NV12 ? frame.at(1, y / 2, x & ~1)
                                                         : frame.at(0, y, x & ~1) + frame.channel;
    return from_yuv(own[0], shared[0], shared[frame.pixel]);
}
