// Kernels for decoding on a CPU, in float32. on_cpu.py builds and calls them. Each has a version in torch to read.

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#pragma GCC target("prefer-vector-width=512")
__attribute__((simd("notinbranch"), const))  // glibc has a vector version, which its math.h offers only to -ffast-math
#endif
float expf(float);
float logf(float), sqrtf(float), tanhf(float);

typedef const struct {
    float *numbers;
    int64_t rank, layout[];  // the sizes, and then the strides, of which the last is 1
} *Tensor;

#define SIZE(x, dim) (x->layout[dim])
#define ROW(x, row) (x->numbers + (row) * x->layout[x->rank])
#define HEAD(x, row, head) (ROW(x, row) + (head) * x->layout[x->rank + 1])
#define FOR(i, count) for (int64_t i = 0; i < (count); i++)

static float highest(float top, int64_t count, const float *x) {
    #pragma omp simd reduction(max : top)
    FOR(i, count) top = x[i] > top ? x[i] : top;
    return top;
}

// Far below 0, expf leaves its vectors, and its results are so small that any arithmetic on them is slow.
static float clamped(float exponent) { return exponent < -80 ? -80 : exponent; }
static float share_of(float exponent) { return expf(clamped(exponent)) * (exponent > -80); }

#ifndef K

void rms_norm(Tensor out, Tensor x, Tensor gain, float eps) {
    int64_t size = SIZE(gain, 0), heads = x->rank == 3 ? SIZE(x, 1) : 1;
    #pragma omp parallel for
    FOR(i, SIZE(x, 0)) FOR(h, heads) {
        float *from = HEAD(x, i, h), squares = 0;
        FOR(c, size) squares += from[c] * from[c];
        float inverse = 1 / sqrtf(squares / size + eps);
        FOR(c, size) HEAD(out, i, h)[c] = from[c] * inverse * gain->numbers[c];
    }
}

void turn(Tensor out, Tensor x, Tensor cos, Tensor signed_sin) {
    int64_t half = SIZE(x, 2) / 2;
    #pragma omp parallel for
    FOR(i, SIZE(x, 0)) FOR(h, SIZE(x, 1)) {
        float *to = HEAD(out, i, h), *from = HEAD(x, i, h), *cosine = ROW(cos, i), *sine = ROW(signed_sin, i);
        FOR(c, half) to[c] = from[c] * cosine[c] + from[half + c] * sine[c];
        FOR(c, half) to[half + c] = from[half + c] * cosine[half + c] + from[c] * sine[half + c];
    }
}

void silu_gate(Tensor out, Tensor gate, Tensor up) {
    #pragma omp parallel for
    FOR(i, SIZE(up, 0)) FOR(c, SIZE(up, 1))
        ROW(out, i)[c] = ROW(gate, i)[c] / (1 + expf(-ROW(gate, i)[c])) * ROW(up, i)[c];
}

// A running sum over all tokens cannot use vectors. So this finds the block that has the token, and then the token.
void draw_by_temperature(Tensor out, Tensor settings, Tensor logits, Tensor uniforms) {
    int64_t vocab = SIZE(logits, 1), block = 256, blocks = (vocab + block - 1) / block;
    #pragma omp parallel for
    FOR(i, SIZE(logits, 0)) {
        float *x = ROW(logits, i), top = highest(x[0], vocab, x), coldness = 1 / *ROW(settings, i);
        double before[blocks], total = 0, weighted = 0;
        FOR(b, blocks) {
            float its_total = 0, its_weighted = 0;
            FOR(c, b + 1 < blocks ? block : vocab - b * block) {
                float exponent = (x[b * block + c] - top) * coldness, share = share_of(exponent);
                its_total += share, its_weighted += share * clamped(exponent);
            }
            before[b] = total, total += its_total, weighted += its_weighted;
        }
        double goal = *ROW(uniforms, i) * total;
        int64_t b = 0, id = vocab - 1;
        while (b + 1 < blocks && before[b + 1] < goal) b++;
        for (int64_t c = b * block; c < vocab && c < (b + 1) * block && before[b] < goal; c++) {
            float share = share_of((x[c] - top) * coldness);
            before[b] += share, id = share ? c : id;  // rounding may leave the goal unreached
        }
        float *drawn = ROW(out, i), log_total = logf(total);
        drawn[0] = id, drawn[1] = log_total - weighted / total, drawn[2] = (x[id] - top) * coldness - log_total;
    }
}

#else  // K is a head's size, and GROUP heads share a key head. As constants, they let the sums stay in registers.

typedef struct { int32_t page, first, stop, ends_in_new_token; } Part;

// A running softmax: the highest score so far, and the sums of shares and of values in units of that score's share.
typedef struct { float top, shares, values[K]; } Sums;

// A CPU's own prefetching starts anew every few keys, and cannot know the next page.
static void prefetch(const float *head) {
    for (int c = 0; c < K; c += 16) __builtin_prefetch(head + c, 0, 2);
}

static Sums with_tokens(Sums sums, int64_t count, const float *scores, const float *values) {
    float top = highest(sums.top, count, scores), shares[count];
    float fading = share_of(sums.top - top), total = sums.shares * fading;
    FOR(t, count) total += shares[t] = share_of(scores[t] - top);
    Sums next = {top, total};
    FOR(c, K) next.values[c] = sums.values[c] * fading;
    FOR(t, count) FOR(c, K) next.values[c] += shares[t] * values[t * K + c];
    return next;
}

// Store each row's new key and value, and attend to its parts. A page of Z tokens holds (G, Z, K).
// The key head comes first in the order of work, so that a shared page is still at hand for the next row.
void attend(Tensor out, Tensor q, Tensor k, Tensor v, Tensor sinks, Tensor keys, Tensor values, Tensor parts,
            float scale, float cap) {
    #pragma omp parallel for collapse(2) schedule(guided)
    FOR(g, SIZE(k, 1)) FOR(row, SIZE(k, 0)) {
        float queries[GROUP][K];
        FOR(h, GROUP) FOR(c, K) queries[h][c] = scale * HEAD(q, row, g * GROUP + h)[c];
        Sums sums[GROUP];
        FOR(h, GROUP) sums[h] = (Sums){sinks->numbers[g * GROUP + h], 1};
        FOR(i, SIZE(parts, 1)) {
            Part part = *(Part *)HEAD(parts, row, i), next = *(Part *)HEAD(parts, row, (i + 1) % SIZE(parts, 1));
            int64_t count = part.stop - part.first, head = g * SIZE(keys, 1) * K, start = head + part.first * K;
            if (count <= 0) continue;
            float *key = ROW(keys, part.page) + start, *value = ROW(values, part.page) + start, scores[GROUP][count];
            if (part.ends_in_new_token) {
                memcpy(key + (count - 1) * K, HEAD(k, row, g), sizeof(float[K]));
                memcpy(value + (count - 1) * K, HEAD(v, row, g), sizeof(float[K]));
            }
            FOR(t, count) {
                prefetch(value + t * K);
                if (t < next.stop) prefetch(ROW(keys, next.page) + head + t * K);
                float dots[GROUP] = {0};
                FOR(c, K) FOR(h, GROUP) dots[h] += queries[h][c] * key[t * K + c];
                FOR(h, GROUP) scores[h][t] = cap ? cap * tanhf(dots[h] / cap) : dots[h];
            }
            FOR(h, GROUP) sums[h] = with_tokens(sums[h], count, scores[h], value);
        }
        FOR(h, GROUP) FOR(c, K) HEAD(out, row, g * GROUP + h)[c] = sums[h].values[c] / sums[h].shares;
    }
}

#endif
