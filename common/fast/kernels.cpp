// A CPU decode step in one call. It has to read every weight and the whole cache once, and should do little else.
// The structs mirror those in native.py.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <type_traits>
#include <vector>

#include "simd.h"

using Index = int64_t;
enum Type : Index { F32, BF16, F16, I8 };

struct Matrix { const void* weight; const float *scale, *bias; Index rows, cols; Type type; };
struct Norm { const float *scale, *shift; };  // no scale: no norm. No shift: RMSNorm
struct Layer { Norm norm1, norm2, q_norm, k_norm; Matrix query, key, value, out, gate, up, down; };  // no gate: GELU
struct Model { const Layer* layers; Index n_layers, head_dim; double eps; Norm final_norm; Matrix head; };
struct Step {
    float *x, *logits;       // [batch, emb_dim], [batch, vocab]
    const float *cos, *sin;  // [batch, head_dim / 2]; none without RoPE
    const Index* pad;        // [batch]; none without padding
    char* const* cache;      // keys and values of each layer in turn: [batch, kv_heads, capacity, row_bytes]
    Index batch, slot, capacity, row_bytes;
    Type cache_type;
};

constexpr int TILE = 4;          // rows at a time, and inputs at a time
constexpr int PREFETCH = 2048;   // bytes ahead
constexpr Index KEY_BLOCK = 64;  // values of this many tokens stay in the first-level cache

// Into the second-level cache, which can wait on more reads at once than the first.
inline void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class Work> void with_type(Type type, Work work) {
    if (type == F32) work(float());
    else if (type == BF16) work(BFloat16());
    else if (type == F16) work(Float16());
    else work(int8_t());
}

// Calls work(first, count) for tiles of 0..n, with count as a constant, so that the sums stay in registers.
template <class Work> inline void in_tiles(Index n, Work work) {
    Index i = 0;
    for (; i + TILE <= n; i += TILE) work(i, std::integral_constant<int, TILE>());
    if (i + 2 <= n) work(i, std::integral_constant<int, 2>()), i += 2;
    if (i < n) work(i, std::integral_constant<int, 1>());
}

// emit(row, input, dot product) for rows first..last of w, and each of the `inputs` vectors in x.
// The rows of a tile lie far apart: several long streams keep more reads in flight than one.
template <class T, class Emit>
inline void dot_rows(const T* w, Index stride, Index cols, Index first, Index last, const float* x, Index inputs, Emit emit) {
    const Index stream = (last - first + TILE - 1) / TILE, whole = cols / LANES * LANES;
    for (Index r = first; r < first + stream; r++) {
        const T* rows[TILE];
        for (int i = 0; i < TILE; i++) rows[i] = w + std::min(r + i * stream, last - 1) * stride;
        in_tiles(inputs, [&](Index input, auto tile) {
            constexpr int count = decltype(tile)::value;
            const float* in = x + input * cols;
            Vec sums[TILE][count] = {};
            for (Index c = 0; c < whole; c += LANES)
#pragma GCC unroll 4
                for (int i = 0; i < TILE; i++) {
                    prefetch((const char*)(rows[i] + c) + PREFETCH);
                    Vec weights = load(rows[i] + c);
#pragma GCC unroll 4
                    for (int j = 0; j < count; j++) sums[i][j] += weights * load(in + j * cols + c);
                }
#pragma GCC unroll 4
            for (int i = 0; i < TILE; i++)
#pragma GCC unroll 4
                for (int j = 0; j < count; j++) {
                    float dot = sum(sums[i][j]);
                    for (Index c = whole; c < cols; c++) dot += widen(rows[i][c]) * in[j * cols + c];
                    if (r + i * stream < last) emit(r + i * stream, input + j, dot);
                }
        });
    }
}

inline Index share(Index n, int thread) { return n * thread / omp_get_num_threads(); }

