// Stored numbers of any width -> vectors of float32. All arithmetic in the kernels is float32.
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX2__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
typedef float Vec __attribute__((vector_size(4 * LANES)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

template <class To, class From> inline To bit_cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

inline float widen(float x) { return x; }
inline float widen(int8_t x) { return x; }
inline float widen(BFloat16 x) { return bit_cast<float>(uint32_t(x.bits) << 16); }
inline float widen(Float16 x) { return bit_cast<_Float16>(x); }

inline void narrow(float x, float& to) { to = x; }
inline void narrow(float x, Float16& to) { to = bit_cast<Float16>(_Float16(x)); }
inline void narrow(float x, BFloat16& to) {
    uint32_t bits = bit_cast<uint32_t>(x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

template <class T> inline Vec load(const T* p) {
    Vec v;
    for (int i = 0; i < LANES; i++) v[i] = widen(p[i]);
    return v;
}
inline Vec load(const float* p) {
    Vec v;
    std::memcpy(&v, p, sizeof v);
    return v;
}
inline void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// Compilers widen these a lane at a time unless they are told the instruction.
#if defined(__AVX512F__)
inline __m256i half_vector(const void* p) { return _mm256_loadu_si256((const __m256i*)p); }
inline Vec load(const BFloat16* p) { return (Vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(half_vector(p)), 16); }
inline Vec load(const Float16* p) { return _mm512_cvtph_ps(half_vector(p)); }
inline Vec load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p))); }
inline float sum(Vec v) { return _mm512_reduce_add_ps(v); }
#else
#if defined(__AVX2__) && defined(__F16C__)
inline __m128i half_vector(const void* p) { return _mm_loadu_si128((const __m128i*)p); }
inline Vec load(const BFloat16* p) { return (Vec)_mm256_slli_epi32(_mm256_cvtepu16_epi32(half_vector(p)), 16); }
inline Vec load(const Float16* p) { return _mm256_cvtph_ps(half_vector(p)); }
inline Vec load(const int8_t* p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p))); }
#endif
inline float sum(Vec v) {
    for (int half = LANES / 2; half; half /= 2)
        for (int i = 0; i < half; i++) v[i] += v[i + half];
    return v[0];
}
#endif

template <class Term> inline float sum_of(const float* x, int64_t n, Term term) {
    Vec sums = {};
    int64_t i = 0;
    for (; i + LANES <= n; i += LANES) sums += term(load(x + i));
    float total = sum(sums);
    for (; i < n; i++) total += term(x[i]);
    return total;
}

// e^x to float32's precision, in a form that vectorises. -ffast-math would too, but it changes the whole process.
inline float exponential(float x) {
    x = x < -87.f ? -87.f : x;
    x = x > 87.f ? 87.f : x;
    float shifted = x * 1.44269504f + 12582912.f;  // adding 1.5 * 2^23 rounds x / ln 2 into the low bits
    float n = shifted - 12582912.f;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
    float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))))));
    return series * bit_cast<float>((bit_cast<uint32_t>(shifted) + 127) << 23);
}
