// The shorter calls of the first release, for programs that use the kernels directly. The lab itself makes none of them.
#pragma once
#include <vector>

// A model whose layers all have full attention. In native.py these are Layer, Model and Step.
struct PlainLayer {
    Norm norm1, norm2, q_norm, k_norm;
    Matrix query, key, value, out, gate, up, down;
};

struct PlainModel {
    const PlainLayer* layers;
    Index n_layers, head_dim;
    double eps;
    Norm final_norm;
    Matrix head;
};

struct PlainStep {
    float *x, *logits;
    const float *cos, *sin;
    const Index* pad;
    char* const* cache;  // the keys and the values of each layer in turn
    Index batch, slot, capacity, row_bytes;
    Type cache_type;
};

inline Norm with_eps(const Norm& norm, double eps) { return {norm.scale, norm.shift, eps}; }

extern "C" void linear(const Matrix* m, const float* x, float* y, Index batch, int threads) {
    apply_linear(m, x, y, batch, F32, threads);
}

extern "C" void normalise_rows(const Norm* norm, const void* x, void* y, Index count, Index dim, double eps, Type type, int threads) {
    const Norm whole = with_eps(*norm, eps);
    apply_norm(&whole, x, y, count, dim, type, threads);
}

extern "C" void decode(const PlainModel* model, const PlainStep* s, int threads) {
    const Index n = model->n_layers, pairs = s->cos ? model->head_dim / 2 : 0;
    auto norm = [&](const Norm& plain) { return with_eps(plain, model->eps); };
    std::vector<Attention> attentions(n);
    std::vector<Layer> layers(n);
    std::vector<Memory> memories(n);
    Index widest = 0;
    for (Index i = 0; i < n; i++) {
        const PlainLayer& own = model->layers[i];
        attentions[i] = {own.query, own.key, own.value, {}, norm(own.q_norm), norm(own.k_norm), model->head_dim, {}};
        layers[i] = {norm(own.norm1), norm(own.norm2), &attentions[i], nullptr, nullptr, own.out, own.gate, own.up, own.down};
        memories[i] = {s->cache[2 * i], s->cache[2 * i + 1], s->cos, s->sin, s->capacity, s->row_bytes, pairs, s->cache_type};
        widest = std::max({widest, own.query.rows, own.up.rows});
    }
    const Model whole{layers.data(), n, widest, norm(model->final_norm), model->head};
    const Step step{s->x, s->logits, s->pad, memories.data(), s->batch, s->slot};
    decode_step(&whole, &step, threads);
}