// This thread's rows of y = W x + bias, or of y += W x + bias.
static void multiply(const Matrix& m, const float* x, float* y, Index batch, bool add = false) {
    const int me = omp_get_thread_num();
    with_type(m.type, [&](auto type) {
        auto emit = [&](Index row, Index b, float dot) {
            float& out = y[b * m.rows + row];
            out = (m.scale ? dot * m.scale[row] : dot) + (m.bias ? m.bias[row] : 0) + (add ? out : 0);
        };
        dot_rows((const decltype(type)*)m.weight, m.cols, m.cols, share(m.rows, me), share(m.rows, me + 1), x, batch, emit);
    });
}

static void normalise(const Norm& norm, const float* x, float* y, Index vectors, Index dim, float eps) {
    if (!norm.scale) return (void)std::memmove(y, x, vectors * dim * sizeof(float));
    for (; vectors--; x += dim, y += dim) {
        const float mean = norm.shift ? sum_of(x, dim, [](auto value) { return value; }) / dim : 0;
        const float square = sum_of(x, dim, [=](auto value) { return (value - mean) * (value - mean); });
        const float inverse = 1 / std::sqrt(square / dim + eps);
        const float *scale = norm.scale, *shift = norm.shift;
#pragma omp simd
        for (Index i = 0; i < dim; i++) y[i] = (x[i] - mean) * inverse * scale[i];
        if (shift)
            for (Index i = 0; i < dim; i++) y[i] += shift[i];
    }
}

static void rotate(float* x, const Step& s, Index b, Index half) {
    for (Index i = 0; s.cos && i < half; i++) {
        const float cos = s.cos[b * half + i], sin = s.sin[b * half + i], first = x[i], second = x[i + half];
        x[i] = first * cos - second * sin, x[i + half] = second * cos + first * sin;
    }
}

// An int8 row of the cache ends with its own float32 scale.
template <class T> inline float row_scale(const T* row, Index dim) {
    float scale = 1;
    if constexpr (std::is_same_v<T, int8_t>) std::memcpy(&scale, row + dim, sizeof scale);
    return scale;
}

template <class T> void write_row(const float* x, T* row, Index dim) {
    if constexpr (std::is_same_v<T, int8_t>) {
        float scale = 1e-30f;
        for (Index i = 0; i < dim; i++) scale = std::max(scale, std::abs(x[i]) / 127);
        for (Index i = 0; i < dim; i++) row[i] = std::nearbyint(x[i] / scale);
        std::memcpy(row + dim, &scale, sizeof scale);
    } else {
        for (Index i = 0; i < dim; i++) narrow(x[i], row[i]);
    }
}

// A group of query heads over n tokens of their KV head, which is read once for all of them.
// Each head's result is [weighted sum of values (dim), largest score, sum of weights], to be merged with other spans.
template <class T>
void attend(const float* q, const T* keys, const T* values, Index stride, Index n, Index group, Index dim, float* scores, float* out) {
    const float shrink = 1 / std::sqrt(float(dim));
    dot_rows(keys, stride, dim, 0, n, q, group, [&](Index t, Index g, float dot) {
        scores[g * n + t] = dot * shrink * row_scale(keys + t * stride, dim);
    });
    for (Index g = 0; g < group; g++) {
        float *row = scores + g * n, *result = out + g * (dim + 2), top = -INFINITY, total = 0;
#pragma omp simd reduction(max : top)
        for (Index t = 0; t < n; t++) top = row[t] > top ? row[t] : top;
#pragma omp simd reduction(+ : total)
        for (Index t = 0; t < n; t++) total += row[t] = exponential(std::max(row[t] - top, -60.f));  // no denormals
        std::fill_n(result, dim, 0.f);
        result[dim] = top, result[dim + 1] = total;
    }
    for (Index start = 0; start < n; start += KEY_BLOCK) {
        const Index end = std::min(n, start + KEY_BLOCK);
        in_tiles(group, [&](Index g, auto head_tile) {
            in_tiles(dim / LANES, [&](Index v, auto vector_tile) {
                constexpr int heads = decltype(head_tile)::value, vectors = decltype(vector_tile)::value;
                Vec sums[heads][vectors] = {};
                for (Index t = start; t < end; t++) {
                    const T* row = values + t * stride;
                    const float scale = row_scale(row, dim);
#pragma GCC unroll 4
                    for (int i = 0; i < vectors; i++) {
                        prefetch(row + KEY_BLOCK * stride + (v + i) * LANES);
                        Vec value = load(row + (v + i) * LANES);
#pragma GCC unroll 4
                        for (int j = 0; j < heads; j++) sums[j][i] += value * (scores[(g + j) * n + t] * scale);
                    }
                }
                for (int j = 0; j < heads; j++)
                    for (int i = 0; i < vectors; i++) {
                        float* result = out + (g + j) * (dim + 2) + (v + i) * LANES;
                        store(result, load(result) + sums[j][i]);
                    }
            });
        });
    }
    for (Index d = dim / LANES * LANES; d < dim; d++)
        for (Index g = 0; g < group; g++)
            for (Index t = 0; t < n; t++)
                out[g * (dim + 2) + d] += scores[g * n + t] * row_scale(values + t * stride, dim) * widen(values[t * stride + d]);
}

static void merge_spans(const float* parts, Index n_parts, Index stride, Index dim, float* out) {
    float top = -INFINITY, total = 0;
    for (Index p = 0; p < n_parts; p++) top = std::max(top, parts[p * stride + dim]);
    std::fill_n(out, dim, 0.f);
    for (const float* part = parts; part < parts + n_parts * stride; part += stride) {
        const float weight = std::exp(part[dim] - top);
        total += weight * part[dim + 1];
        for (Index d = 0; d < dim; d++) out[d] += weight * part[d];
    }
    for (Index d = 0; d < dim; d++) out[d] /= total;
}

// This thread's rows of silu(gate) * up, or of gelu(up), which is up * sigmoid(a cubic in up).
static void activate(const float* gate, float* up, Index rows, Index batch) {
    const Index first = share(rows, omp_get_thread_num()), last = share(rows, omp_get_thread_num() + 1);
    for (Index base = 0; base < batch * rows; base += rows)
        if (gate)
            for (Index i = base + first; i < base + last; i++) up[i] *= gate[i] / (1 + exponential(-gate[i]));
        else
            for (Index i = base + first; i < base + last; i++)
                up[i] /= 1 + exponential(-1.5957691216f * up[i] * (1 + 0.044715f * up[i] * up[i]));
}

extern "C" void linear(const Matrix* m, const float* x, float* y, Index batch, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(*m, x, y, batch);
}

// Prefill leaves its products to torch. These two do in one pass what would take torch several.
extern "C" void widen_rows(const Matrix* m, Index first, Index count, void* out, Type out_type, int threads) {
    auto convert = [&](auto* to) {
        with_type(m->type, [&](auto type) {
#pragma omp parallel for num_threads(threads)
            for (Index r = 0; r < count; r++) {
                const Index cols = m->cols;
                const auto* __restrict from = (const decltype(type)*)m->weight + (first + r) * cols;
                const float scale = m->scale ? m->scale[first + r] : 1;
                auto* __restrict row = to + r * cols;
                for (Index c = 0; c < cols; c++) narrow(widen(from[c]) * scale, row[c]);
            }
        });
    };
    out_type == BF16 ? convert((BFloat16*)out) : convert((float*)out);
}

extern "C" void normalise_rows(const Norm* norm, const void* x, void* y, Index count, Index dim, double eps, Type type, int threads) {
    with_type(type, [&](auto number) {
        using T = decltype(number);
#pragma omp parallel num_threads(threads)
        {
            std::vector<float> wide(dim);
#pragma omp for
            for (Index r = 0; r < count; r++) {
                for (Index i = 0; i < dim; i++) wide[i] = widen(((const T*)x)[r * dim + i]);
                normalise(*norm, wide.data(), wide.data(), 1, dim, eps);
                write_row(wide.data(), (T*)y + r * dim, dim);
            }
        }
    });
}

extern "C" void decode(const Model* model, const Step* step, int threads) {
    const Step& s = *step;
    const Layer& shape = model->layers[0];
    const Index batch = s.batch, width = shape.query.cols, dim = model->head_dim, hidden = shape.up.rows;
    const Index heads = shape.query.rows / dim, kv_heads = shape.key.rows / dim, group = heads / kv_heads;
    const Index kv_rows = batch * kv_heads, spans = threads / std::gcd<Index>(threads, kv_rows);  // even work for all
    const Index part = group * (dim + 2);
    const float eps = model->eps;
    std::vector<float> q(batch * heads * dim), k(kv_rows * dim), v(kv_rows * dim), parts(kv_rows * spans * part);
    std::vector<float> gate(batch * hidden), up(batch * hidden);
#pragma omp parallel num_threads(threads)
    {
        std::vector<float> normed(batch * width), scores(group * (s.slot / spans + 2));  // each thread has its own
        for (Index l = 0; l < model->n_layers; l++) {
            const Layer& layer = model->layers[l];
            auto cached = [&](int which, Index row, Index slot) { return s.cache[2 * l + which] + (row * s.capacity + slot) * s.row_bytes; };
            normalise(layer.norm1, s.x, normed.data(), batch, width, eps);
            multiply(layer.query, normed.data(), q.data(), batch);
            multiply(layer.key, normed.data(), k.data(), batch);
            multiply(layer.value, normed.data(), v.data(), batch);
#pragma omp barrier
#pragma omp for
            for (Index row = 0; row < kv_rows; row++) {
                float *queries = &q[row * group * dim], *key = &k[row * dim];
                normalise(layer.q_norm, queries, queries, group, dim, eps);
                normalise(layer.k_norm, key, key, 1, dim, eps);
                for (Index g = 0; g < group; g++) rotate(queries + g * dim, s, row / kv_heads, dim / 2);
                rotate(key, s, row / kv_heads, dim / 2);
                with_type(s.cache_type, [&](auto type) {
                    write_row(key, (decltype(type)*)cached(0, row, s.slot), dim);
                    write_row(&v[row * dim], (decltype(type)*)cached(1, row, s.slot), dim);
                });
            }
#pragma omp for
            for (Index task = 0; task < kv_rows * spans; task++) {
                const Index row = task / spans, pad = s.pad ? std::clamp<Index>(s.pad[row / kv_heads], 0, s.slot) : 0;
                const Index n = s.slot + 1 - pad, first = pad + n * (task % spans) / spans, last = pad + n * (task % spans + 1) / spans;
                with_type(s.cache_type, [&](auto type) {
                    using T = decltype(type);
                    attend(&q[row * group * dim], (const T*)cached(0, row, first), (const T*)cached(1, row, first),
                           s.row_bytes / sizeof(T), last - first, group, dim, scores.data(), &parts[task * part]);
                });
            }
#pragma omp for
            for (Index head = 0; head < batch * heads; head++)
                merge_spans(&parts[head / group * spans * part + head % group * (dim + 2)], spans, part, dim, &q[head * dim]);
            multiply(layer.out, q.data(), s.x, batch, true);
#pragma omp barrier
            normalise(layer.norm2, s.x, normed.data(), batch, width, eps);
            if (layer.gate.weight) multiply(layer.gate, normed.data(), gate.data(), batch);
            multiply(layer.up, normed.data(), up.data(), batch);
            activate(layer.gate.weight ? gate.data() : nullptr, up.data(), hidden, batch);
#pragma omp barrier
            multiply(layer.down, up.data(), s.x, batch, true);
#pragma omp barrier
        }
        normalise(model->final_norm, s.x, normed.data(), batch, width, eps);
        multiply(model->head, normed.data(), s.logits, batch);
    }
}
